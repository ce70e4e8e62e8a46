"""A video as the input of a transformers model, in one call."""
