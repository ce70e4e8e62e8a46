"""Warns of a launch or a copy that failed, if nobody awaited it."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from streamkit.device._owner import OWNER

_log = logging.getLogger("streamkit")


class FailureWatch:
    """Shared by an event and its work, so the warning comes when the later of the two is gone.

    Attributes:
        is_awaited: Somebody has begun to wait for the event, and so gets its error.
    """

    __slots__ = ("_failure", "_label", "is_awaited")

    def __init__(self, label: str) -> None:
        self._label = label
        self._failure: str | None = None
        self.is_awaited = False

    def call(self, fn: Callable[[], Any]) -> Any:
        try:
            return fn()
        except Exception as error:
            # The run raises a failed check by itself. Of any other error only text is kept, since
            # its traceback holds the launch's arrays.
            if error is not OWNER.get().check_error:
                last = traceback.extract_tb(error.__traceback__)[-1]
                self._failure = f"{error!r} at {last.filename}:{last.lineno}"
            raise

    def __del__(self) -> None:
        if self._failure is not None and not self.is_awaited:
            _log.warning(
                "Nobody awaited %s, which failed with %s. Await its event, or use queue.run; "
                "queue.synchronize and after= leave an error with its event.",
                self._label,
                self._failure,
            )
