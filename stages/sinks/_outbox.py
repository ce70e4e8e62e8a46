"""What a sink's blocking code has to tell the run."""

import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Never

import anyio

from stages.items._backlog import Outcome
from streamkit import StageContext

_log = logging.getLogger("streamkit")

_SECONDS = 0.2


class Outbox:
    """Counts items whose outcome is known only some time after the sink has taken them.

    `hold`, `publish` and `close` belong on the event loop. Any thread may call the others.
    """

    def __init__(self, context: StageContext[Any, Never]) -> None:
        self._context = context
        self._outcomes: deque[tuple[Outcome, int]] = deque()
        self._held = 0
        self._has_told_of_damage = False

    def hold(self) -> int:
        """Leave the current item in flight until it is counted. Return its number of frames."""
        frames = self._context.hold()
        self._held += frames
        return frames

    def count(self, outcome: Outcome, frames: int = 1) -> None:
        if frames:
            self._outcomes.append((outcome, int(frames)))

    def report(self, kind: str, message: str, source: str | None = None) -> None:
        self._context.report(kind, message, source=source)

    def warn(self, kind: str, message: str, source: str | None = None) -> None:
        _log.warning("%s: %s", self._context.name, message)
        self.report(kind, message, source)

    def lose(self, packets: int, damage: str | None, source: str | None = None) -> None:
        """Count packets that a conversion has made nothing of."""
        self.count("filtered" if damage is None else "failed", packets)
        if damage is not None and not self._has_told_of_damage:
            self._has_told_of_damage = True
            self.warn("damaged", f"a source has packets that are left out: {damage}", source)

    def publish(self) -> None:
        while self._outcomes:
            outcome, frames = self._outcomes.popleft()
            frames = min(frames, self._held)  # An encoder may make two packets of one frame.
            self._held -= frames
            self._context.settle(outcome, frames)

    def close(self) -> None:
        self.publish()
        self._context.settle("discarded", self._held)


@asynccontextmanager
async def ticking(tick: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Await `tick()` now and then while the block runs. An error of either is raised as itself."""
    errors: list[BaseException] = []

    async def keep_ticking() -> None:
        while True:
            await anyio.sleep(_SECONDS)
            await tick()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(keep_ticking)
            yield
            group.cancel_scope.cancel()
    except BaseExceptionGroup as caught:
        errors += caught.exceptions
    if errors:
        raise errors.pop(0)
