"""Telling whether anything moves in a picture."""
