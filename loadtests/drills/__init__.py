"""Six ways to hurt a real server under load. docs/production.md has the figures."""
