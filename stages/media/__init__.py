"""Reads video with plain blocking calls. It knows nothing of pipelines, event loops or devices."""
