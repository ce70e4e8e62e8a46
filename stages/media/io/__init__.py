"""Reaches a source and opens it: paths, bytes, files, URLs and cameras."""
