"""Building a pipeline's archive from the archives of its steps' models."""
