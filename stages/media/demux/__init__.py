"""Reads packets, unmodified, and works out which frame each one holds and when it is shown."""
