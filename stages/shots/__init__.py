"""Dividing a video into its shots."""
