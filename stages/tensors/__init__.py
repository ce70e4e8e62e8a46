"""Frames to tensors, and tensors to tensors."""
