"""Video in, frames out."""
