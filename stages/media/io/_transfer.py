"""What all reads over a network share: their errors, timeouts and retries."""

import time
from collections.abc import Callable
from typing import Literal

from stages._errors import DecodeError, SourceNotFoundError, SourceTimeoutError
from stages.media.io._options import OpenOptions

# The wait before each further try, in seconds. Any progress starts the count again.
_RETRY_DELAYS = (0.0, 0.25, 1.0)
# On Windows before Python 3.13, the clock moves only every 16 ms.
_TICK = time.get_clock_info("monotonic").resolution


class TransferError(Exception):
    """Why bytes could not be fetched. Neither its text nor its `__cause__` has a password.

    Attributes:
        kind: Only a "transient" failure is worth another try.
    """

    def __init__(
        self,
        reason: str,
        kind: Literal["transient", "timeout", "certificate", "missing", "other"] = "other",
        cause: Exception | None = None,
    ) -> None:
        super().__init__(reason)
        self.kind = kind
        self.__cause__ = cause

    def for_user(self, action: str, shown: str) -> DecodeError:
        types = {"timeout": SourceTimeoutError, "missing": SourceNotFoundError}
        error = types.get(self.kind, DecodeError)(f"cannot {action} {shown}: {self}")
        error.__cause__ = self.__cause__
        return error


def changed_error() -> TransferError:
    return TransferError("the file changed on the server while it was being read")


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

    def wait_to_retry(self, error: TransferError, failures: int, position: int) -> None:
        """Wait after `error`, which followed `failures` others in a row, or else give up."""
        if error.kind != "transient":
            raise error
        if failures >= len(_RETRY_DELAYS) or self.stopping():
            reason = f"the download broke off at byte {position:,} and cannot be resumed: {error}"
            raise TransferError(reason) from error.__cause__
        time.sleep(_RETRY_DELAYS[failures])
