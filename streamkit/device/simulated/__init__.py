"""The simulated card: the back end of every profile except "host"."""
