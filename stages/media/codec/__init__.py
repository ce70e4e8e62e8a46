"""Decodes packets to frames. Damage comes out among the frames, as a value."""
