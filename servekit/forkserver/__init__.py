"""The warm process that workers are forked from."""
