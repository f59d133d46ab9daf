"""The architecture study: every way to serve a model, side by side. See docs/study.md."""
