"""Many videos as a torch dataset."""

import logging
import os
import random
from collections.abc import Iterable, Iterator
from typing import Any, final

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ImportError as error:
    raise ImportError(
        "stages.torch needs torch: install streamkit-video's extra 'torch'"
    ) from error

import numpy as np

from stages._arguments import integer
from stages.corpus._rows import Rows
from stages.corpus._videos import Stages, Video, checked_stages, checked_videos
from stages.corpus._worker import Worker
from streamkit import ArgumentError, Device, Failure, OnError

__all__ = ["VideoDataset"]

_log = logging.getLogger("streamkit")


@final
class VideoDataset(IterableDataset):  # type: ignore[misc]
    """The results of `Decode(video) | stages` for each video, as a dict for each frame.

    Each has "source", "index", "time" and the results by name. An index that is unknown is -1, and
    such a time is NaN. Each video is read by just one loader worker of one rank, so the ranks may
    get different numbers of frames. Accelerate divides a loader among the ranks once more, so give
    `rank=0, world_size=1` to a dataset whose loader it prepares.

    Args:
        videos: Paths, URLs or `Decode`s, in the same order on every rank.
        stages: What follows `Decode`; or a function that returns it, called in each worker.
        shuffle: Deal the videos out in another order for each `set_epoch`.
        seed: For that order. It must be the same on every rank.
        rank: With `world_size`. By default they are those of `torch.distributed`, or else of the
            variables RANK and WORLD_SIZE.
        threads: Each worker's thread budget. By default the workers share the machine's cores.
        on_error: When a video fails, "raise" ends the iteration; "skip" logs it and goes on to
            the next; a function is given a `Failure`, in the worker, in place of the log.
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
    ) -> None:
        self._videos = checked_videos("VideoDataset", videos)
        self._stages = stages if callable(stages) else checked_stages("VideoDataset", stages)
        self._shuffle = shuffle
        self._seed = integer("VideoDataset", "seed", seed, least=0)
        self._place: tuple[int, int] | None = None
        self._parents_place: tuple[int, int] | None = None
        if (rank, world_size) != (None, None):
            size = integer("VideoDataset", "world_size", world_size)
            self._place = integer("VideoDataset", "rank", rank, 0, size - 1), size
        self._threads = None if threads is None else integer("VideoDataset", "threads", threads)
        if on_error not in ("raise", "skip") and not callable(on_error):
            raise ArgumentError(
                f"VideoDataset: on_error must be 'raise', 'skip' or a function, not {on_error!r}"
            )
        self._on_error = on_error
        # Shared, so that it reaches a loader's persistent workers.
        self._epoch = torch.zeros(1, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Give every rank the same number."""
        self._epoch[0] = integer("set_epoch", "epoch", epoch, least=0)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is outside the process group, so it is told its rank."""
        return vars(self) | {"_parents_place": _place_in_group() or self._parents_place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle or a deep copy has an epoch of its own, which its own workers must see."""
        self.__dict__.update(state)
        self._epoch.share_memory_()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        videos = list(self._videos)
        if self._shuffle:
            random.Random(f"{self._seed} {int(self._epoch)}").shuffle(videos)
        place = self._place or _place_in_group() or self._parents_place
        rank, ranks = place or _place_in_environment()
        loader = get_worker_info()
        number, workers = (0, 1) if loader is None else (loader.id, loader.num_workers)
        # In two steps, so that ranks may have different numbers of workers.
        if not (mine := videos[rank::ranks][number::workers]):
            return
        sharers = workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        threads = self._threads or max(1, Device().threads // sharers)
        worker = Worker("VideoDataset", self._stages, threads)
        for video in mine:
            for outcome in worker.read(video):
                if isinstance(outcome, Rows):
                    yield from _samples(video.name, outcome)
                elif isinstance(outcome, Failure):
                    self._settle(outcome)

    def _settle(self, failure: Failure) -> None:
        if self._on_error == "raise":
            raise failure.error
        if callable(self._on_error):
            self._on_error(failure)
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
