"""Answers a file that has several frames, with any handler that reads images."""
