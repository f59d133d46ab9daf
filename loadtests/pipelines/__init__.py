"""The pipeline benchmark: ten models an upload, as ten requests and as one pipeline."""
