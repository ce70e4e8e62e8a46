"""Many videos as a torch dataset: of clips, or of a pipeline's results."""

import logging
import operator
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex, Unpack, final

try:
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info
except ImportError as error:
    raise ImportError(
        "stages.torch needs torch: install streamkit-video's extra 'torch'"
    ) from error

import numpy as np

from stages._arguments import integer, one_of
from stages._errors import DecodeError
from stages.corpus._rows import Rows
from stages.corpus._videos import Stages, Video, checked_stages, checked_videos, with_settings
from stages.corpus._worker import Worker
from stages.decode._stage import Decode
from stages.items._color import ColorMatrix, ColorRange
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._options import OnDamage
from stages.media.io._passwords import quoted, without_password
from stages.media.io._source import GivenSource
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._clips import ClipLayout, Spacing, read_clip
from stages.reader._handle import Handle
from stages.reader._reader import TransformStages
from stages.transform._from_stages import RGB, transform_of
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError, Device, Failure, InputError, OnError, UsageError

__all__ = ["ClipDataset", "VideoDataset"]

_log = logging.getLogger("streamkit")

# If this many other videos are bad as well, the fault is hardly that of single videos.
_MOST_REPLACEMENTS = 32


@final
class ClipDataset(Dataset):  # type: ignore[misc]
    """Clips of many videos, by index. A video is opened only while one of its clips is read.

    An item is a dict of "video", a tensor; "label"; "source", the video's name; and "times", the
    seconds of its frames. Everything random is drawn anew each time, from torch's generator. After
    `set_epoch` it follows from `seed`, the epoch and the index alone.

    Args:
        videos: Paths, URLs or bytes. An entry is checked when it is first used.
        labels: One for each video, of any kind that the loader can collate. By default -1.
        frames: The frames in a clip. A video that is too short is padded with its last frame.
        stride: Take every frame, the default, or every second, and so on.
        fps: In place of `stride`, take the frames that are shown at this rate.
        clips: Spread this many clips evenly over each video, for evaluation. Item n is then of
            video `n // clips`. By default each video has one clip, at a random place.
        transform: `RandomResizedCrop` or `Resize`, then `RandomFlip`, then `Format`; each may be
            left out. Without a `Format`, the values are uint8 RGB.
        layout: The axes of "video": "cthw", "tchw" or "thwc". `Format`'s own layout is not used.
        geometry: Add "geometry" to each item: for each frame, the four fields of its `Geometry`.
        seed: For the places of clips, the crops, the flips and the replacements of bad videos.
        on_error: When a video fails, "raise" passes the error on; "skip" logs it and gives a clip
            of another video, with that one's label; a function is given a `Failure`, in the
            worker, in place of the log.
        threads: The cores for each clip. By default the loader's workers share the machine's.
        stream: As in `VideoReader`. So are the arguments that follow it.
    """

    def __init__(
        self,
        videos: Iterable[str | os.PathLike[str] | bytes],
        *,
        labels: Iterable[Any] | None = None,
        frames: int = 16,
        stride: int | None = None,
        fps: float | None = None,
        clips: int | None = None,
        transform: TransformStages | None = None,
        layout: ClipLayout = "cthw",
        geometry: bool = False,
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
        if self._labels is not None and len(self._labels) != len(self._videos):
            raise ArgumentError(
                f"{owner}: there are {len(self._labels)} labels for {len(self._videos)} videos"
            )
        self._spacing = Spacing.checked(owner, frames, stride, fps)
        self._clips = None if clips is None else integer(owner, "clips", clips)
        self._layout = one_of(owner, "layout", layout, ("cthw", "tchw", "thwc"))
        given = RenderSpec(None, RGB) if transform is None else transform_of(owner, transform)
        spec = replace(given.require_format(), layout="nhwc" if layout == "thwc" else "nchw")
        self._transform = replace(given, format=spec)
        self._has_geometry = one_of(owner, "geometry", geometry, (True, False))
        self._seed = integer(owner, "seed", seed, least=0)
        self._on_error = _checked_policy(owner, on_error)
        self._threads = None if threads is None else integer(owner, "threads", threads)
        self._pixels = PixelOptions.checked(
            owner, color_matrix, color_range, deblock, tone_map, background
        )
        # Each video takes the place of this one, which is never opened.
        self._opening = ReaderSource.checked(owner, "video", stream, arguments, rereads=True)
        self._folder = os.getcwd()
        self._epoch = _Epoch()

    def set_epoch(self, epoch: int) -> None:
        """Fix the clips and augmentations until the next call. It reaches persistent workers."""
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
        epoch = self._epoch.get()
        chance = random.Random(f"{self._seed} {_draw() if epoch is None else epoch} {index}")
        number, part = divmod(index, self._clips or 1)
        if self._clips is None:
            place = chance.random()
        else:
            place = part / (self._clips - 1) if self._clips > 1 else 0.5
        transform = self._transform.drawn(chance)
        causes = []
        for candidate in self._candidates(number, chance):
            video = self._videos[candidate]
            name = _name_of(video, candidate)
            try:
                item = self._read(video, name, place, transform)
            except (DecodeError, InputError, ArgumentError) as error:
                _settle(self._on_error, Failure("ClipDataset", name, index, error))
                causes.append(str(error))
            else:
                return item | {"label": -1 if self._labels is None else self._labels[candidate]}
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

    def _read(
        self, video: object, name: str, place: float, transform: RenderSpec
    ) -> dict[str, Any]:
        if not isinstance(video, str | os.PathLike | bytes) or video == "":
            raise ArgumentError(
                f"ClipDataset: {name} must be a path, a URL or bytes, not {quoted(video)}"
            )
        source = GivenSource("ClipDataset", video).anchored(self._folder)
        read = partial(
            read_clip,
            spacing=self._spacing,
            place=place,
            transform=transform,
            channels_first=self._layout == "cthw",
            cores=self._threads or _share_of_cores(),
        )
        with closing(Handle(replace(self._opening, source=source), self._pixels, name)) as handle:
            array, infos = handle.call(read)
        item = {
            "video": torch.from_numpy(array),
            "source": name,
            "times": torch.tensor([info.time for info in infos], dtype=torch.float64),
        }
        if self._has_geometry:
            steps = [info.geometry for info in infos]
            fields = [(s.scale_x, s.scale_y, s.offset_x, s.offset_y) for s in steps]
            item["geometry"] = torch.tensor(fields, dtype=torch.float64)
        return item


@final
class VideoDataset(IterableDataset):  # type: ignore[misc]
    """The results of `Decode(video) | stages` for each video, as a dict for each frame.

    Each has "source", "index", "time" and the results by name. An index that is unknown is -1, and
    such a time is NaN. Each video is read by just one loader worker of one rank, so the ranks may
    get different numbers of frames.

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
        self._stages = stages if callable(stages) else checked_stages("VideoDataset", stages)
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
            draw = _draw() if loader is None else f"{loader.seed - loader.id} {self._passes}"
            random.Random(f"{self._seed} {draw}").shuffle(videos)
        return self._read(videos if loader is None else videos[loader.id :: loader.num_workers])

    def _read(self, videos: list[Decode]) -> Iterator[dict[str, Any]]:
        if not videos:
            return
        worker = Worker("VideoDataset", self._stages, self._threads or _share_of_cores())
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


def _draw() -> str:
    """Torch seeds its generator for each worker of a loader, from the one in the main process."""
    return f"draw {int(torch.randint(1 << 62, (), device='cpu'))}"


def _accelerates() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def _by_position(name: str, values: Any) -> Any:
    """Return `values` as something that integers index, without looking at its entries."""
    is_scalar = getattr(values, "ndim", None) == 0 or not isinstance(values, Iterable)
    if is_scalar or isinstance(values, str | bytes | Mapping | Set):
        raise ArgumentError(
            f"ClipDataset: {name} must be a list, with an entry for each video, "
            f"not a {type(values).__name__}"
        )
    # A list may be changed later, and a pandas column is indexed by its labels, so both are copied.
    is_kept = isinstance(values, Sequence | np.ndarray | torch.Tensor)
    return values if is_kept and not isinstance(values, list) else tuple(values)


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


def _share_of_cores() -> int:
    """Divide the machine's cores among the loader workers of all its ranks."""
    loader = get_worker_info()
    workers: int = 1 if loader is None else loader.num_workers
    return max(1, Device().threads // (workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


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
