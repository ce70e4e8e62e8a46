"""What tests must do differently on Windows."""

import os
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no fork, named pipes or signals")
# The return code of a process that called `die`.
KILLED = 9 if IS_WINDOWS else -9


def die():
    """End this process with no clean-up, as `kill -9` does."""
    os.kill(os.getpid(), 9)
