"""Many videos as a torch dataset: of clips, or of a pipeline's results."""

import logging
import operator
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, Protocol, SupportsIndex, Unpack, final, runtime_checkable

try:
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info
except ImportError as error:
    raise ImportError(
        "stages.torch needs torch: install streamkit-video's extra 'torch'"
    ) from error

import numpy as np
from numpy.typing import ArrayLike

from stages._arguments import integer, one_of
from stages._errors import DecodeError
from stages._limits import MOST_CHANNELS, MOST_SAMPLE_RATE
from stages.corpus._clip_sampler import ClipSampler, draw, share_of_cores
from stages.corpus._rows import Rows
from stages.corpus._videos import Stages, Video, checked_stages, checked_videos, with_settings
from stages.corpus._worker import Worker
from stages.decode._stage import Decode
from stages.items._color import ColorMatrix, ColorRange
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._options import OnDamage
from stages.media.io._passwords import without_password
from stages.media.io._source import VideoSource
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._clips import ClipLayout, Spacing
from stages.reader._reader import TransformStages
from stages.transform._from_stages import RGB, transform_of
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError, Failure, InputError, OnError, Stage, UsageError

__all__ = ["ClipDataset", "ClipSampler", "VideoDataset"]

_log = logging.getLogger("streamkit")

# If this many other videos are bad as well, the fault is hardly that of single videos.
_MOST_REPLACEMENTS = 32


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> Any: ...


@final
class ClipDataset(Dataset):  # type: ignore[misc]
    """Clips of many videos, by index. A video is opened only while one of its clips is read.

    An item is a dict of "video", a tensor; "label"; "source", the video's name; and "times", the
    seconds of its frames. Everything random is drawn anew each time, from torch's generator. After
    `set_epoch` it follows from `seed`, the epoch and the index alone.

    With `audio_rate`, the sound starts at the first frame's time, and lasts as long as the clip. A
    padded clip's last time repeats, and so do frames where `fps` is above the video's rate.
    `clips=1` is the middle one. Bytes have the "source" "video 7". Clips can share a batch only at
    one size, and the sound of videos with different rates only with `fps`.

    An MP4 lists its frames. Other containers are scanned for each clip, which matters for long
    videos. The workers share the cores among LOCAL_WORLD_SIZE ranks too.

    Args:
        videos: Anything that `VideoReader` takes, in any sequence, such as a column of a table. An
            entry is looked at only when it is used. The same holds for `labels` and `spans`.
        labels: One for each video, of any kind that the loader can collate. By default -1.
        spans: For each video, the (start, end) in seconds within which its clips lie, as if that
            were all of it. An end of None, or past the video's, is the video's end.
        frames: The frames in a clip. A video that is too short is padded with its last frame.
        stride: Take every frame, the default, or every second, and so on.
        fps: In place of `stride`, take the frames that are shown at this rate.
        clips: Spread this many clips evenly over each video, for evaluation. Item n is then of
            video `n // clips`. By default each video has one clip, at a random place.
        transform: `RandomResizedCrop` or `Resize`, then `RandomFlip`, then `Format`; each may be
            left out. Without a `Format`, the values are uint8 RGB.
        layout: The axes of "video": "cthw", "tchw" or "thwc". `Format`'s own layout is not used.
        geometry: Add what `follow` needs to each item. "geometry" has the four fields of each
            frame's `Geometry`, "indices" its index, and "source_size" the video's width and height.
        audio_rate: Add "audio", the clip's sound at this many samples a second, as float32
            (channels, samples). A video with no sound gives silence, and "has_audio" is false.
        audio_channels: The sound is mixed to this many.
        seed: For the places of clips, the crops, the flips and the replacements of bad videos.
        on_error: When a video fails, "raise" passes the error on; "skip" logs it and gives a clip
            of another video, with that one's label; a function is given a `Failure`, in the
            worker, in place of the log.
        threads: The cores for each clip. By default the loader's workers share the machine's.
        stream: As in `VideoReader`. So are the arguments that follow it.

    Bad videos:
        `on_error` also covers a wrong entry or span, and the `item` of a `Failure` is the index. If
        32 replacements fail too, that is a `DecodeError`. A damaged GOP matters only to the clips
        in it, but a video that is cut short is bad as a whole, unless `on_damage="skip"`.
    """

    def __init__(
        self,
        videos: Iterable[VideoSource] | Indexable,
        *,
        labels: Iterable[Any] | Indexable | None = None,
        spans: Iterable[Any] | Indexable | None = None,
        frames: int = 16,
        stride: int | None = None,
        fps: float | None = None,
        clips: int | None = None,
        transform: TransformStages | None = None,
        layout: ClipLayout = "cthw",
        geometry: bool = False,
        audio_rate: int | None = None,
        audio_channels: int = 1,
        seed: int = 0,
        on_error: OnError = "raise",
        threads: int | None = None,
        stream: int | None = None,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
        deblock: bool = True,
        tone_map: bool = True,
        background: Background | None = WHITE,
        **arguments: Unpack[OpenArguments],
    ) -> None:
        owner = "ClipDataset"
        self._videos = _by_position("videos", videos)
        self._labels = None if labels is None else _by_position("labels", labels)
        self._spans = None if spans is None else _by_position("spans", spans)
        for name, column in (("labels", self._labels), ("spans", self._spans)):
            if column is not None and len(column) != len(self._videos):
                raise ArgumentError(
                    f"{owner}: there are {len(column)} {name} for {len(self._videos)} videos"
                )
        self._clips = None if clips is None else integer(owner, "clips", clips)
        self._on_error = _checked_policy(owner, on_error)
        given = RenderSpec(None, RGB) if transform is None else transform_of(owner, transform)
        spec = replace(given.require_format(), layout="nhwc" if layout == "thwc" else "nchw")
        channels, sound = integer(owner, "audio_channels", audio_channels, most=MOST_CHANNELS), None
        if audio_rate is not None:
            sound = integer(owner, "audio_rate", audio_rate, most=MOST_SAMPLE_RATE), channels
        self._sampler = ClipSampler(
            _spacing=Spacing.checked(owner, frames, stride, fps),
            _transform=replace(given, format=spec),
            _layout=one_of(owner, "layout", layout, ("cthw", "tchw", "thwc")),
            _has_geometry=one_of(owner, "geometry", geometry, (True, False)),
            _sound=sound,
            _seed=integer(owner, "seed", seed, least=0),
            _threads=None if threads is None else integer(owner, "threads", threads),
            _pixels=PixelOptions.checked(
                owner, color_matrix, color_range, deblock, tone_map, background
            ),
            _opening=ReaderSource.checked(owner, "video", stream, arguments, rereads=True),
            _folder=os.getcwd(),
        )
        self._epoch = _Epoch()

    @classmethod
    def sampler(cls, **arguments: Any) -> ClipSampler:
        """Return a function from one video to a random clip, for other datasets to map.

        Args:
            arguments: The constructor's, except for those that are about a list of videos:
                `labels`, `spans`, `clips` and `on_error`.
        """
        for name in sorted(arguments.keys() & {"videos", "labels", "spans", "clips", "on_error"}):
            raise TypeError(f"ClipDataset.sampler() takes no {name!r}, since it has no videos")
        return cls((), **arguments)._sampler

    def follow(
        self,
        item: Mapping[str, Any],
        *,
        boxes: ArrayLike | None = None,
        points: ArrayLike | None = None,
        masks: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """Crop and flip annotations as the item's clip was. See `ClipSampler.follow`."""
        return self._sampler.follow(item, boxes=boxes, points=points, masks=masks)

    def set_epoch(self, epoch: int) -> None:
        """Fix the clips and augmentations until the next call. It reaches persistent workers.

        A pickled or deep-copied dataset has an epoch of its own. After `random_split` or `Subset`,
        call this on the `ClipDataset` itself. A loader that Accelerate has prepared may call it
        with its own count, so set that loader's epoch too.
        """
        self._epoch.set(epoch)

    def __len__(self) -> int:
        return len(self._videos) * (self._clips or 1)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """Read one clip.

        Raises:
            IndexError: There is no such item.
            DecodeError: The video is bad; or under "skip", so were all that were tried for it.
        """
        if not isinstance(index, SupportsIndex):
            raise TypeError(
                f"ClipDataset takes one index, not a {type(index).__name__}; "
                "torch.utils.data.Subset selects several"
            )
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"ClipDataset: index {index} is out of range for {count} clips")
        index %= count
        epoch, sampler = self._epoch.get(), self._sampler
        chance = random.Random(f"{sampler._seed} {draw() if epoch is None else epoch} {index}")
        number, part = divmod(index, self._clips or 1)
        if self._clips is None:
            place = chance.random()
        else:
            place = part / (self._clips - 1) if self._clips > 1 else 0.5
        transform = sampler._transform.drawn(chance)
        causes = []
        for candidate in self._candidates(number, chance):
            video, span = _entry(self._videos, candidate), _entry(self._spans, candidate)
            name = _name_of(video, candidate)
            try:
                item = sampler._read(video, name, span, place, transform)
            except (DecodeError, InputError, ArgumentError) as error:
                _settle(self._on_error, Failure("ClipDataset", name, index, error))
                causes.append(str(error))
            else:
                label = -1 if self._labels is None else _entry(self._labels, candidate)
                return item | {"label": label}
        raise DecodeError(
            f"ClipDataset: none of the {len(causes)} videos that were tried for item {index} can "
            f"be read. The first error was: {causes[0]}"
        )

    def __repr__(self) -> str:
        return f"<ClipDataset of {len(self)} clips from {len(self._videos)} videos>"

    def _candidates(self, number: int, chance: random.Random) -> Iterator[int]:
        """Give the number of the video, and then those of its replacements."""
        yield number
        others = range(len(self._videos) - 1)
        for other in chance.sample(others, min(len(others), _MOST_REPLACEMENTS)):
            yield other + (other >= number)


@final
class VideoDataset(IterableDataset):  # type: ignore[misc]
    """The results of `Decode(video) | stages` for each video, as a dict for each frame.

    Each has "source", "index", "time" and the results by name. An index that is unknown is -1, and
    such a time is NaN. Each video is read by just one loader worker of one rank, so the ranks may
    get different numbers of frames.

    A video's frames stay together and in order. `read_videos` lists the columns. `set_epoch`
    reaches persistent workers, and a pickled or deep-copied dataset has an epoch of its own.

    Args:
        videos: Paths, URLs or `Decode`s, in the same order on every rank.
        stages: What follows `Decode`; or a function that returns it, called in each worker.
        shuffle: Read each rank's videos in another order in each pass, drawn from torch's
            generator. After `set_epoch`, they are dealt to the ranks anew for each epoch.
        seed: For that order. It must be the same on every rank.
        rank: With `world_size`. By default they are those of `torch.distributed`, or else of the
            variables RANK and WORLD_SIZE. Under Accelerate they must be given.
        threads: Each worker's thread budget. By default the workers share the machine's cores.
        on_error: When a video fails, "raise" ends the iteration; "skip" logs it and goes on to
            the next; a function is given a `Failure`, in the worker, in place of the log.
        tone_map: As in `Decode`, for every video. So are `background` and `on_damage`.

    With Accelerate:
        It divides a prepared loader among the ranks, as the dataset does too. So on several ranks
        it is a `UsageError` not to say which of them should.

        - Give the dataset the process's `rank` and `world_size`, and do not prepare its loader.
          Each video is decoded once, and you move each batch to the device.
        - Or give it `rank=0, world_size=1`, and Accelerate
          `DataLoaderConfiguration(dispatch_batches=False)`. Every rank then decodes every video.
        - Or give it those, and the loader a `collate_fn` that leaves out "source", since Accelerate
          sends only tensors. Rank 0 then decodes for all.
    """

    def __init__(
        self,
        videos: Iterable[Video],
        stages: Stages,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        on_error: OnError = "raise",
        tone_map: bool = True,
        background: Background | None = WHITE,
        on_damage: OnDamage = "raise",
    ) -> None:
        checked = checked_videos("VideoDataset", videos)
        self._videos = with_settings("VideoDataset", checked, tone_map, background, on_damage)
        is_factory = callable(stages) and not isinstance(stages, Stage)
        self._stages = stages if is_factory else checked_stages("VideoDataset", stages)
        self._shuffle = shuffle
        self._seed = integer("VideoDataset", "seed", seed, least=0)
        self._place: tuple[int, int] | None = None
        self._parents_place: tuple[int, int] | None = None
        self._parent_accelerates = False
        self._passes = 0
        if (rank, world_size) != (None, None):
            size = integer("VideoDataset", "world_size", world_size)
            self._place = integer("VideoDataset", "rank", rank, 0, size - 1), size
        self._threads = None if threads is None else integer("VideoDataset", "threads", threads)
        self._on_error = _checked_policy("VideoDataset", on_error)
        self._epoch = _Epoch()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Give every rank the same number."""
        self._epoch.set(epoch)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is outside the process group, so it is told its rank."""
        return vars(self) | {
            "_parents_place": _place_in_group() or self._parents_place,
            "_parent_accelerates": _accelerates() or self._parent_accelerates,
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        videos, epoch = list(self._videos), self._epoch.get()
        if self._shuffle:
            random.Random(f"{self._seed} {epoch or 0}").shuffle(videos)
        place = self._place or _place_in_group() or self._parents_place
        rank, ranks = place or _place_in_environment()
        if ranks > 1 and self._place is None and (_accelerates() or self._parent_accelerates):
            raise UsageError(
                "VideoDataset: Accelerate divides a loader that it prepares among the ranks, and "
                "so does this dataset, which would lose frames; give rank=0, world_size=1 if the "
                "loader is prepared, and otherwise rank=accelerator.process_index, "
                "world_size=accelerator.num_processes"
            )
        # In two steps, so that ranks may have different numbers of workers, and different seeds.
        videos, loader = videos[rank::ranks], get_worker_info()
        if self._shuffle and epoch is None:
            # A loader's workers share its seed. That stays the same if they are persistent.
            self._passes += loader is not None
            order = draw() if loader is None else f"{loader.seed - loader.id} {self._passes}"
            random.Random(f"{self._seed} {order}").shuffle(videos)
        return self._read(videos if loader is None else videos[loader.id :: loader.num_workers])

    def _read(self, videos: list[Decode]) -> Iterator[dict[str, Any]]:
        if not videos:
            return
        worker = Worker("VideoDataset", self._stages, self._threads or share_of_cores())
        for video in videos:
            for outcome in worker.read(video):
                if isinstance(outcome, Rows):
                    yield from _samples(video.name, outcome)
                elif isinstance(outcome, Failure):
                    _settle(self._on_error, outcome)


class _Epoch:
    """A number in shared memory, so that a change reaches a loader's persistent workers."""

    def __init__(self) -> None:
        self._number = torch.full((1,), -1, dtype=torch.int64).share_memory_()

    def get(self) -> int | None:
        """Return None until it has been set."""
        return number if (number := int(self._number)) >= 0 else None

    def set(self, epoch: int) -> None:
        self._number[0] = integer("set_epoch", "epoch", epoch, least=0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle or a deep copy has an epoch of its own, which its own workers must see."""
        self._number = state["_number"].share_memory_()


def _accelerates() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def _by_position(name: str, values: Any) -> Any:
    """Return `values` as something that integers index, without looking at its entries."""
    is_indexable = isinstance(values, Indexable)
    is_scalar = getattr(values, "ndim", None) == 0 or not (
        is_indexable or isinstance(values, Iterable)
    )
    if is_scalar or isinstance(values, str | bytes | Mapping | Set):
        raise ArgumentError(
            f"ClipDataset: {name} must be a list, with an entry for each video, "
            f"not a {type(values).__name__}"
        )
    if hasattr(values, "to_numpy") and hasattr(values, "iloc"):
        return values.to_numpy()  # pandas indexes by its labels.
    # A list may be changed later, so it is copied.
    return values if is_indexable and not isinstance(values, list) else tuple(values)


def _entry(column: Any, number: int) -> Any:
    """Arrow's arrays give objects of their own."""
    entry: Any = None if column is None else column[number]
    return entry.as_py() if hasattr(entry, "as_py") else entry


def _name_of(video: object, number: int) -> str:
    location = os.fsdecode(video) if isinstance(video, str | os.PathLike) else ""
    return str(without_password(location)) or f"video {number}"


def _checked_policy(owner: str, on_error: OnError) -> OnError:
    if on_error not in ("raise", "skip") and not callable(on_error):
        raise ArgumentError(
            f"{owner}: on_error must be 'raise', 'skip' or a function, not {on_error!r}"
        )
    return on_error


def _settle(on_error: OnError, failure: Failure) -> None:
    if on_error == "raise":
        raise failure.error
    if callable(on_error):
        on_error(failure)
    else:
        _log.warning("source %r failed: %r", failure.source, failure.error)


def _place_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _place_in_environment() -> tuple[int, int]:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _samples(source: str, rows: Rows) -> Iterator[dict[str, Any]]:
    for n, (index, time) in enumerate(zip(rows.indices, rows.times, strict=True)):
        yield {
            "source": source,
            "index": -1 if index is None else index,
            "time": float("nan") if time is None else time,
            **{name: _tensor(column[n]) for name, column in rows.columns.items()},
        }


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return value
    # torch has no read-only tensors, and none with negative strides.
    return torch.from_numpy(np.require(np.asarray(value), requirements=("C", "W")))
