"""The sources other than `Decode`."""
