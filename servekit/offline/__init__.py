"""An archive run inside this process, with no server."""
