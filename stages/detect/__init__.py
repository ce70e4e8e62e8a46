"""Turns the outputs of object detectors into boxes on the source frame."""
