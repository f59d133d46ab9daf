"""Pipelines: one image through several models, to one verdict."""
