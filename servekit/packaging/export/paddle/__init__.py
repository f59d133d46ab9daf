"""Converting the text detectors and recognisers of PaddleOCR."""
