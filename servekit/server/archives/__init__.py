"""The archives that a server runs: finding, fetching and unpacking them, and their history."""
