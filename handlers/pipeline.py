"""A pipeline: the YAML's `steps` on one image, and the `flags` that their results raise."""

from servekit.runtime import PipelineHandler


class Pipeline(PipelineHandler):
    """To decide in Python, override `verdict(self, reply, options)`, and return the reply."""
