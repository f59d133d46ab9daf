"""The process that decodes a video, and chooses the frames that a model reads."""
