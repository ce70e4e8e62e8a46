"""Frames to frames of another size: one queued resize operator, its two fronts, and tiles."""
