"""Random access to a video without a pipeline: `probe`, `VideoReader` and `AsyncVideoReader`."""
