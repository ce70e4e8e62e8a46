"""Statistics and events. The public names are exported by `streamkit`."""
