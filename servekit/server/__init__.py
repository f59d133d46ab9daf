"""The commands' side of the server: its settings, starting and stopping it, and its status."""
