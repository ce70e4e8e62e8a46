"""Damage as a value, and the one place that raises, counts or reports it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import av

from stages._errors import DecodeError, TruncatedError
from stages.media.demux._refusals import OVER_THE_LIMIT

_log = logging.getLogger("streamkit")


@dataclass(frozen=True)
class Damage:
    """Stands among the frames, at the place where something went wrong.

    Attributes:
        kind: "broken" is a packet that failed to decode, or a picture that had to be patched.
            "missing" is a frame that never came, though no error said why. "cut" is a broken last
            packet, as in any recording that was cut off; what FFmpeg shows of it follows. "lost"
            is frames that went with damage which has been told of, or with the start of the stream.
        frames: How many frames it cost.
    """

    kind: Literal["broken", "missing", "cut", "lost"]
    time: float | None = None
    error: av.FFmpegError | None = None
    frames: int = 0

    def as_error(self, shown: str) -> DecodeError:
        place = "" if self.time is None else f" at {self.time:.3f} s"
        error: DecodeError
        if self.kind == "cut":
            error = TruncatedError(f"{shown} is cut short: its last frame is incomplete")
        elif self.kind == "missing":
            error = DecodeError(f"{shown} gave no frame{place or ' for some of its packets'}")
        else:
            error = DecodeError(f"cannot decode {shown}{place}: {describe(self.error)}")
        error.__cause__ = self.error
        return error


def no_frame_error(shown: str, cause: av.FFmpegError | None) -> DecodeError:
    """Make the error for a whole source that gave no frame. `cause` is the decoder's last error."""
    why = "" if cause is None else f": {describe(cause)}"
    return DecodeError(f"cannot decode {shown}: it gave no frame{why}")


class DamagePolicy:
    """Is shown the damage of one read, in order.

    Args:
        shown: The source's name, as messages show it.
        raises: Damage ends the read. Otherwise it is reported.
        count: Is told how many frames have failed.
        report: Is given the message, at most once a second.

    Attributes:
        cut: The damage to the last packet, if there was any.
        cause: The latest error of a decoder.
    """

    def __init__(
        self,
        shown: str,
        count: Callable[[int], None],
        report: Callable[[str], None],
        *,
        raises: bool,
    ) -> None:
        self.raises = raises
        self.cut: Damage | None = None
        self.cause: av.FFmpegError | None = None
        self._shown = shown
        self._count = count
        self._report = report
        self._reported_at: float | None = None

    def apply(self, damage: Damage) -> None:
        self._count(damage.frames)
        self.cause = damage.error or self.cause
        if damage.kind == "cut":
            self.cut = damage
        elif damage.kind == "broken" or (damage.kind == "missing" and self.cut is None):
            if self.raises:
                raise damage.as_error(self._shown)
            self._mention(str(damage.as_error(self._shown)))

    def apply_to_end(self, error: DecodeError) -> None:
        """Raise or report that the source ended badly."""
        if not self.raises:
            self._mention(str(error), always=True)
            return
        try:
            raise error
        finally:
            del error  # The traceback would otherwise tie it into a cycle.

    def _mention(self, message: str, *, always: bool = False) -> None:
        """Log only the first, so that a lossy network cannot flood the log."""
        if self._reported_at is None or always:
            _log.warning("%s", message)
        elif time.monotonic() < self._reported_at + 1:
            return
        self._reported_at = time.monotonic()
        self._report(message)


def describe(error: av.FFmpegError | None) -> str:
    if error is None:
        return "the frame is damaged"
    if isinstance(error, av.error.ArgumentError):  # FFmpeg says no more of a size that it refuses.
        return f"the frame is invalid, or {OVER_THE_LIMIT}"
    return f"a packet is damaged ({error.strerror})"
