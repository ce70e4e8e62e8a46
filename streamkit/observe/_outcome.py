"""How a traced run ended, and what went wrong in it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from streamkit.observe._stats import Stats

Verdict = Literal["failed", "warning", "finished"]

_ERRORS_KEPT = 20
_LONGEST_MESSAGE = 2000


@dataclass
class RunOutcome:
    """The run tells this as it goes. It keeps text only, because an error keeps frames alive.

    Attributes:
        errors: The stage and the message of the latest errors, whatever was done about them.
        error_count: How many errors there were in all.
        cause: The error that ended the run, if one did.
        was_cancelled: The run was told to stop while it had stages at work.
    """

    errors: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=_ERRORS_KEPT))
    error_count: int = 0
    cause: str | None = None
    was_cancelled: bool = False
    is_closed: bool = False

    def add_error(self, stage: str, error: BaseException) -> None:
        self.errors.append((stage, _described(error)))
        self.error_count += 1

    def close(self, error: BaseException | None) -> None:
        """Note that the run was left with `error`. A cancellation or Ctrl-C is no failure."""
        self.is_closed = True
        if isinstance(error, Exception):
            self.cause = _described(error)

    def summary(self, stats: Stats) -> tuple[Verdict, str]:
        if self.cause is not None:
            return "failed", f"The run failed: {self.cause}"
        if not self.is_closed:
            return "warning", "The run was still open when this report was written."
        if self.was_cancelled or any(stage.discarded for stage in stats.stages):
            return "warning", "The run was stopped before its end."
        failed = sum(stage.failed for stage in stats.stages)
        if self.error_count or failed:
            counts = f"errors: {self.error_count}; frames that failed: {failed}"
            return "warning", f"The run reached its end, but not all went well ({counts})."
        return "finished", "The run reached its end with no error."


def _described(error: BaseException) -> str:
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    return f"{type(error).__name__}: {error!s:.{_LONGEST_MESSAGE}}{notes}"
