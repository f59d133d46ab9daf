"""The graphs of OCR's networks, their lower precisions, and the gate that those must pass."""
