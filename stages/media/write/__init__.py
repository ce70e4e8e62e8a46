"""The writing core: encoders, muxing, and files that get their name when they are whole."""
