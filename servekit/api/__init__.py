"""The process that answers the descriptive routes: metadata, /openapi.json and /ui."""
