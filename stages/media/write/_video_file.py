"""One video file, from its first picture to its final name. Everything here blocks.

Pictures go into the partial file in small pieces that stand alone, so that it plays after a kill.
At the end their packets and the sound's are put into a plain file, with its index first, which
takes the partial file's place.
"""

import contextlib
import heapq
import itertools
import operator
import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av

from stages._arguments import one_of
from stages._errors import ArgumentError, InputError
from stages.items._packet import StreamInfo
from stages.media._payload import Payload
from stages.media.write._containers import FILES, Container
from stages.media.write._encoding import Encoding
from stages.media.write._muxer import Muxer, reorder_depth
from stages.media.write._partial_file import PartialFile, checked_path
from stages.media.write._sound_track import SoundTrack
from stages.media.write._timing import even_rate, exact_rate
from stages.media.write._video_encoder import Still, VideoEncoder

VideoTarget = str | os.PathLike[str] | IO[bytes]

# The seconds that one step may take before a stopped run takes it for stuck. An encoder only
# computes, but VP9's may work through all the frames that it holds before it gives a packet.
_ENCODER_SECONDS, _DISK_SECONDS = 300, 30
_IN_PIECES = {
    "mp4": {"movflags": "empty_moov+negative_cts_offsets", "frag_duration": "250000"},
    "matroska": {"cluster_time_limit": "250"},
}
_INDEX_FIRST = {"mp4": {"movflags": "faststart"}, "matroska": {"cues_to_front": "1"}}
# The others need a packet before their header can be written.
_SOUND_IN_PIECES = ("aac", "opus", "mp3", "vorbis")
# Browsers show a frame of a GIF for a tenth of a second if it asks for less than this.
_SHORTEST_GIF_FRAME, _MOST_GIF_DELAY = 0.02, 0.1


@dataclass(frozen=True)
class Destination:
    """Where a video goes: a path, or the user's binary file."""

    container: Container
    path: Path | None
    file: IO[bytes] | None
    overwrite: bool

    @classmethod
    def checked(
        cls, owner: str, target: VideoTarget, format: str | None, overwrite: bool
    ) -> "Destination":
        if format is not None:
            one_of(owner, "format", format, FILES)
        endings = ", ".join(f".{ending}" for ending in FILES)
        file: Any = target
        if callable(getattr(file, "write", None)):
            try:
                file.write(b"")
            except (TypeError, ValueError, OSError):
                raise ArgumentError(f"{owner}: the file must be open for writing bytes") from None
            name, path = str(getattr(file, "name", "")), None
        else:
            file, path = None, checked_path(owner, file)
            name = str(path)
        if (container := FILES.get(format or Path(name).suffix[1:].lower())) is None:
            if path is None:
                raise ArgumentError(f'{owner}: a binary file needs a format, such as format="mp4"')
            raise ArgumentError(f"{owner}: path must end in {endings}: {name!r}")
        return cls(container, path, file, one_of(owner, "overwrite", overwrite, (True, False)))


class VideoFile:
    """Call `open`; then `add` and `finish`, or else `copy`; and at last `close`, come what may.

    Args:
        rate: That of the pictures, if they are known to come evenly.
        on_damage: Is told why some of the sound cannot be converted.
        keep_alive: Is told how many seconds the next step may take.

    Attributes:
        sound: Takes the sound, at any time before the end.
        frames: How many pictures have been added.
        size: What pictures are scaled to. By default it is the first one's.
    """

    sound: SoundTrack
    _file: PartialFile

    def __init__(
        self,
        destination: Destination,
        encoding: Encoding,
        threads: int,
        *,
        rate: Fraction | None = None,
        on_damage: Callable[[str], None] = lambda reason: None,
        keep_alive: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.frames = 0
        self.size: tuple[int, int] | None = None
        self.encoding, self._destination = encoding, destination
        self._container = destination.container
        self._threads, self._rate = threads, rate
        self._on_damage, self._keep_alive = on_damage, keep_alive
        self._cleanup = contextlib.ExitStack()
        self._first: Still | None = None
        self._encoder: VideoEncoder | None = None
        self._pieces: tuple[Muxer, _GuardedFile] | None = None
        self._early_sound: list[Payload] | None = []  # None once it is not written in pieces
        self._times, self._keyframes = array("d"), array("b")  # of each packet, as it is stored
        self._latest = self._end = 0.0
        self._is_whole = False

    def open(self) -> None:
        destination, stack = self._destination, self._cleanup
        if destination.path is None:
            # The user's file may not be able to seek, so it gets a copy at the end.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "video")
        else:
            path = destination.path.absolute()
        self._file = PartialFile(path, overwrite=destination.overwrite)
        stack.callback(self._file.close)
        self._file.open()
        self.sound = SoundTrack(self._container, path.parent, self._on_damage)
        stack.callback(self.sound.close)

    def add(self, still: Still, time: float, seconds: float) -> None:
        """Add a picture, to be shown from `time` on. If it is the last, it lasts `seconds`."""
        self._keep_alive(_ENCODER_SECONDS)
        if self._container.format == "gif":
            time = self._time_in_gif(time)
        if not self.frames and self._rate is None:
            # The second picture tells the encoder the rate. The caller may reuse its array.
            planes = tuple(plane.copy() for plane in still.pixels.planes)
            self._first = still._replace(pixels=still.pixels._replace(planes=planes))
        else:
            encoder = self._encoder or self._start(still, time)
            self._store(encoder.encode(still, time, seconds))
        self.frames += 1
        self._latest, self._end = time, time + seconds

    def add_sound(self, packet: Payload) -> None:
        """Add a packet to `sound`. One that is copied also goes into the pieces, for a kill."""
        self._keep_alive(_DISK_SECONDS)
        if not self.sound.add(packet) or self._early_sound is None:
            return
        if not (self.sound.can_copy and packet.stream.codec in _SOUND_IN_PIECES):
            self._early_sound = None
        elif self._pieces is None:
            self._early_sound.append(packet)
        elif packet.time >= 0:
            self._pieces[0].write(packet)

    def finish(self) -> None:
        """Complete the file that `add` has written, and give it its name."""
        if not self.frames:
            raise InputError(f"{self.encoding.owner} was given no frame; a video cannot be empty")
        self._make_whole()
        self._commit()

    def copy(self, video: StreamInfo, packets: Iterable[Payload], end: float) -> None:
        """Write a whole video of packets that are ready, with `sound`, and give it its name."""
        try:
            self._write_whole(self._file, video, packets, end, states_rate=True)
        except BaseException:
            self._is_whole = True
            raise
        self._commit()

    def start_again(self) -> None:
        """Forget what a `copy` that failed has written."""
        self._file.truncate(0)
        self._is_whole = False
        self.sound = SoundTrack(self._container, self._file.path.parent, self._on_damage)
        self._cleanup.callback(self.sound.close)

    def close(self) -> None:
        """Free everything. An unfinished video keeps all its frames, in the partial file."""
        with self._cleanup:
            if self.frames and not self._is_whole:
                with contextlib.suppress(OSError, av.FFmpegError, InputError):
                    self._make_whole()
                    self._hand_over(self._file.partial)

    def _start(self, still: Still, time: float) -> VideoEncoder:
        held, self._first = self._first, None
        first = still if held is None else held
        rate = self._rate or even_rate([0, time]) or exact_rate(1 / time)
        is_even = self._rate is not None
        self._is_whole = True  # If this fails, nothing can be saved.
        encoder = VideoEncoder(
            self.encoding, first, rate, self._threads, even=is_even, size=self.size
        )
        early = self._early_sound = self._early_sound or None
        streams = (encoder.stream, early[0].stream) if early else (encoder.stream,)
        output, container = _GuardedFile(self._file), self._container
        options = _IN_PIECES.get(_family(container), {}) | {"flush_packets": "1"}
        try:
            muxer = Muxer(output, container.format, options, streams, 0)
        except (av.FFmpegError, ValueError) as error:
            raise InputError(
                f"{self.encoding.owner}: {container.name} cannot hold {encoder.stream.codec} video"
            ) from error
        self._encoder, self._pieces, self._is_whole = encoder, (muxer, output), False
        while early:
            if (packet := early.pop(0)).time >= 0:
                muxer.write(packet)
        if held is not None:
            self._store(encoder.encode(first, 0, time))
        return encoder

    def _time_in_gif(self, time: float) -> float:
        earliest = self._latest + _SHORTEST_GIF_FRAME if self.frames else 0
        if earliest > time + _MOST_GIF_DELAY or (self._rate or 0) * _SHORTEST_GIF_FRAME > 1:
            raise InputError(
                f"{self.encoding.owner}: a GIF shows at most 50 frames a second; take fewer"
            )
        return round(max(time, earliest), 2)

    def _store(self, packets: Iterator[Payload]) -> None:
        assert self._pieces is not None
        muxer, output = self._pieces
        for packet in packets:
            self._keep_alive(_DISK_SECONDS)
            muxer.write(packet)
            self._times.append(packet.time)
            self._keyframes.append(packet.is_keyframe)
            self._keep_alive(_ENCODER_SECONDS)
        output.check()

    def _make_whole(self) -> None:
        if self._first is not None:
            self._start(self._first, self._end)
        assert self._encoder is not None
        assert self._pieces is not None
        encoder, (muxer, output), self._is_whole = self._encoder, self._pieces, True
        try:
            self._keep_alive(_ENCODER_SECONDS)
            self._store(encoder.flush())
        finally:
            self._encoder = self._pieces = self._early_sound = None
            muxer.close()
        output.check()
        if self._container.format == "gif":  # It has no index and no sound.
            return
        rate = self._rate or even_rate(sorted(self._times))
        if rate is not None:  # The source's container may have rounded the times.
            period = float(1 / rate)
            self._times = array("d", (round(time / period) * period for time in self._times))
        last = max(self._times)
        end = last + float(1 / rate) if rate else self._end
        whole = PartialFile(Path(f"{self._file.path}.new"), overwrite=True)
        try:
            whole.open()
            # These bytes are our own, and already in the form that the container wants.
            with (
                self._file.partial.open("rb") as file,
                av.open(file, "r", _family(self._container)) as pieces,
            ):
                extradata = pieces.streams.video[0].codec_context.extradata or b""
                depth = reorder_depth(self._times)
                video = replace(encoder.stream, extradata=extradata, reorder_depth=depth)
                video = replace(video, rate=rate or exact_rate(len(self._times) / end))
                packets = self._read_back(pieces, video, end - last)
                self._write_whole(whole, video, packets, end, states_rate=rate is not None)
            self._file.take_over(whole)
        finally:
            whole.discard()

    def _read_back(self, pieces: Any, video: StreamInfo, seconds: float) -> Iterator[Payload]:
        stored = (packet for packet in pieces.demux(video=0) if packet.size)
        for packet, time, is_keyframe in zip(stored, self._times, self._keyframes, strict=True):
            yield Payload(video, bytes(packet), time, seconds, bool(is_keyframe))

    def _write_whole(
        self,
        file: PartialFile,
        video: StreamInfo,
        packets: Iterable[Payload],
        end: float,
        *,
        states_rate: bool,
    ) -> None:
        container, output = self._container, _GuardedFile(file)
        output.on_write = lambda: self._keep_alive(
            _ENCODER_SECONDS
        )  # Sound may be encoded between.
        streams: tuple[StreamInfo, ...] = (video,)
        is_primed, sound_end = False, end
        if (track := self.sound.finish(end)) is not None:
            sound, sounds, sound_end = track
            if (first := next(sounds, None)) is not None:
                streams, is_primed = (video, sound), first.time < -0.001 and not container.is_mp4
                sounds = itertools.chain([first], sounds)
                packets = heapq.merge(packets, sounds, key=operator.attrgetter("time"))
        with contextlib.ExitStack() as stack:
            muxer = Muxer(
                output,
                container.format,
                _INDEX_FIRST[_family(container)] | {"flush_packets": "0"},
                streams,
                0,
                states_rate=states_rate,
                is_primed=is_primed,
                read_back=lambda: stack.enter_context(file.partial.open("rb")),
            )
            stack.callback(output.check)
            with contextlib.closing(muxer):
                for packet in packets:
                    muxer.write(packet, end if packet.stream.kind == "video" else sound_end)
                    output.check()

    def _commit(self) -> None:
        self._is_whole = True
        self._keep_alive(_ENCODER_SECONDS)
        self._file.commit(durably=self._destination.path is not None)
        self._hand_over(self._file.path)

    def _hand_over(self, path: Path) -> None:
        if (target := self._destination.file) is not None:
            with path.open("rb") as file:
                shutil.copyfileobj(file, target)


def _family(container: Container) -> str:
    return {"mov": "mp4", "webm": "matroska"}.get(container.format, container.format)


class _GuardedFile:
    """The file as FFmpeg wants it. After an error it writes no more, and keeps that for `check`."""

    def __init__(self, file: PartialFile) -> None:
        self.on_write: Callable[[], None] = lambda: None
        self._file = file
        self._at = 0
        self._error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.on_write()
        if self._error is None:
            try:
                self._file.write_at(self._at, data)
            except OSError as error:
                self._error = error
        self._at += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self._at if whence == os.SEEK_CUR else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def check(self) -> None:
        if self._error is not None:
            raise self._error
