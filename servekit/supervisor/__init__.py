"""The process that decides which workers exist, within the memory budget."""
