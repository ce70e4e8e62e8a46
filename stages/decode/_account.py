"""Counts the frames that a source does not emit, and applies its policy on damage."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import av

from stages._errors import DecodeError
from stages.decode._settings import MAX_PIXELS

_log = logging.getLogger("streamkit")


class Account:
    """Any thread may use it.

    Attributes:
        last_is_damaged: The last packet is, as in any recording that was cut off. FFmpeg shows what
            there is of its frame, so that is emitted before the damage is reported.
        cause: The latest error of a decoder.
    """

    def __init__(
        self,
        shown: str,
        count: Callable[[Any, int], None],
        report: Callable[[str, str], None],
        *,
        raises: bool,
    ) -> None:
        self.count = count
        self.raises = raises
        self.last_is_damaged = False
        self.cause: av.FFmpegError | None = None
        self._shown = shown
        self._report = report
        self._reported: float | None = None

    @classmethod
    def quiet(cls) -> "Account":
        """Make one for a pass that only looks at the source, and whose frames nobody expects."""
        account = cls("", lambda *_: None, lambda *_: None, raises=False)
        account._reported = math.inf
        return account

    def damage(self, at: float | None, error: av.FFmpegError | None, frames: int = 1) -> None:
        """Count `frames` as failed, then raise or report."""
        self.count("failed", frames)
        place = "" if at is None else f" at {at:.3f} s"
        problem = DecodeError(f"cannot decode {self._shown}{place}: {describe(error)}")
        problem.__cause__ = error
        if self.raises:
            raise problem
        self.mention(str(problem))

    def mention(self, message: str, *, always: bool = False) -> None:
        """A lossy network must not flood the log, nor push other events out."""
        if self._reported is None or always:
            _log.warning("%s", message)
        elif time.monotonic() < self._reported + 1:
            return
        self._reported = time.monotonic()
        self._report("damaged", message)


def describe(error: av.FFmpegError | None) -> str:
    if error is None:
        return "the frame is damaged"
    if isinstance(error, av.error.ArgumentError):  # all that FFmpeg says of a size it refuses
        return f"the frame is invalid, or over the limit of {MAX_PIXELS:,} pixels"
    return f"a packet is damaged ({error.strerror})"
