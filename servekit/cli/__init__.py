"""Argument parsing and printing. Slow imports wait inside the commands that need them."""
