"""Writes one source's packets into a series of files. Everything here blocks."""

import contextlib
import io
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

import av

from stages.items._packet import Packet, codes_alike
from stages.media.write._muxer import all_code_alike
from stages.sinks._archive import Archive
from stages.sinks._interleaver import Entry, GopStart
from stages.sinks._mp4_file import Mp4File
from stages.sinks._outbox import Outbox

_TIME_SLACK = 0.002  # Containers round times to milliseconds.
_SILENCE = 3.0  # A source that has had nothing written for these seconds is not being recorded.
_EARLY_PACKETS = 2048  # This much sound may wait for a file that has a track for it.


@final
@dataclass(frozen=True, slots=True)
class Recording:
    """A segment or a clip that has been saved.

    Attributes:
        source: The source's name.
        time: The first frame's `time`.
        wall_time: The first frame's `wall_time`, in Unix seconds.
        duration: The seconds that the video lasts.
    """

    source: str
    path: Path
    time: float
    wall_time: float
    duration: float


class Recorder:
    """Starts a new file at a keyframe when the coding has changed, and after a failure to write.

    Args:
        on_saved: Is given each finished file.
        seconds: A file also ends once it is this long.
        joins_connections: A file goes on across a reconnection.
    """

    def __init__(
        self,
        source: str,
        archive: Archive,
        outbox: Outbox,
        on_saved: Callable[[Recording], None],
        seconds: float,
        joins_connections: bool,
    ) -> None:
        self._source = source
        self._archive = archive
        self._outbox = outbox
        self._on_saved = on_saved
        self._seconds = seconds
        self._joins_connections = joins_connections
        self._file: Mp4File | None = None
        self._early_sound: deque[tuple[Packet, int]] = deque()
        self._latest_keyframe = -math.inf
        self._latest_name = 0  # in Unix milliseconds
        self._is_failing = False
        self._last_write = -math.inf
        archive.adopt(source)

    @property
    def is_recording(self) -> bool:
        """Whether packets are going into a file. A silent camera's file stays open."""
        is_fresh = time.monotonic() - self._last_write < _SILENCE
        return is_fresh and self._file is not None and not self._is_failing

    def add(self, entry: Entry) -> None:
        """Record a packet. The outcome of those that it stands for goes to the outbox in time."""
        packet, count, start = entry
        if start is not None and self._cut_if_due(packet, start) and start.is_gradual:
            packet = replace(packet, is_keyframe=False)
        if (file := self._file) is None:
            self._pass_over(count)
        elif packet.kind == "video":
            self._write(packet, count)
        elif not self._has_same_sound(file, packet):
            self._pass_over(count)
        elif file.takes_sound:
            self._write(packet, count)
        else:
            self._early_sound.append((packet, count))
            if len(self._early_sound) > _EARLY_PACKETS:
                self._pass_over(self._early_sound.popleft()[1])

    def finish(self) -> None:
        """Finish the open file. A later keyframe starts another."""
        self._close_file(math.inf)
        while self._early_sound:
            self._pass_over(self._early_sound.popleft()[1])
        self._latest_name = 0  # A late trigger may ask for a clip from before this one.

    def take_back(self) -> None:
        """Delete the open file, because its packets are about to be added again."""
        file, self._file = self._file, None
        if file is not None:
            self._outbox.count("consumed", file.unstored)
            with contextlib.suppress(OSError, av.FFmpegError):
                file.abandon()
                if file.path is not None:
                    self._archive.delete(file.path)
        self.finish()

    def _cut_if_due(self, keyframe: Packet, start: GopStart) -> bool:
        """Return whether a file starts here."""
        if (file := self._file) is not None:
            is_long = keyframe.time - file.keyframe.time + _TIME_SLACK >= self._seconds
            is_same = file.keyframe.connection == keyframe.connection
            if not (is_same or self._joins_connections) or keyframe.time < self._latest_keyframe:
                self._close_file(math.inf)
            elif (
                is_long
                or self._early_sound
                or not all_code_alike(file.keyframe.streams, keyframe.streams)
            ):
                self._close_file(start.time)
        self._latest_keyframe = keyframe.time
        if self._file is not None:
            return False
        self._file = Mp4File(keyframe, start.time, self._create, self._note_stored)
        # A player would start at a later keyframe, and pass over the packets before it.
        lead_in = [
            (replace(packet, is_keyframe=False) if n and packet.kind == "video" else packet, 0)
            for n, packet in enumerate(start.lead_in)
            if packet.kind == "video" or not self._early_sound
        ]
        # Sound that began in the middle of the last file has waited for this one.
        self._file.shows_early_sound = bool(self._early_sound)
        early, self._early_sound = self._early_sound, deque()
        for packet, count in (*lead_in, *early):
            file = self._file
            if file is not None and (packet.kind == "video" or self._has_same_sound(file, packet)):
                self._write(packet, count)
            else:
                self._pass_over(count)
        return True

    def _has_same_sound(self, file: Mp4File, sound: Packet) -> bool:
        first = file.keyframe
        if not (self._joins_connections or sound.connection == first.connection):
            return False
        return any(codes_alike(stream, sound.stream) for stream in first.streams[1:])

    def _create(self, wall_time: float) -> io.FileIO:
        # Names keep their order even if the clock is set back.
        earliest = max(round(wall_time * 1000), self._latest_name + 1)
        file, self._latest_name = self._archive.create(self._source, earliest)
        return file

    def _write(self, packet: Packet, count: int) -> None:
        assert self._file is not None
        self._last_write = time.monotonic()
        try:
            self._file.add(packet, count)
        except (OSError, av.FFmpegError) as error:
            self._give_up(error)

    def _close_file(self, end: float) -> None:
        if (file := self._file) is None:
            return
        try:
            file.close(end)
        except (OSError, av.FFmpegError) as error:
            self._give_up(error)
        else:
            self._file = None
            self._announce(file)

    def _note_stored(self, packets: int) -> None:
        file = self._file
        assert file is not None
        assert file.path is not None
        self._outbox.count("consumed", packets)
        self._archive.note_size(file.path, file.size)
        if self._is_failing:
            self._is_failing = False
            message = f"{self._source!r} is being recorded again"
            self._outbox.report("write_resumed", message, self._source)

    def _give_up(self, error: OSError | av.FFmpegError) -> None:
        file, self._file = self._file, None
        assert file is not None
        with contextlib.suppress(OSError, av.FFmpegError):
            file.abandon()
        self._outbox.count("dropped", file.unstored)
        if not self._is_failing:
            self._is_failing = True
            self._outbox.warn(
                "write_failed",
                f"{self._source!r} cannot be recorded in {str(self._archive.folder)!r} "
                f"({error.strerror}); its packets are dropped until it can",
                self._source,
            )
        self._announce(file)

    def _announce(self, file: Mp4File) -> None:
        if file.path is not None:
            self._archive.note_size(file.path, file.size, is_finished=True)
            self._on_saved(
                Recording(
                    self._source, file.path, file.start, file.wall_time, file.end - file.start
                )
            )

    def _pass_over(self, count: int) -> None:
        self._outbox.count("dropped" if self._is_failing else "filtered", count)
