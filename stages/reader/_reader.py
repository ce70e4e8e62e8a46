"""Any frame of a video, with plain calls."""

import itertools
import operator
import random
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, SupportsIndex, Unpack, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import check_size, integer, is_number, one_of, seconds
from stages._errors import DecodeError
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._tensor_batch import TensorBatch
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.media._video_info import VideoInfo
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import Background
from stages.media.demux._demuxer import Interrupted
from stages.media.io._passwords import without_password
from stages.media.io._source import VideoSource
from stages.reader import _lookup
from stages.reader._arguments import OpenArguments, Opening
from stages.reader._handle import Handle
from stages.reader._lookup import Match
from stages.reader._rows import Rows
from stages.transform._from_stages import RGB, transform_of
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform
from streamkit import ArgumentError, Device, Stage

TransformStages = Stage[Frame, Any] | Stage[Any, TensorBatch]

_MOST_SAMPLE_RATE, _MOST_CHANNELS = 768_000, 8


@final
class VideoReader:
    """An open video, whose frames can be read in any order. Every call blocks.

    The frames, their indices and their times are those of a whole read by `Decode`. `video[n]` is
    one frame as a numpy array, by default (H, W, 3) uint8 RGB, and a slice stacks several. A reader
    may be called from several threads, and may be pickled or inherited by a forked process, where
    it opens the source again.

    Args:
        source: Anything that `Decode` takes, except a live source or a stream that does not seek.
        transform: `Resize(...)`, `Format(...)` or `Resize(...) | Format(...)`, to apply to each
            frame. A lone `Resize` gives uint8 RGB. Batch sizes do not matter here. A
            `RandomResizedCrop` or `RandomFlip` is drawn once for each call, from Python's `random`.
        threads: The cores that one call may keep busy. By default, all that the process may use.
        name: The name in infos; by default the path, or the URL without its password.
        stream: Which of the video streams, from 0.
        color_matrix: As in `Decode`. So are `color_range`, `deblock`, `tone_map` and `background`.
        arguments: `allow`, `verify`, `open_timeout`, `read_timeout`, `transport`, `format` and
            `options`, as in `Decode`.

    Raises:
        DecodeError: The source cannot be opened, or does not allow random access.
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
        tone_map: bool = False,
        background: Background | None = None,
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
        with self._video() as video:
            return video.info()

    def __len__(self) -> int:
        """Return the number of frames. Unless an MP4 lists them, the first call reads them all."""
        with self._video() as video:
            return video.frame_count()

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
                frame = self[index]
            except IndexError:
                return
            yield frame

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
        """
        with self._video() as video:
            if isinstance(indices, slice):
                asked = list(_lookup.from_slice(video, indices))
            else:
                asked = self._checked_indices(indices)
            if asked and min(asked) < 0:
                if min(asked) < -(count := video.frame_count()):
                    raise _lookup.index_out_of_range(video, min(asked))
                asked = [index + count if index < 0 else index for index in asked]
            wanted = sorted((index, row) for row, index in enumerate(asked))
            return self._read(video, len(asked), wanted, transform)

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
        with self._video() as video:
            # Each time is looked up only when its turn comes, so that its GOP is read just once.
            wanted = ((_lookup.at_time(video, time, match, tolerance), row) for time, row in asked)
            return self._read(video, len(asked), wanted, transform)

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

        Args:
            end: By default, the end of the last frame.
            rate: The samples a second; by default the sound's own.
            channels: Mix to this many; by default the sound's own.

        Raises:
            IndexError: `start` or `end` is outside the video and its sound.
            DecodeError: There is no sound, or this part of it is damaged.
        """
        owner = self._owner
        if not is_number(start) or not (end is None or (is_number(end) and end >= start)):
            raise ArgumentError(
                f"{owner}: start and end must be seconds, in that order, not {start!r} and {end!r}"
            )
        if rate is not None:
            rate = integer(owner, "rate", rate, most=_MOST_SAMPLE_RATE)
        if channels is not None:
            channels = integer(owner, "channels", channels, most=_MOST_CHANNELS)
        with self._video() as video:
            own_rate, own_channels = video.sound_format
            if not own_rate:
                raise DecodeError(f"cannot read the sound of {video.access.shown}: it has none")
            end = video.duration() if end is None else end
            _lookup.check_stretch(video, float(start), float(end))
            rate, channels = rate or own_rate, channels or own_channels
            count = round(end * rate) - round(start * rate)
            check_size(owner, count, 4 * channels)
            samples = np.zeros((channels, count), np.float32)
            video.read_sound(float(start), samples, rate)
            return samples

    def close(self) -> None:
        """Free the file and the decoders. Later calls raise `ClosedError`."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._owner} {self._handle.name!r}{' closed' * self._handle.is_closed}>"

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
        self._renderers: dict[Transform, list[Renderer]] = {}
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
        opening = Opening.checked(owner, source, stream, arguments, rereads=True)
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(f"{owner}: name must be a non-empty string, not {name!r}")
        spec = Transform(None, RGB) if transform is None else transform_of(owner, transform)
        threads = None if threads is None else integer(owner, "threads", threads)
        name = without_password(name or opening.source.name)
        self.__setstate__((opening, pixels, name, spec, threads))

    def _open(self) -> None:
        with self._video():
            pass

    @contextmanager
    def _video(self) -> Iterator[RandomAccess]:
        try:
            yield self._handle.video()
        except Interrupted:
            raise self._handle.closed_error() from None

    def _read(
        self,
        video: RandomAccess,
        count: int,
        wanted: Iterable[tuple[int, int]],
        stages: TransformStages | None,
    ) -> TensorBatch:
        """Read `count` rows. `wanted` has the index and the row of each, by ascending index."""
        transform = self._transform if stages is None else transform_of(self._owner, stages)
        if transform.is_random:
            transform = transform.drawn(random.Random(random.getrandbits(64)))
        if (renderers := self._renderers.get(transform)) is None:
            # Keep what was compiled for the reader's own transform, and for the latest other.
            own = self._renderers.get(self._transform, [])
            self._renderers = {self._transform: own, transform: (renderers := [])}
        rows = Rows(self._owner, count, transform, renderers)
        if not count:
            info = video.info()
            rows.allocate(info.width, info.height, info.pixel_aspect)
        try:
            rows.read(video, wanted, self._cores)
        except NoSuchFrame as missing:
            raise _lookup.index_out_of_range(video, missing.args[0]) from None
        return transform.batch(rows.array, rows.infos)

    def _checked_indices(self, indices: Iterable[SupportsIndex]) -> list[int]:
        try:
            given = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            if not any(isinstance(index, bool) for index in given):
                return [operator.index(index) for index in given]
        except TypeError:
            pass
        raise ArgumentError(
            f"{self._owner}: indices must be a list of integers, not {indices!r:.80}"
        )

    def _checked_times(self, times: Iterable[float]) -> list[float]:
        given: Any = times.tolist() if hasattr(times, "tolist") else times
        if not isinstance(given, Iterable) or not all(map(is_number, given := list(given))):
            raise ArgumentError(
                f"{self._owner}: times must be a list of seconds, not {times!r:.80}"
            )
        return [float(time) for time in given]
