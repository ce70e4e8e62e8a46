"""Keeps a live HLS playlist and its latest segments in a folder, for any web server to serve.

FFmpeg's own HLS muxer changes the target duration, and ignores a full disk. So it only makes each
segment here, in memory. The sections named are those of RFC 8216.
"""

import contextlib
import io
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av

from stages._errors import OutputExistsError
from stages.items._packet import Packet, StreamInfo
from stages.media._payload import Payload
from stages.media.write._containers import HLS
from stages.media.write._muxer import Muxer, starts_gop
from stages.sinks._mp4_file import box_offset
from stages.sinks._outbox import Outbox
from stages.sinks._stream_output import OutputError

# A segment ends at the first keyframe after this many seconds. The first one's length, up to the
# second figure, becomes the target duration, which no later one exceeds.
_SECONDS, _LONGEST_TARGET = 2, 10
_LISTED = 6
_HEAD_START = 2.0  # Timestamps begin here, so that those of decoding are not negative.
_TRANSPORT = {"mpegts_flags": "initial_discontinuity", "avoid_negative_ts": "disabled"}
_FRAGMENT = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "avoid_negative_ts": "disabled",
    "use_editlist": "0",
}


@dataclass(frozen=True)
class _Segment:
    """`header` names the file that a fragment of MP4 needs, and is None for MPEG-TS."""

    name: str
    seconds: float
    follows_break: bool
    header: str | None


class _Playlist:
    """The playlist's file, and the files that it lists or has lately listed. It blocks.

    Attributes:
        target: The target duration, which never changes (6.2.1). It is 0 until the first segment.
        next_number: The media sequence number of the next segment.
    """

    def __init__(self, path: Path) -> None:
        self.target = self.next_number = 0
        self._path = path
        # The playlist gives these names as URLs.
        self._prefix = re.sub(r"[^\w.-]", lambda m: f"_{ord(m[0]):x}", path.stem) + "-live-"
        self._ours = re.compile(re.escape(self._prefix) + r"\d+\.(ts|m4s|mp4)(\.tmp)?")
        self._segments: list[_Segment] = []
        self._breaks_before = 0
        self._seconds = 0.0  # of all the segments that have been added
        self._removed: deque[tuple[float, _Segment]] = deque()  # each with when it may be deleted

    def load(self) -> None:
        """Go on from an earlier run's playlist, and delete the segments that it does not list."""
        text = self._path.read_text("utf-8", "replace") if self._path.exists() else ""
        tags: dict[str, str] = {}
        for line in filter(None, text.splitlines()):
            if line.startswith("#"):
                tags.update([line.partition(":")[::2]])
                continue
            if not self._ours.fullmatch(line):
                raise OutputExistsError(
                    f"{str(self._path)!r} exists, and StreamSink did not write it"
                )
            header = tags.get("#EXT-X-MAP", "").removeprefix("URI=").strip('"')
            header = header if self._ours.fullmatch(header) else ""
            seconds = float(tags["#EXTINF"].partition(",")[0])
            is_break = tags.pop("#EXT-X-DISCONTINUITY", None) is not None
            self._segments.append(_Segment(line, seconds, is_break, header or None))
        self.target = int(tags.get("#EXT-X-TARGETDURATION", 0))
        self.next_number = int(tags.get("#EXT-X-MEDIA-SEQUENCE", 0)) + len(self._segments)
        self._breaks_before = int(tags.get("#EXT-X-DISCONTINUITY-SEQUENCE", 0))
        listed = {name for each in self._segments for name in (each.name, each.header)}
        for file in self._path.parent.iterdir():
            if self._ours.fullmatch(file.name) and file.name not in listed:
                file.unlink()

    def add(self, data: bytes, seconds: float, *, follows_break: bool, is_mp4: bool) -> None:
        """Store a segment and list it. After an error, the playlist is as it was."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        stem, listed, header = f"{self._prefix}{self.next_number}", self._segments, None
        if is_mp4:
            at = box_offset(data, b"moof")
            header = f"{stem}.mp4" if follows_break else listed[-1].header
            if follows_break:
                self._store(f"{stem}.mp4", data[:at])
            data = data[at:]
        self._store(name := f"{stem}.m4s" if is_mp4 else f"{stem}.ts", data)
        segments = [*listed, _Segment(name, seconds, follows_break and bool(listed), header)]
        target, old = self.target or max(_SECONDS, round(seconds)), 0
        # At least three target durations stay (6.2.2). Nothing can undo the header of an MP4.
        while old < len(listed) and (
            (segments[old].header is None) == is_mp4
            or (len(segments) - old > _LISTED and _length(segments[old + 1 :]) >= 3 * target)
        ):
            old += 1
        breaks = self._breaks_before + sum(each.follows_break for each in segments[:old])
        self._write(segments[old:], target, self.next_number + 1, breaks, "")
        self._segments, self._breaks_before, self.target = segments[old:], breaks, target
        self.next_number += 1
        self._seconds += seconds
        # A player may still ask for a segment for its own length and the playlist's (6.2.2).
        self._removed += [(self._seconds + s.seconds + _length(listed), s) for s in segments[:old]]
        self._delete_old()

    def end(self) -> None:
        if self._segments:
            numbers = self.target, self.next_number, self._breaks_before
            self._write(self._segments, *numbers, "#EXT-X-ENDLIST\n")

    def _write(
        self, segments: list[_Segment], target: int, stop: int, breaks: int, end: str
    ) -> None:
        lines, header = ["#EXTM3U", "#EXT-X-VERSION:6", f"#EXT-X-TARGETDURATION:{target}"], None
        lines += [f"#EXT-X-MEDIA-SEQUENCE:{stop - len(segments)}"]
        lines += [f"#EXT-X-DISCONTINUITY-SEQUENCE:{breaks}"]
        for segment in segments:
            lines += ["#EXT-X-DISCONTINUITY"] * segment.follows_break
            lines += [f'#EXT-X-MAP:URI="{segment.header}"'] * (segment.header != header)
            lines += [f"#EXTINF:{segment.seconds:.6f},", segment.name]
            header = segment.header
        self._store(self._path.name, ("\n".join(lines) + "\n" + end).encode())

    def _store(self, name: str, data: bytes) -> None:
        new = self._path.with_name(f"{name}.tmp")
        try:
            new.write_bytes(data)
            os.replace(new, self._path.with_name(name))
        finally:
            new.unlink(missing_ok=True)

    def _delete_old(self) -> None:
        while self._removed and self._removed[0][0] <= self._seconds:
            _, segment = self._removed.popleft()
            following = self._removed[0][1] if self._removed else self._segments[0]
            for name in {segment.name, segment.header} - {following.header}:
                with contextlib.suppress(OSError):
                    self._path.with_name(name or segment.name).unlink()


def _length(segments: list[_Segment]) -> float:
    return sum(segment.seconds for segment in segments)


class HlsOutput:
    """A `StreamOutput`. The segments of "door.m3u8" are "door-live-0.ts" and so on.

    HEVC goes into fragments of MP4, since Apple's players take it in nothing else.
    """

    container = HLS

    def __init__(self, playlist: Path, outbox: Outbox) -> None:
        self.shown = str(playlist)
        self._path, self._playlist, self._outbox = playlist, _Playlist(playlist), outbox
        self._streams: tuple[StreamInfo, ...] = ()
        self._muxer: Muxer | None = None
        self._data = io.BytesIO()
        self._origin = self._start = self._end = 0.0  # the stream's time 0, and the segment's span
        self._newest = 0.0  # the latest time of any frame
        self._connection: int | None = None
        self._unstored = 0
        self._follows_break = self._starts_gop = self._has_video = False

    def prepare(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._playlist.load()

    def open(self, streams: tuple[StreamInfo, ...], origin: float) -> None:
        with self._failing_as_output():
            self._store(self._end)
            self._streams, self._origin, self._follows_break = streams, origin - _HEAD_START, True
            self._connection, self._newest = None, origin
            self._begin(origin, True, None)

    def write(self, packet: Packet, count: int) -> None:
        payload = Payload.of(packet)
        with self._failing_as_output():
            if packet.kind == "video":
                # A frame that is shown later than all so far needs none of those that follow it.
                if packet.time > self._newest:
                    self._cut_if_due(packet)
                self._connection, self._has_video = packet.connection, True
                self._newest = max(self._newest, packet.time)
                seconds = min(payload.seconds or 1 / packet.stream.rate, _SECONDS)
                self._end = max(self._end, packet.time + seconds)
            if packet.time > self._origin:
                assert self._muxer is not None
                self._muxer.write(payload)
        self._unstored += count

    def finish(self) -> None:
        try:
            with self._failing_as_output():
                if self._streams:
                    self._store(self._end)
                    self._playlist.end()
        except OutputError as error:
            self._outbox.warn("stream_disconnected", f"cannot send to {self.shown}: {error}")

    def interrupt(self) -> None:
        pass

    def _cut_if_due(self, packet: Packet) -> None:
        """A segment's length must round to no more than the target duration (4.3.3.1)."""
        target, is_key = self._playlist.target or _LONGEST_TARGET, starts_gop(packet)
        seconds, gap = packet.time - self._start, packet.time - self._end
        is_break = self._connection not in (None, packet.connection) or gap > _SECONDS
        if is_break or (is_key and seconds >= target + 0.5 and gap > 0.25):
            self.open(self._streams, packet.time)
        elif seconds >= target + 0.2 or (
            is_key and (seconds > _SECONDS - 0.05 or not self._starts_gop)
        ):
            muxer, end = self._muxer, packet.time if is_key else self._end
            self._store(min(end, self._start + target + 0.499))
            self._begin(end, is_key, muxer)

    def _begin(self, start: float, is_key: bool, after: Muxer | None) -> None:
        format, options = ("mp4", _FRAGMENT) if self._is_mp4 else ("mpegts", _TRANSPORT)
        self._data, self._start, self._end = io.BytesIO(), start, start
        self._starts_gop, self._has_video = is_key, False
        self._muxer = Muxer(self._data, format, options, self._streams, self._origin, after=after)

    def _store(self, end: float) -> None:
        muxer, self._muxer = self._muxer, None
        if muxer is None:
            return
        muxer.close()
        if self._has_video:
            self._playlist.add(
                self._data.getvalue(),
                min(end - self._start, (self._playlist.target or _LONGEST_TARGET) + 0.499),
                follows_break=self._follows_break,
                is_mp4=self._is_mp4,
            )
            self._follows_break = False
        self._outbox.count("consumed" if self._has_video else "dropped", self._unstored)
        self._unstored = 0

    @property
    def _is_mp4(self) -> bool:
        return self._streams[0].codec == "hevc"

    @contextlib.contextmanager
    def _failing_as_output(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            muxer, self._muxer = self._muxer, None
            if muxer is not None:
                with contextlib.suppress(av.FFmpegError):
                    muxer.close()
            self._outbox.count("dropped", self._unstored)
            self._unstored = 0
            raise OutputError(error.strerror) from error
