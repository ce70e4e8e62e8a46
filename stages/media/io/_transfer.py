"""What all reads over a network share: their errors, timeouts and retries."""

import time
from collections.abc import Callable
from typing import Literal

from stages._errors import DecodeError, SourceNotFoundError, SourceTimeoutError
from stages.media.io._options import OpenOptions

# The wait before each further try, in seconds. Any progress starts the count again.
_RETRY_DELAYS = (0.0, 0.25, 1.0, 2.0, 4.0)
_STOP_POLL = 0.05
# On Windows before Python 3.13, the clock moves only every 16 ms.
_TICK = time.get_clock_info("monotonic").resolution

Kind = Literal["transient", "unreachable", "timeout", "certificate", "missing", "other"]


class TransferError(Exception):
    """Why bytes could not be fetched. Neither its text nor its `__cause__` has a password.

    Attributes:
        kind: Only a failure that is "transient", or a server that is "unreachable", may pass.
        status: The HTTP status, if that is what failed.
        retry_after: The seconds that the server asked us to wait.
    """

    status: int | None = None
    retry_after = 0.0

    def __init__(self, reason: str, kind: Kind = "other", cause: Exception | None = None) -> None:
        super().__init__(reason)
        self.kind = kind
        self.__cause__ = cause

    @property
    def may_pass(self) -> bool:
        return self.kind in ("transient", "unreachable")

    def for_user(self, action: str, shown: str) -> DecodeError:
        types = {"timeout": SourceTimeoutError, "missing": SourceNotFoundError}
        error = types.get(self.kind, DecodeError)(f"cannot {action} {shown}: {self}")
        error.__cause__ = self.__cause__
        return error


def changed_error() -> TransferError:
    return TransferError("the file changed on the server while it was being read")


def broke_off() -> TransferError:
    return TransferError("the server closed the connection early", "transient")


def has_lasted(started: float, seconds: float) -> bool:
    """Whether a timeout that began at `started`, by `time.monotonic`, can have run out."""
    return time.monotonic() - started >= seconds - _TICK


class Phase:
    """Whether one `Input` is still opening, which decides how long its reads may wait."""

    def __init__(self, options: OpenOptions, stopping: Callable[[], bool]) -> None:
        self.action: Literal["open", "read"] = "open"
        self.stopping = stopping
        self._options = options

    @property
    def timeout(self) -> float:
        return self._options.open_timeout if self.action == "open" else self._options.read_timeout

    def timeout_error(self, cause: Exception | None = None) -> TransferError:
        reason = f"timed out ({self.action}_timeout is {self.timeout:g} s)"
        return TransferError(reason, "timeout", cause)


class Patience:
    """Counts failures in a row. The waits between them add up to the phase's timeout at most.

    Attributes:
        failures: How many there have been.
    """

    def __init__(self, phase: Phase) -> None:
        self.failures = 0
        self._phase = phase
        self._waited = 0.0

    def wait_after(self, error: TransferError, position: int | None = None) -> None:
        """Wait for the next try, or else raise. `position` is how far a download has come."""
        if not error.may_pass:
            raise error
        phase, reason = self._phase, str(error)
        if self.failures < len(_RETRY_DELAYS):
            delay = max(_RETRY_DELAYS[self.failures], error.retry_after)
            self.failures, self._waited = self.failures + 1, self._waited + delay
            if self._waited <= phase.timeout and self._sleep(delay):
                return
        if error.retry_after > 0 and self._waited > phase.timeout:
            reason += f", and asks for a wait of {error.retry_after:g} s"
            reason += f", which {phase.action}_timeout={phase.timeout:g} does not leave time for"
        if position is not None:
            reason = f"the download broke off at byte {position:,} and cannot be resumed: {reason}"
        raise TransferError(reason) from error.__cause__

    def _sleep(self, seconds: float) -> bool:
        """Return False if a stop came first."""
        until = time.monotonic() + seconds
        while not self._phase.stopping():
            if (left := until - time.monotonic()) <= 0:
                return True
            time.sleep(min(left, _STOP_POLL))
        return False
