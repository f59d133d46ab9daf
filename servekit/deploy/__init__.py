"""Changing a running server's models, and the checks that a new version must pass."""
