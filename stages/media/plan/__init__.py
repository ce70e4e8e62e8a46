"""Pure decisions: which frames are wanted, what decoding them takes, and who gets the cores."""
