"""Divides the videos among Ray's tasks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from stages._arguments import integer
from stages._errors import DecodeError
from stages.corpus._task import DatasetJob, run_task
from stages.corpus._videos import opened
from stages.decode._parts import cuts_of, parts_of
from stages.decode._stage import Decode

# It bounds the work that a worker's death undoes.
_MOST_VIDEOS_IN_A_TASK = 64
# A cluster that has no room for a task yet grows only as far as tasks wait, so it is taken to be
# this large.
_WORKERS_TO_COME = 200


class Videos(Datasource):  # type: ignore[misc]
    """A read, and not a `map_batches` over the list: Ray would join the tasks of that into few,
    to fill the batches of whatever step comes next."""

    def __init__(self, job: "ray.ObjectRef[DatasetJob]", groups: list[list[Decode]]) -> None:
        super().__init__()
        self._tasks = [_task_for(job, group) for group in groups]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        return self._tasks


def _task_for(job: "ray.ObjectRef[DatasetJob]", videos: list[Decode]) -> Any:
    def read() -> Iterator[Any]:
        return run_task(job, videos)

    unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
    return ReadTask(read, unknown)


def in_groups(videos: list[Decode], num_cpus: float, tasks: int | None) -> list[list[Decode]]:
    if tasks is None:
        workers = int(ray.cluster_resources().get("CPU", 0) / num_cpus) or _WORKERS_TO_COME
        edges = [0, *itertools.accumulate(task_sizes(len(videos), workers))]
    else:
        tasks = min(integer("read_videos", "override_num_blocks", tasks), len(videos))
        edges = [len(videos) * n // tasks for n in range(tasks + 1)]
    return [videos[start:stop] for start, stop in itertools.pairwise(edges)]


def task_sizes(videos: int, workers: int) -> Iterator[int]:
    """A core idles for a tenth of a second or more between tasks, so most are long. They shrink so
    that all end together. The first is short, since Ray starts no other before it has a block."""
    size, least = 1, min(4, math.ceil(videos / (32 * workers)))
    while videos:
        yield size
        videos -= size
        share = max(least, math.ceil(videos / (2 * workers)))
        size = min(videos, share, _MOST_VIDEOS_IN_A_TASK)


def with_parts_apart(
    groups: list[list[Decode]], seconds: float, filesystem: Any, runtime_env: Any
) -> list[list[Decode]]:
    """Give each part a task of its own, and keep the order."""
    probe = ray.remote(_cuts).options(runtime_env=runtime_env)
    answers = [probe.remote(group, seconds, filesystem) for group in groups]
    regrouped = []
    for group, answer in zip(groups, answers, strict=True):
        try:
            cuts = ray.get(answer)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
            cuts = [[] for _ in group]  # reading them will find the video that does this
        for is_cut, pairs in itertools.groupby(zip(group, cuts, strict=True), lambda p: bool(p[1])):
            if is_cut:
                regrouped += [[part] for pair in pairs for part in parts_of(*pair)]
            else:
                regrouped.append([video for video, _ in pairs])
    return regrouped


def _cuts(videos: list[Decode], seconds: float, filesystem: Any) -> list[list[float]]:
    cuts = []
    for video in videos:
        try:
            with opened(video, filesystem) as reachable:
                cuts.append(cuts_of(reachable, seconds))
        except DecodeError:
            cuts.append([])
    return cuts
