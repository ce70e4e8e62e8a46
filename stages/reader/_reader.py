"""Any frame of a video, with plain calls."""

import dataclasses
import itertools
import math
import random
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self, SupportsIndex, Unpack, final

import numpy as np
from numpy.typing import NDArray

from stages._advice import advising
from stages._arguments import integer, is_number, one_of, seconds
from stages._errors import DecodeError
from stages._limits import MAX_SOUND_BYTES, MOST_CHANNELS, MOST_SAMPLE_RATE, beyond_limit
from stages.items import _showing
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._tensor_batch import TensorBatch
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.media._video_info import VideoInfo
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._source import VideoSource
from stages.media.write._cutting import Cut, stretch_of, trimmed, write_stretches
from stages.media.write._encoding import Encoding, EncodingArguments
from stages.media.write._video_file import Destination, VideoTarget
from stages.reader import _lookup
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._handle import Handle
from stages.reader._lookup import Match
from stages.reader._rows import ResultRows
from stages.resize._stage import Resize
from stages.transform._from_stages import RGB, transform_of
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError, Device, Stage

TransformStages = Stage[Frame, Any] | Stage[Any, TensorBatch]


@final
@advising(
    {
        "read grab retrieve next": "loop over it, as in `for frame in video`, or take video[n]",
        "set seek get_frame_at": "there is no position to set, and video[n] is any frame",
        "get_batch get_frames_at": "use video.frames(indices)",
        "get_frames_in_range": "use a slice, as in video[start:stop:step]",
        "get_frame_played_at get_frames_played_at": "use video.frames_at(times)",
        "get metadata get_avg_fps fps width height duration": "video.info has the facts",
        "isOpened": "a source that cannot be opened raises a DecodeError",
        "release": "use close(), or a with block",
    }
)
class VideoReader:
    """An open video, whose frames can be read in any order. Every call blocks.

    The frames, their indices and their times are those of a whole read by `Decode`. `video[n]` is
    one frame as a numpy array, by default (H, W, 3) uint8 RGB, and a slice stacks several. A reader
    may be called from several threads, and may be pickled or inherited by a forked process, where
    it opens the source again.

    A call blocks any event loop that it is made on. Ctrl-C ends it at once, and the reader can
    still be used. A pickled reader's relative path keeps its meaning. Dropping a reader closes it.
    Frames of two sizes can share a result only if a `Resize` gives them one size.

    Args:
        source: Anything that `Decode` takes, except a live source or a stream that does not seek.
        transform: `Resize(...)`, `Format(...)` or `Resize(...) | Format(...)`, to apply to each
            frame. A lone `Resize` gives uint8 RGB. Batch sizes do not matter here. A
            `RandomResizedCrop` or `RandomFlip` is drawn once for each call, from Python's `random`.
        threads: The cores that one call may keep busy. By default, all that the process may use.
        name: The name in infos; by default the path, or the URL without its password.
        stream: Which of the video streams, from 0.
        color_matrix: As in `Decode`. So are `color_range`, `deblock`, `tone_map` and `background`.
        arguments: `allow`, `verify`, `open_timeout`, `read_timeout`, `transport`, `format`,
            `options` and `spool_bytes`, as in `Decode`. By default a call raises if its answer
            depends on a part that is damaged or missing; `on_damage="skip"` accepts what is there.
            `max_bytes` is the most that one call may return: by default 16 GiB of frames, or 4 GiB
            of sound.

    Raises:
        DecodeError: The source cannot be opened, or does not allow random access.

    Damage:
        By default, a damaged GOP's frames from the damage on are a `DecodeError`, and so is a
        stretch of sound that holds damage. In a video that is cut short or has lost packets, what
        comes before can be read. `len`, `info` and all that counts from the end or reaches past it
        then raise.

        With `on_damage="skip"`, frames are read as the decoder patches them. One that is lost is
        left out of a slice or a loop, and is an error if it is asked for. A cut video has the
        frames that are there, with a logged warning, and damaged sound is zeros.

    Cost:
        Reading on from the last frame neither seeks nor starts the GOP again. One call spreads its
        GOPs over the cores, and a lone GOP gets frame threads. From HTTP and object stores only the
        needed ranges are fetched.

        An MP4's own table finds a frame at any length, within the limits of `Decode`'s seeking.
        Other containers, and an MP4 with several edits, are scanned once up to it, with no
        decoding. Playlists and numbered images go back to their start for an earlier frame. What
        `Decode` cannot sample without decoding is decoded on one thread, from the last read or from
        the start.
    """

    def __init__(
        self,
        source: VideoSource,
        *,
        transform: TransformStages | None = None,
        threads: int | None = None,
        name: str | None = None,
        stream: int | None = None,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
        deblock: bool = True,
        tone_map: bool = True,
        background: Background | None = WHITE,
        **arguments: Unpack[OpenArguments],
    ) -> None:
        pixels = PixelOptions.checked(
            "VideoReader", color_matrix, color_range, deblock, tone_map, background
        )
        self._prepare("VideoReader", source, transform, threads, name, stream, pixels, arguments)
        self._open()

    @property
    def info(self) -> VideoInfo:
        """The video's facts, as `probe(exact=True)` gives them."""
        return self._handle.call(RandomAccess.info)

    def __len__(self) -> int:
        """Return the number of frames. Unless an MP4 lists them, the first call reads them all."""
        return self._handle.call(RandomAccess.frame_count)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: SupportsIndex | slice) -> NDArray[Any]:
        if isinstance(key, slice):
            return self.frames(key).array
        if not isinstance(key, SupportsIndex) or getattr(key, "ndim", 0) > 0:
            raise TypeError(
                f"{self._owner} takes an index or a slice, not {type(key).__name__}; "
                "frames() takes a list of indices, and frames_at() a list of times"
            )
        row: NDArray[Any] = self.frames([key]).array[0]
        return row

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Give each frame in turn, as `video[n]` would."""
        for index in itertools.count():
            try:
                yield from self._handle.call(partial(self._read_those_there, [index])).array
            except IndexError:
                return

    def frames(
        self,
        indices: Iterable[SupportsIndex] | slice,
        *,
        transform: TransformStages | None = None,
    ) -> TensorBatch:
        """Return the frames with these indices, in the order asked and with any repeats.

        Args:
            indices: A negative one counts from the end. A slice selects as it does from a list.
            transform: In place of the reader's own, for this call.

        Raises:
            IndexError: There is no such frame.
            DecodeError: One of the frames is damaged, or refers to one that is.
            TruncatedError: The video is cut short, and the frames may lie past the cut.
        """
        if isinstance(indices, slice):
            return self._handle.call(
                lambda video: self._read_those_there(
                    _lookup.from_slice(video, indices), video, transform
                )
            )
        asked = _lookup.checked_indices(self._owner, indices)
        return self._handle.call(
            lambda video: self._read(
                video, len(asked), _by_index(_lookup.from_list(video, asked)), transform
            )
        )

    def frames_at(
        self,
        times: Iterable[float],
        *,
        match: Match = "shown",
        tolerance: float | None = None,
        transform: TransformStages | None = None,
    ) -> TensorBatch:
        """Return a frame for each of these seconds from the first frame, in the order asked.

        A frame within 2 ms of a time, or a quarter of a frame period if that is less, is at it.

        Args:
            match: "shown" takes the frame that a player shows at the time, "nearest" the one that
                starts nearest to it, and "after" the first at or after it, as `Decode` does.
            tolerance: Refuse a frame that starts more than this many seconds from its time.
            transform: In place of the reader's own, for this call.

        Raises:
            IndexError: A time is outside the video, or its frame is outside the tolerance.
            DecodeError: One of the frames is damaged, or refers to one that is.
        """
        one_of(self._owner, "match", match, ("shown", "nearest", "after"))
        seconds(self._owner, "tolerance", tolerance)
        asked = sorted((time, row) for row, time in enumerate(self._checked_times(times)))

        def read(video: RandomAccess) -> TensorBatch:
            # Each time is looked up only when its turn comes, so that its GOP is read just once.
            wanted = ((_lookup.at_time(video, time, match, tolerance), row) for time, row in asked)
            return self._read(video, len(asked), wanted, transform)

        return self._handle.call(read)

    def audio(
        self,
        start: float = 0.0,
        end: float | None = None,
        *,
        rate: int | None = None,
        channels: int | None = None,
    ) -> NDArray[np.float32]:
        """Return the sound as (channels, samples) of float32. Sample n is at `start + n / rate`.

        Times are on the video's clock, so 0 is its first frame. Where there is no sound, such as
        before its track begins, the samples are zero.

        Of several tracks it takes the default, or the one with most channels. A mix to fewer
        channels is scaled, so it is never louder than the loudest of them. A part is a slice of the
        whole, sample for sample, but for the noise that AAC and AC-3 leave the decoder to make up.
        Where timestamps are rounded, as in Matroska, the first call therefore counts the samples
        before its start. Later calls seek.

        Args:
            end: By default, the end of the last frame.
            rate: The samples a second; by default the sound's own.
            channels: Mix to this many; by default the sound's own.

        Raises:
            IndexError: `start` or `end` is outside the video and its sound.
            DecodeError: There is no sound, or this part of it is damaged or missing.
        """
        owner = self._owner
        if not is_number(start) or not (end is None or (is_number(end) and end >= start)):
            raise ArgumentError(
                f"{owner}: start and end must be seconds, in that order, not {start!r} and {end!r}"
            )
        if rate is not None:
            rate = integer(owner, "rate", rate, most=MOST_SAMPLE_RATE)
        if channels is not None:
            channels = integer(owner, "channels", channels, most=MOST_CHANNELS)
        return self._handle.call(partial(self._read_sound, float(start), end, rate, channels))

    def keyframes(self) -> list[float]:
        """Return the time of each keyframe. This reads all the packets."""
        return self._handle.call(RandomAccess.keyframe_times)

    def cut(
        self,
        target: VideoTarget,
        start: float = 0.0,
        end: float | None = None,
        *,
        widen: bool = False,
        trim: float = 0.0,
        audio: bool = True,
        format: str | None = None,
        overwrite: bool = False,
        **encoding: Unpack[EncodingArguments],
    ) -> Cut:
        """Write the frames from `start` up to `end`, and their sound, as a video that starts at 0.

        The packets are copied, with no loss, if the range starts at a keyframe and its frames need
        no later ones. Otherwise they are coded again. The reader's `transform` is not applied, and
        HDR stays HDR.

        The rotation and the colours are kept, and no frame outside the range is hidden in the file.
        A video is always coded again if the format cannot hold it, or its container crops it. So it
        is if its packets do not tell their frames, as with interlaced H.264, intra refresh, and
        B-frames in AVI.

        Args:
            target: As for `VideoWriter`. So are `format` and `overwrite`.
            end: By default, the end of the video.
            widen: Move the range out to keyframes where that lets it be copied.
            trim: Give up as many as these seconds at each end, if that lets the rest be copied.
            audio: Keep the sound.
            encoding: `quality`, `lossless`, `options`, `codec` and `pixel_format`, as for
                `VideoWriter`, for frames that are coded again. With the last two, all are.

        Raises:
            IndexError: The range holds no frame.
            DecodeError: Part of the range is missing, or is coded again and found damaged.
        """
        owner = self._owner
        start, end = _lookup.checked_span(owner, start, end)
        seconds(owner, "trim", trim)
        destination = Destination.checked(owner, target, format, overwrite)
        choices = Encoding.checked(owner, destination.container, **encoding)
        stop = min(end or math.inf, _lookup.LATEST)

        def write(video: RandomAccess) -> Cut:
            if (stretch := stretch_of(lambda: nullcontext(video), start, stop, widen)) is None:
                raise _lookup.no_frame_between(video, start, end)
            stretch = trimmed(stretch, trim, choices) if trim else stretch
            return write_stretches([stretch], destination, choices, self._cores, audio=audio)

        return self._handle.call(write)

    def close(self) -> None:
        """Free the file and the decoders. Later calls raise `ClosedError`."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._owner} {self._handle.name!r}{' closed' * self._handle.is_closed}>"

    def _repr_html_(self) -> str | None:
        if self._handle.is_closed:
            return None
        try:
            facts = dataclasses.asdict(self.info)
            indices = _showing.spread(len(self), 8)
            batch = self.frames(indices, transform=Resize(max_pixels=_showing.SMALL**2))
        except DecodeError as error:
            return _showing.text(f"{self!r}: {error}")
        rows = (f"<th>{name}</th><td>{_showing.text(value)}</td>" for name, value in facts.items())
        pictures = zip(batch.array, [info.time for info in batch.infos], strict=True)
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"{_showing.sheet(repr(self), pictures)}<table>{table}</table>"

    def __getstate__(self) -> tuple[Any, ...]:
        handle = self._handle
        if not handle.opening.source.can_travel:
            raise TypeError(
                f"cannot pickle a {self._owner} of an open file; give it a path, a URL or bytes"
            )
        return handle.opening, handle.pixels, handle.name, self._transform, self._threads

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        opening, pixels, name, self._transform, self._threads = state
        self._owner = opening.options.owner
        self._renderer = Renderer(self._transform)
        self._handle = Handle(opening, pixels, name)
        self._cores = self._threads or Device().threads
        weakref.finalize(self, self._handle.close)

    def _prepare(
        self,
        owner: str,
        source: VideoSource,
        transform: TransformStages | None,
        threads: int | None,
        name: str | None,
        stream: int | None,
        pixels: PixelOptions,
        arguments: OpenArguments,
    ) -> None:
        """Check the arguments, and open nothing yet."""
        opening = ReaderSource.checked(owner, source, stream, arguments, rereads=True)
        spec = RenderSpec(None, RGB) if transform is None else transform_of(owner, transform)
        threads = None if threads is None else integer(owner, "threads", threads)
        self.__setstate__((opening, pixels, opening.source.named(name), spec, threads))

    def _open(self) -> None:
        try:
            self._handle.call(lambda video: None)
        except BaseException:
            self.close()
            raise

    def _read_sound(
        self,
        start: float,
        end: float | None,
        rate: int | None,
        channels: int | None,
        video: RandomAccess,
    ) -> NDArray[np.float32]:
        shown = video.access.shown
        if (own := video.sound_format()) is None:
            raise DecodeError(f"cannot read the sound of {shown}: it has none")
        end = video.duration() if end is None else float(end)
        _lookup.check_stretch(video, start, end)
        rate, channels = rate or own.rate, channels or own.channels
        count = round(end * rate) - round(start * rate)
        limit = video.access.options.max_bytes or MAX_SOUND_BYTES
        if excess := beyond_limit(4 * channels * count, limit, "read it in parts"):
            raise ArgumentError(f"{self._owner}: {end - start:g} s of sound from {shown} {excess}")
        samples = np.zeros((channels, count), np.float32)
        video.read_sound(start, samples, rate)
        return samples

    def _read_those_there(
        self, indices: Sequence[int], video: RandomAccess, stages: TransformStages | None = None
    ) -> TensorBatch:
        return self._read(video, len(indices), _by_index(indices), stages, may_leave_out=True)

    def _read(
        self,
        video: RandomAccess,
        count: int,
        wanted: Iterable[tuple[int, int]],
        stages: TransformStages | None,
        *,
        may_leave_out: bool = False,
    ) -> TensorBatch:
        """Read `count` rows. `wanted` has the index and the row of each, by ascending index.

        Args:
            may_leave_out: Where damage is skipped, the frames that it has cost get no row.
        """
        transform = self._transform if stages is None else transform_of(self._owner, stages)
        if transform.is_random:
            transform = transform.drawn(random.Random(random.getrandbits(64)))
        if (renderer := self._renderer).transform != transform:
            renderer = self._renderer = Renderer(transform)
        rows = ResultRows(video, count, renderer)
        try:
            rows.read(wanted, self._cores, may_leave_out=may_leave_out)
        except NoSuchFrame as missing:
            raise _lookup.index_out_of_range(video, missing.args[0]) from None
        return transform.batch(rows.array, rows.infos)

    def _checked_times(self, times: Iterable[float]) -> list[float]:
        given: Any = times.tolist() if hasattr(times, "tolist") else times
        if not isinstance(given, Iterable) or not all(map(is_number, given := list(given))):
            raise ArgumentError(
                f"{self._owner}: times must be a list of seconds, not {times!r:.80}"
            )
        return [float(time) for time in given]


def _by_index(indices: Iterable[int]) -> list[tuple[int, int]]:
    """Pair each index with its row, in the video's order."""
    return sorted(zip(indices, itertools.count()))
