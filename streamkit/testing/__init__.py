"""Helpers for the tests of programs that use streamkit, and of back ends."""

from streamkit.testing._conformance import check_backend
from streamkit.testing._leaks import assert_no_leaks

__all__ = ["assert_no_leaks", "check_backend"]
