"""An MP4 that can be played at every moment of its writing. Everything here blocks.

It grows by fragments of one GOP. Closing it adds an index, which makes it a plain MP4.
"""

import bisect
import functools
import io
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import av

from stages.items._packet import Packet, StreamInfo
from stages.sinks._muxer import Muxer, starts_gop

VIDEO_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "mjpeg")
_SOUND_CODECS = ("aac", "opus", "mp3", "mp2", "ac3", "eac3", "flac", "alac")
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


@functools.lru_cache(256)
def can_hold(sound: StreamInfo) -> bool:
    """Sound that FFmpeg refuses must not cost the video, so it is tried in a file of its own."""
    if sound.codec not in _SOUND_CODECS or not sound.rate:
        return False
    try:
        Muxer(io.BytesIO(), "mp4", {}, (sound,), 0).close()
    except (av.FFmpegError, ValueError):
        return False
    return True


class Mp4File:
    """Takes a keyframe first, or sound that came just before one.

    After an error, only `abandon` may be called.

    Args:
        keyframe: The first keyframe, which has yet to be added.
        create: Creates the file. That is put off until there is a whole fragment for it.
        on_stored: Is told how many of the counted packets have just reached the file.

    Attributes:
        path: None until the file exists.
        size: The bytes in the file.
        end: The `time` at which the last frame in the file ends.
        takes_sound: False once the file has been started without sound.
        unstored: How many counted packets are only in memory.
    """

    def __init__(
        self, keyframe: Packet, create: Callable[[], io.FileIO], on_stored: Callable[[int], None]
    ) -> None:
        self.keyframe = keyframe
        self.path: Path | None = None
        self.size = self.unstored = 0
        self.end = keyframe.time
        self.takes_sound = True
        self._create, self._on_stored = create, on_stored
        self._file: io.FileIO | None = None
        self._output = _CollectedBytes()
        self._muxer: Muxer | None = None
        self._first: list[Packet] = []  # all the packets, until a fragment has been stored
        self._first_bytes = 0
        # For each track: whether each packet that is only in memory is counted, and its time.
        self._waiting: list[deque[tuple[bool, float]]] = [deque(), deque()]

    def add(self, packet: Packet, is_counted: bool) -> None:
        self._waiting[packet.kind == "audio"].append((is_counted, packet.time))
        self.unstored += is_counted
        if not self.size:
            self._first.append(packet)
            self._first_bytes += packet.nbytes
        if self._muxer is not None:
            self._muxer.write(packet)
        elif self._has_first_fragment(packet):
            self._start(_FRAGMENTED)
        self._store()

    def close(self) -> None:
        if not self.size:
            # FFmpeg loses the packets of a hybrid file that has only one fragment.
            if self._muxer is not None:
                self._muxer.close()
            self._output = _CollectedBytes()
            self._start({})
        assert self._muxer is not None
        self._muxer.close()
        self._store(is_last=True)
        assert self._file is not None
        os.fsync(self._file.fileno())
        self._file.close()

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
        awaits_sound = not self._waiting[1] and any(map(can_hold, latest.streams[1:]))
        least = _SOUND_WAIT if awaits_sound else 0
        return starts_gop(latest) and latest.time > self.keyframe.time + least

    def _start(self, options: dict[str, str]) -> None:
        """The header is settled by the first GOP, which the muxer would keep in memory anyway."""
        packets = self._first
        sounds = [packet for packet in packets if packet.kind == "audio"]
        times = [packet.time for packet in packets if packet.kind == "video"]
        video = self.keyframe.stream
        video = replace(video, reorder_depth=max(video.reorder_depth, _reorder_depth(times)))
        # FFmpeg writes nothing until every stream has had a packet.
        self.takes_sound = bool(sounds)
        streams = (video, sounds[0].stream) if sounds else (video,)
        # Frames that are shown before their keyframe need the last file, so they are hidden.
        shown = (
            packet.time
            for packet in packets
            if not packet.is_discard and (packet.kind == "audio" or packet.time >= times[0])
        )
        origin = min(shown, default=times[0])
        self._muxer = Muxer(self._output, "mp4", options, streams, origin, {"comment": SIGNATURE})
        for packet in packets:
            self._muxer.write(packet)

    def _store(self, *, is_last: bool = False) -> None:
        """Move whole fragments from memory to the file."""
        if self._output.is_empty():
            return
        data = self._output.new.getvalue()
        counts = list(enumerate(map(len, self._waiting)) if is_last else _sample_counts(data))
        if not counts:
            return
        if self._file is None:
            self._file = self._create()
            self.path = Path(self._file.name)
        self._write_at(self.size, data)
        self.size += len(data)
        self._first.clear()
        stored, period = 0, float(1 / self.keyframe.stream.rate)
        for track, count in counts:
            for _ in range(count):
                is_counted, time = self._waiting[track].popleft()
                stored += is_counted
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


def _reorder_depth(times: list[float]) -> int:
    """Return the most frames that come before any one frame, and are shown after it."""
    earlier: list[float] = []
    depth = 0
    for time in times:
        depth = max(depth, len(earlier) - bisect.bisect(earlier, time))
        bisect.insort(earlier, time)
    return depth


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
