"""Queues, events and memory. The public names are exported by `streamkit`."""
