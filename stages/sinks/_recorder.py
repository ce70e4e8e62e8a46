"""Writes one source's packets into a series of files. Everything here blocks."""

import contextlib
import io
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import final

import av

from stages.items._packet import Packet
from stages.sinks._archive import Archive
from stages.sinks._mp4_file import Mp4File, can_hold
from stages.sinks._muxer import all_code_alike, starts_gop
from stages.sinks._outbox import Outbox

_TIME_SLACK = 0.002  # Containers round times to milliseconds.
# Up to this many packets of sound wait for a file. Sound that came while no file was open is kept
# only from this many seconds before the picture.
_EARLY_PACKETS, _EARLY_SECONDS = 2048, 1.0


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
        self._early_sound: deque[tuple[Packet, bool]] = deque()
        self._latest_keyframe = -math.inf
        self._latest_name = 0  # in Unix milliseconds
        self._is_failing = self._has_warned_of_sound = False
        archive.adopt(source)

    def add(self, packet: Packet, is_counted: bool = True) -> None:
        """Record `packet`. If it `is_counted`, its outcome goes to the outbox, now or later."""
        if starts_gop(packet):
            self._cut_if_due(packet)
        file = self._file
        if packet.kind == "video" and file is None:
            self._pass_over(is_counted)
        elif packet.kind == "video":
            self._write(packet, is_counted)
        elif not can_hold(packet.stream):
            self._leave_out(packet, is_counted)
        elif file is not None and file.takes_sound and not self._needs_new_file(file, packet):
            self._write(packet, is_counted)
        else:
            self._early_sound.append((packet, is_counted))
            if len(self._early_sound) > _EARLY_PACKETS:
                self._pass_over(self._early_sound.popleft()[1])

    def finish(self) -> None:
        """Finish the open file. A later keyframe starts another."""
        self._close_file()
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

    def _cut_if_due(self, keyframe: Packet) -> None:
        earliest_sound = keyframe.time - (0 if self._is_failing else _EARLY_SECONDS)
        if (file := self._file) is not None:
            length = keyframe.time - file.keyframe.time + _TIME_SLACK
            is_long = length >= self._seconds
            if self._needs_new_file(file, keyframe) or keyframe.time < self._latest_keyframe:
                self._close_file()
            elif is_long or self._early_sound:
                earliest_sound = -math.inf
                self._close_file()
        self._latest_keyframe = keyframe.time
        if self._file is None:
            self._file = Mp4File(keyframe, lambda: self._create(keyframe), self._note_stored)
            sounds, self._early_sound = self._early_sound, deque()
            for sound, is_counted in sounds:
                fits = sound.time >= earliest_sound and sound.stream in keyframe.streams
                if fits and self._file is not None:
                    self._write(sound, is_counted)
                else:
                    self._pass_over(is_counted)

    def _needs_new_file(self, file: Mp4File, packet: Packet) -> bool:
        if not self._joins_connections and packet.connection != file.keyframe.connection:
            return True
        return not all_code_alike(file.keyframe.streams, packet.streams)

    def _create(self, keyframe: Packet) -> io.FileIO:
        # Names keep their order even if the clock is set back.
        earliest = max(math.floor(keyframe.wall_time * 1000), self._latest_name + 1)
        file, self._latest_name = self._archive.create(self._source, earliest)
        return file

    def _write(self, packet: Packet, is_counted: bool) -> None:
        assert self._file is not None
        try:
            self._file.add(packet, is_counted)
        except (OSError, av.FFmpegError) as error:
            self._give_up(error)

    def _close_file(self) -> None:
        if (file := self._file) is None:
            return
        try:
            file.close()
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
            self._outbox.report("write_resumed", f"{self._source!r} is being recorded again")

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
            )
        self._announce(file)

    def _announce(self, file: Mp4File) -> None:
        if file.path is not None:
            first = file.keyframe
            self._archive.note_size(file.path, file.size, is_finished=True)
            self._on_saved(
                Recording(
                    self._source, file.path, first.time, first.wall_time, file.end - first.time
                )
            )

    def _pass_over(self, is_counted: bool) -> None:
        self._outbox.count("dropped" if self._is_failing else "filtered", is_counted)

    def _leave_out(self, sound: Packet, is_counted: bool) -> None:
        self._outbox.count("filtered", is_counted)
        if not self._has_warned_of_sound:
            self._has_warned_of_sound = True
            self._outbox.warn(
                "audio_left_out",
                f"MP4 cannot hold the {sound.stream.codec} sound of {self._source!r}, so only its "
                "video is recorded; set the camera to AAC or Opus, or pass Demux(audio=False)",
            )
