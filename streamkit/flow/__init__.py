"""Pipelines, stages and runs. The public names are exported by `streamkit`."""
