"""`servekit stream`: an archive on a queue."""
