"""The simulated card: the back end of every built-in profile except "host"."""
