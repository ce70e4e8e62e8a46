"""An MP4 that can be played at every moment of its writing. Everything here blocks.

It grows by fragments of one GOP. Closing it adds an index, which makes it a plain MP4.
"""

import io
import json
import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from stages.items._packet import Packet
from stages.media._payload import Payload
from stages.media.write._muxer import Muxer, reorder_depth, starts_gop
from stages.media.write._partial_file import sync_folder

# Each file has this comment near its start or its end, so no other file is taken for ours.
SIGNATURE = "Recorded by streamkit"

# A longer GOP is written in several fragments, so that memory is bounded.
_FRAGMENT_BYTES = 8 << 20
_FIRST_FRAGMENT_PACKETS = 4096
_FRAGMENTED = {
    # With delay_moov the file gets an edit list, without which B-frames would make it start late.
    "movflags": "hybrid_fragmented+frag_keyframe+delay_moov",
    "frag_size": str(_FRAGMENT_BYTES),
    "flush_packets": "1",
}
_SOUND_WAIT = 0.5  # The seconds of video after which a file starts without its sound.
_BOX = struct.Struct(">I4s")
_LARGEST_INDEX = 64 << 20


class Mp4File:
    """Takes packets in the order of an `Interleaver`. After an error, only `abandon` may be called.

    Args:
        keyframe: The keyframe that it starts at, which has yet to be added.
        start: Frames before this time are stored only so that later ones can be decoded.
        create: Creates the file, given its wall time. That is put off until there is a whole
            fragment for it.
        on_stored: Is told how many of the source's packets have just reached the file.

    Attributes:
        path: None until the file exists.
        size: The bytes in the file.
        start: The `time` of the first frame that is shown. `wall_time` is that frame's too.
        end: The `time` at which the last frame in the file ends.
        takes_sound: False once the file has been started without sound.
        shows_early_sound: Sound from before the first frame is played, and not hidden.
        unstored: How many of the source's packets are only in memory.
    """

    def __init__(
        self,
        keyframe: Packet,
        start: float,
        create: Callable[[float], io.FileIO],
        on_stored: Callable[[int], None],
    ) -> None:
        self.keyframe = keyframe
        self.path: Path | None = None
        self.size = self.unstored = 0
        self.start = self.end = start
        self.wall_time = keyframe.wall_time
        self.takes_sound, self.shows_early_sound = True, False
        self._create, self._on_stored = create, on_stored
        self._file: io.FileIO | None = None
        self._output = _CollectedBytes()
        self._muxer: Muxer | None = None
        self._first: list[Packet] = []  # all the packets, until a fragment has been stored
        self._first_bytes = 0
        self._held: dict[str, Payload] = {}  # The last of each kind waits to learn its length.
        self._has_written_sound = False  # FFmpeg stores nothing until then.
        # For each track: the count and the time of each packet that is only in memory.
        self._waiting: list[deque[tuple[int, float]]] = [deque(), deque()]

    def add(self, packet: Packet, count: int) -> None:
        self._waiting[packet.kind == "audio"].append((count, packet.time))
        self.unstored += count
        if not self.size:
            self._first.append(packet)
            self._first_bytes += packet.nbytes
        if self._muxer is not None:
            self._write(packet)
        elif self._has_first_fragment(packet):
            self._start(_FRAGMENTED)
        self._store()

    def close(self, end: float = math.inf) -> None:
        """Finish the file. If the next starts at the time `end`, this one lasts until then."""
        if not self.size:
            # FFmpeg loses the packets of a hybrid file that has only one fragment.
            if self._muxer is not None:
                self._muxer.close()
            self._output, self._held = _CollectedBytes(), {}
            self._has_written_sound = False
            self._start({})
        assert self._muxer is not None
        for kind, held in self._held.items():
            if kind == "video" and held.time < end < math.inf:
                held, self.end = held._replace(seconds=end - held.time), end
            self._muxer.write(held, end)
        self._muxer.close()
        self._store(is_last=True)
        assert self._file is not None
        os.fsync(self._file.fileno())
        self._file.close()
        sync_folder(Path(self._file.name).parent)

    def abandon(self) -> None:
        """Leave the file with its whole fragments, or remove it if it has none."""
        try:
            if self._file is not None and self.path is not None:
                with self._file:
                    self._file.truncate(self.size)
                if not self.size:
                    path, self.path = self.path, None
                    path.unlink()
        finally:
            if self._muxer is not None:
                self._muxer.close()

    def _has_first_fragment(self, latest: Packet) -> bool:
        if self._first_bytes > _FRAGMENT_BYTES or len(self._first) > _FIRST_FRAGMENT_PACKETS:
            return True
        awaits_sound = not self._waiting[1] and len(latest.streams) > 1
        least = _SOUND_WAIT if awaits_sound else 0
        return starts_gop(latest) and latest.time > self.keyframe.time + least

    def _start(self, options: dict[str, str]) -> None:
        """The header is settled by the first GOP, which the muxer would keep in memory anyway."""
        packets = self._first
        sounds = [packet for packet in packets if packet.kind == "audio"]
        frames = [packet for packet in packets if packet.kind == "video"]
        video, depth = self.keyframe.stream, reorder_depth(packet.time for packet in frames)
        video = replace(video, reorder_depth=max(video.reorder_depth, depth))
        # FFmpeg writes nothing until every stream has had a packet.
        self.takes_sound = bool(sounds)
        streams = (video, sounds[0].stream) if sounds else (video,)
        shown = [p for p in frames if not p.is_discard and p.time >= self.start] or frames
        self.start = min(packet.time for packet in shown)
        # The first frames of a connection do not yet tell how late they have come.
        latest = [p for p in shown if p.connection == shown[0].connection][:-1] or shown
        self.wall_time = latest[-1].wall_time + (self.start - latest[-1].time)
        origin = (
            min(self.start, sounds[0].time) if self.shows_early_sound and sounds else self.start
        )
        tags = {"comment": SIGNATURE, "description": json.dumps(self.keyframe.source)}
        self._muxer = Muxer(self._output, "mp4", options, streams, origin, tags)
        for packet in packets:
            self._write(packet)

    def _write(self, packet: Packet) -> None:
        assert self._muxer is not None
        if (held := self._held.pop(packet.kind, None)) is not None:
            self._muxer.write(held)
        ends_fragment = starts_gop(packet) and held is not None and not held.is_keyframe
        if ends_fragment or (packet.kind == "audio" and not self._has_written_sound):
            self._muxer.write(Payload.of(packet))
        else:
            self._held[packet.kind] = Payload.of(packet)
        self._has_written_sound |= packet.kind == "audio"

    def _store(self, *, is_last: bool = False) -> None:
        """Move whole fragments from memory to the file."""
        if self._output.is_empty():
            return
        data = self._output.new.getvalue()
        counts = list(enumerate(map(len, self._waiting)) if is_last else _sample_counts(data))
        if not counts:
            return
        if self._file is None:
            self._file = self._create(self.wall_time)
            self.path = Path(self._file.name)
        self._write_at(self.size, data)
        self.size += len(data)
        self._first.clear()
        stored, period = 0, float(1 / self.keyframe.stream.rate)
        for track, count in counts:
            for _ in range(count):
                packets, time = self._waiting[track].popleft()
                stored += packets
                if not track:
                    self.end = max(self.end, time + period)
        self.unstored -= stored
        self._on_stored(stored)
        # The last of these hides the fragments' headers, so it must follow the index.
        for offset, patch in self._output.advance():
            self._write_at(offset, patch)

    def _write_at(self, offset: int, data: bytes) -> None:
        assert self._file is not None
        self._file.seek(offset)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


class _CollectedBytes:
    """The file as FFmpeg sees it. It only collects, so a full disk never reaches the muxer.

    Attributes:
        new: The bytes that follow those in the file.
    """

    def __init__(self) -> None:
        self.new = io.BytesIO()
        self._patches: list[tuple[int, bytes]] = []
        self._at = self._stored = self._end = 0

    def write(self, data: bytes) -> int:
        if (old := min(len(data), self._stored - self._at)) > 0:
            self._patches.append((self._at, bytes(data[:old])))
        if old < len(data):
            self.new.seek(max(0, self._at - self._stored))
            self.new.write(data[max(0, old) :])
        self._at += len(data)
        self._end = max(self._end, self._at)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._end)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def is_empty(self) -> bool:
        return self._end == self._stored

    def advance(self) -> list[tuple[int, bytes]]:
        """Take `new` as stored. Return the changes to earlier bytes, each with its offset."""
        patches, self._patches = self._patches, []
        self.new, self._stored = io.BytesIO(), self._end
        return patches


def indexed_duration(path: str) -> float | None:
    """Return the seconds of a finished file's video, or None if the file is not finished.

    FFmpeg takes many times as long to tell this, and a week has ten thousand files.
    """
    with open(path, "rb") as file:
        while len(header := file.read(16)) == 16:
            size, kind = _BOX.unpack_from(header)
            size = int.from_bytes(header[8:]) if size == 1 else size
            if size < _BOX.size:
                break
            file.seek(size - 16 if kind != b"moov" else -16, os.SEEK_CUR)
            if kind == b"moov" and size < _LARGEST_INDEX:
                return _shown_seconds(memoryview(file.read(size))[_BOX.size :])
            if kind == b"moov":
                break
    return None


def _shown_seconds(movie: memoryview) -> float | None:
    """Add up the edits of the first track that show something."""
    try:
        (header,), track = _boxes(movie, b"mvhd"), next(_boxes(movie, b"trak"))
        (edits,) = _boxes(next(_boxes(track, b"edts")), b"elst")
        scale = int.from_bytes(header[20:24] if header[0] else header[12:16])
        entries = struct.iter_unpack(">QqI" if edits[0] else ">IiI", edits[8:])
        seconds: float = sum(length for length, start, _ in entries if start >= 0) / scale
    except (ValueError, StopIteration, IndexError, ZeroDivisionError, struct.error):
        return None
    return None if any(_boxes(movie, b"mvex")) else seconds


def box_offset(data: bytes, kind: bytes) -> int:
    """Return where the first box of this kind starts."""
    at = 0
    while (header := _BOX.unpack_from(data, at))[1] != kind:
        at += header[0]
    return at


def _sample_counts(data: bytes) -> Iterator[tuple[int, int]]:
    """Give the track, from 0, and the number of packets of each run in these fragments."""
    for fragment in _boxes(memoryview(data), b"moof"):
        for track in _boxes(fragment, b"traf"):
            (header,) = _boxes(track, b"tfhd")
            for run in _boxes(track, b"trun"):
                yield int.from_bytes(header[4:8]) - 1, int.from_bytes(run[4:8])


def _boxes(data: memoryview, kind: bytes) -> Iterator[memoryview]:
    at = 0
    while at + _BOX.size <= len(data):
        size, found = _BOX.unpack_from(data, at)
        if found == kind:
            yield data[at + _BOX.size : at + size]
        at += max(size, _BOX.size)
