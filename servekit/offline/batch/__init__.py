"""`servekit batch`: an archive over stored files."""
