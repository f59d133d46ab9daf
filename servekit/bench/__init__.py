"""Load tests and their statistics. docs/load-testing.md gives the method."""
