"""The back end of every profile that is like a card."""
