"""What can be set on any stage or source."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from streamkit._arguments import positive, whole
from streamkit._errors import ArgumentError
from streamkit.device._queue import DeviceQueue


@dataclass(frozen=True, slots=True)
class Failure:
    """What an `on_error` handler is given.

    Attributes:
        stage: The name of the stage that raised.
        source: The name of the source that the item came from, or that failed.
        item: The input that failed, or None if a source did.
        error: The exception.
    """

    stage: str
    source: str
    item: Any
    error: BaseException


OnError: TypeAlias = Literal["raise", "skip"] | Callable[[Failure], object]


@dataclass(frozen=True, slots=True)
class Options:
    """The settings that `configure` changes."""

    name: str | None = None
    queue: DeviceQueue | None = None
    on_error: OnError = "raise"
    retries: int = 0
    backoff: tuple[float, float] | None = None
    timeout: float | None = None

    def changed(self, owner: str, **given: Any) -> "Options":
        """Return a copy with the values that are not None, after checking them."""
        new = replace(self, **{key: value for key, value in given.items() if value is not None})
        if new.name is not None and not (isinstance(new.name, str) and new.name):
            raise ArgumentError(f"{owner}: name must be a non-empty string, not {new.name!r}")
        if new.queue is not None and not isinstance(new.queue, DeviceQueue):
            raise ArgumentError(f"{owner}: queue must be a DeviceQueue, not {new.queue!r}")
        if new.on_error not in ("raise", "skip") and not callable(new.on_error):
            raise ArgumentError(
                f"{owner}: on_error must be 'raise', 'skip' or a function, not {new.on_error!r}"
            )
        whole(owner, "retries", new.retries, least=0)
        if new.timeout is not None:
            positive(owner, "timeout", new.timeout)
        match new.backoff:
            case None:
                return new
            case [first, longest] if positive(owner, "backoff", first) <= positive(
                owner, "backoff", longest
            ):
                return replace(new, backoff=(first, longest))
        raise ArgumentError(
            f"{owner}: backoff must be (first, longest) in seconds, not {new.backoff!r}"
        )
