"""What `SegmentSink` and `ClipSink` do alike in a run: take each source's packets off the loop."""

import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, Never, Protocol, TypeVar

import anyio

from stages.items._packet import Packet
from stages.media._recorder_lag import RecorderLag
from stages.media.write._adapter import Adapter, Counted
from stages.media.write._containers import MP4
from stages.media.write._encoding import Encoding
from stages.sinks._archive import Archive
from stages.sinks._interleaver import Entry, Interleaver
from stages.sinks._outbox import Outbox, ticking
from stages.sinks._recorder import Recorder, Recording
from streamkit import ArgumentError, InputError, StageContext

OnSaved = Callable[[Recording], object]

# The seconds that one step on the disk may take before a stopped run takes it for stuck.
_DISK_SECONDS = 30
# The seconds for which a stopped run waits to count and announce its last files.
_CLOSING_SECONDS = 5


class PacketWriter(Protocol):
    """Takes the packets of one source, with blocking calls."""

    def add(self, entry: Entry) -> None: ...
    def finish(self) -> None: ...


W = TypeVar("W", bound=PacketWriter)


def checked_on_saved(sink: str, on_saved: OnSaved | None) -> OnSaved | None:
    if not (on_saved is None or callable(on_saved)):
        raise ArgumentError(f"{sink}: on_saved must be callable, not {on_saved!r}")
    return on_saved


class RecordingRun(Generic[W]):
    """One run of a recording sink. Subclasses say what becomes of a source's packets.

    Args:
        event: The kind of the event for a saved file.

    Attributes:
        writers: The writer of each source that has begun and not ended. Only blocking calls
            change it.
        wall_offsets: For each of those, its latest packet's `wall_time` less its `time`.
    """

    def __init__(
        self,
        context: StageContext[Packet, Never],
        archive: Archive,
        on_saved: OnSaved | None,
        event: str,
    ) -> None:
        self.writers: dict[str, W] = {}
        self.wall_offsets: dict[str, float] = {}
        self.outbox = Outbox(context)
        self._inputs: dict[str, tuple[Adapter, Interleaver]] = {}
        self._context = context
        self._archive = archive
        self._on_saved = on_saved
        self._event = event
        self._saved: deque[Recording] = deque()
        self._announcing = 0  # how many calls of `on_saved` are under way
        self._adopted: set[str] = set()
        # A source of the run may replay the packets of several others.
        self._names: dict[str, set[str]] = {}
        self._one_call = threading.Lock()  # A call that timed out may still be running.

    def new_writer(self, source: str) -> W:
        raise NotImplementedError

    def has_chores(self) -> bool:
        """Whether `do_chores` has work, even if no packet comes. This must not block."""
        return self._archive.is_due()

    def do_chores(self) -> None:
        """This blocks. It is called after each packet, and a few times a second if need be."""
        if self._archive.is_due() and not (self._saved or self._announcing):
            self._archive.delete_old(self._keep_alive)

    def new_recorder(self, source: str, seconds: float, *, joins_connections: bool) -> Recorder:
        on_saved = self._saved.append
        return Recorder(source, self._archive, self.outbox, on_saved, seconds, joins_connections)

    def finish(self, source: str) -> None:
        self._keep_alive()
        (adapter, interleaver), writer = self._inputs.pop(source), self.writers.pop(source)
        self.wall_offsets.pop(source, None)
        try:
            _pass_on(adapter.finish(), interleaver, writer)
            for entry in interleaver.flush():
                writer.add(entry)
        finally:
            writer.finish()

    async def serve(self) -> None:
        context = self._context
        context.queue.defer(lambda: self._locked(self._finish_all))
        await context.queue.run(lambda: self._archive.folder.mkdir(parents=True, exist_ok=True))
        try:
            await self._tick()
            async with ticking(self._tick):
                await context.each(self._take, source_ended=self._end_source)
        finally:
            try:
                with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                    await self._call(self._finish_all)
            finally:
                self.outbox.close()

    async def _take(self, packet: Packet) -> None:
        name = self._context.name
        if not isinstance(packet, Packet):
            raise InputError(
                f"{name} takes the packets of Demux, not a {type(packet).__name__}; "
                "VideoSink encodes frames"
            )
        self._names.setdefault(self._context.source, set()).add(packet.source)
        self.outbox.hold()
        is_live = packet._is_live
        lag = self._context.shared(RecorderLag) if is_live else None
        if is_live and lag is None:
            self._context.share(lag := RecorderLag())
        await self._call(self._add, packet, lag)

    async def _end_source(self, source: str, error: BaseException | None) -> None:
        await self._call(self._finish_these, self._names.pop(source, set()))

    async def _tick(self) -> None:
        # A camera that is offline sends no packet, but its old files must count and expire.
        before, self._adopted = self._adopted, set(self._context.sources)
        for source in self._adopted - before:
            await self._call(self._archive.adopt, source)
        if self.has_chores():
            await self._call(self.do_chores)

    async def _call(self, fn: Callable[..., None], *args: Any) -> None:
        await self._context.queue.run(self._locked, fn, *args)
        self.outbox.publish()
        while self._saved:
            self._announcing += 1
            try:
                await self._announce(self._saved.popleft())
            finally:
                self._announcing -= 1
            if not self._saved and self._archive.is_due():  # Deleting has waited for `on_saved`.
                await self._context.queue.run(self._locked, self.do_chores)
                self.outbox.publish()

    async def _announce(self, recording: Recording) -> None:
        self._context.report(self._event, str(recording.path), source=recording.source)
        if inspect.iscoroutinefunction(self._on_saved):
            await self._on_saved(recording)
        elif self._on_saved is not None:
            result = await self._context.queue.run(self._on_saved, recording)
            if inspect.isawaitable(result):
                await result

    def _locked(self, fn: Callable[..., None], *args: Any) -> None:
        with self._one_call:
            self._keep_alive()
            fn(*args)
            self._context.keep_alive(0)

    def _keep_alive(self) -> None:
        self._context.keep_alive(_DISK_SECONDS)

    def _add(self, packet: Packet, lag: RecorderLag | None) -> None:
        if lag is not None:
            lag.note(packet.wall_time)
        if (source := packet.source) not in self.writers:
            encoding = Encoding.checked(self._context.name, MP4)
            lose = partial(self.outbox.lose, source=source)
            self._inputs[source] = Adapter(encoding, 1, lose), Interleaver()
            self.writers[source] = self.new_writer(source)
        adapter, interleaver = self._inputs[source]
        self.wall_offsets[source] = packet.wall_time - packet.time
        _pass_on(adapter.add(packet), interleaver, self.writers[source])
        self.do_chores()

    def _finish_these(self, sources: set[str]) -> None:
        self.do_chores()
        with contextlib.ExitStack() as stack:
            for source in sources & self.writers.keys():
                stack.callback(self.finish, source)
        self.do_chores()

    def _finish_all(self) -> None:
        self._finish_these(set(self.writers))


def _pass_on(packets: Iterable[Counted], interleaver: Interleaver, writer: PacketWriter) -> None:
    for packet, count in packets:
        for entry in interleaver.add(packet, count):
            writer.add(entry)
