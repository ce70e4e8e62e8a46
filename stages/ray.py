"""Many videos as a Ray Dataset."""

import inspect
from collections.abc import Iterable
from typing import Any

try:
    import pyarrow as pa
    import ray
    import ray.data
    from ray import cloudpickle
except ImportError as error:
    raise ImportError("stages.ray needs Ray Data: install streamkit-video's extra 'ray'") from error

from stages._arguments import positive
from stages.corpus._datasource import Videos, in_groups, with_parts_apart
from stages.corpus._tables import FIXED
from stages.corpus._task import DatasetJob
from stages.corpus._videos import Stages, Video, checked_stages, checked_videos, with_settings
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._options import OnDamage
from streamkit import ArgumentError, Stage

__all__ = ["read_videos"]

_SAMPLES = 16


def read_videos(
    videos: Iterable[Video],
    stages: Stages,
    *,
    part_seconds: float | None = None,
    filesystem: "pa.fs.FileSystem | None" = None,
    num_cpus: float = 1,
    tone_map: bool = True,
    background: Background | None = WHITE,
    on_damage: OnDamage = "raise",
    **ray_options: Any,
) -> "ray.data.Dataset":
    """Return the results of `Decode(video) | stages` for each video, as a lazy dataset.

    Its columns are "source", "index", "time", those of the results, and "error". That is null,
    except in the row that records a video's failure or its lost frames, which has nothing else but
    its source. An error of a stage follows the stage's policy, and so by default fails the job.
    After `Clips` a row is a clip, and "span" has the times of its first and last frames.

    Args:
        videos: Paths and URLs that every worker can reach, or `Decode`s, for their settings.
        stages: What follows `Decode`; or a function that returns it, called once on each worker.
        part_seconds: Cut longer videos into parts of at most this length, each a run of its own.
            No clip spans two parts. This call then reads every video's header, on the cluster.
        filesystem: The pyarrow file system that has the paths. s3:// and gs:// need none.
        num_cpus: What each task asks of Ray. Its whole part, at least 1, is the thread budget.
        tone_map: As in `Decode`, for every video. So are `background` and `on_damage`.
        ray_options: For `ray.data.read_datasource`, such as `memory` or `concurrency`.

    Columns:
        A tile or a crop also has "region". A `TensorBatch` gives "array", and a result the model's
        outputs by name. A dict with one `FrameInfo` among its values gives its other keys, and a
        `Reduced` its "value", with no index or time. A tuple gives each member's, with `_0`, `_1`
        and so on, and a list a row for each entry.

    Tasks:
        A task reads up to 64 videos in turn. A cluster with no workers yet gets tasks for 200, so
        that it grows, and `override_num_blocks` sets their number. More `num_cpus` mean fewer
        copies of the model, and under 1, tasks overlap their waits for storage.
        `Infer(path.read_bytes())` sends a model along. A stage's own `work` runs for each video.

        Rows leave the pipeline in pieces of about 8 MB. A worker keeps up to 160 MB of buffers, and
        the models of its last two datasets. s3:// is tested against a local server, and gs:// is
        not.

    Failures:
        A damaged video keeps its good frames. A dead worker's task runs again, after a wait that
        doubles from 0.25 s to 8 s. After two deaths on a node it reads in a child process, and a
        video that kills that gets a row.

        Ray skips the blocks that it already has. So use no `Map(ordered=False)`, `Route`, dropping
        `Buffer` or random filter, and expect side effects to be repeated.

    Parts:
        They are equal, and give just the frames of a whole read, whatever the sampling. Stages
        start afresh in each, so a `Window` never spans two, and a `Reduce` gives a row for each.
        Damage ends only its own part, and a cut video gets a row for each part that lacks frames.

        In an MP4 a part seeks to its start. In other containers it reads the packets before it, so
        keep parts to minutes. A video is not split over HTTP, with `count`, with no duration, with
        a first GOP longer than a part, or if sampling has to decode it all.
    """
    whole = checked_videos("read_videos", videos, is_local=filesystem is None)
    whole = with_settings("read_videos", whole, tone_map, background, on_damage)
    if isinstance(stages, Stage) or not callable(stages):
        checked_stages("read_videos", stages)
    if filesystem is not None and not isinstance(filesystem, pa.fs.FileSystem):
        raise ArgumentError(f"read_videos: filesystem must be one of pyarrow's, not {filesystem!r}")
    positive("read_videos", "num_cpus", num_cpus)
    if part_seconds is not None:
        positive("read_videos", "part_seconds", part_seconds)
    for name in ray_options.keys() - inspect.signature(ray.data.read_datasource).parameters:
        raise ArgumentError(f"read_videos: neither it nor Ray takes an argument {name!r}")
    job = DatasetJob(_pickled(stages), filesystem, whole[:: len(whole) // _SAMPLES + 1])
    if not whole:
        return ray.data.from_arrow(FIXED.empty_table())
    shared = ray.put(job)  # which starts Ray, if need be
    groups = in_groups(whole, num_cpus, ray_options.pop("override_num_blocks", None))
    if part_seconds is not None:
        remote = (ray_options.get("ray_remote_args") or {}) | ray_options  # older Rays nest them
        groups = with_parts_apart(groups, part_seconds, filesystem, remote.get("runtime_env"))
    return ray.data.read_datasource(
        Videos(shared, groups), num_cpus=num_cpus, override_num_blocks=len(groups), **ray_options
    )


def _pickled(stages: Stages) -> bytes:
    try:
        return bytes(cloudpickle.dumps(stages))
    except Exception as error:  # objects refuse in their own ways
        raise ArgumentError(
            f"read_videos: the stages cannot be sent to workers ({error}); "
            "give a function that makes them there"
        ) from error
