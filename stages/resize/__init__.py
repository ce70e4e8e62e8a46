"""One queued resize operator, and its two fronts."""
