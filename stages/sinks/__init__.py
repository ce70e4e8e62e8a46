"""Where results end."""
