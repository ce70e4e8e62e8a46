"""Asynchronous streaming pipelines with back-pressure, for asyncio and trio.

This is the runtime. The video stages are in the `stages` package.

Words and units:
    - An item is what a link carries. A batch is an item of several frames, with `len`, slices and
      `infos`. Statistics count frames.
    - A source is where frames start. A live source cannot wait, and a stored video can. A recording
      is a file that `SegmentSink` or `ClipSink` has written.
    - A device is what blocking calls and kernels run on, and a queue is a series of calls on it.
    - Times are in seconds, and `nbytes`, `memory` and `max_bytes` in bytes. `fps` goes by the
      video's time, and `rate` by the wall clock.
    - Sizes are width and height, and boxes left, top, right and bottom. Shapes are in numpy's
      order.
    - `concurrency` is how many at once, `threads` the host's cores, and `cores` a card's.
    - `on_error` is "raise", "skip" or a function. Nothing replaces a file without `overwrite`.

    `ResizeAttr` and `MluResize` are the exception: they keep Cambricon's names.
"""

from typing import TYPE_CHECKING

from streamkit._errors import (
    ArgumentError,
    ClosedError,
    InputError,
    JointError,
    NoResultError,
    StageTimeoutError,
    StallError,
    StreamkitError,
    UsageError,
)
from streamkit.device._buffer import DeviceBuffer
from streamkit.device._device import Device, DeviceStats
from streamkit.device._errors import (
    DeviceCheckError,
    DeviceCopyError,
    DeviceError,
    DeviceLaunchError,
    DeviceLostError,
    DeviceMemoryError,
)
from streamkit.device._event import DeviceEvent
from streamkit.device._faults import Faults
from streamkit.device._profile import Cost, Profile
from streamkit.device._queue import DeviceQueue
from streamkit.device.backends._protocol import Backend, Launch
from streamkit.flow._blocking import BlockingRun
from streamkit.flow._context import StageContext
from streamkit.flow._pipeline import Pipeline, Producer
from streamkit.flow._run import Run
from streamkit.flow._stage import Sink, Stage
from streamkit.flow.engine._options import Failure, OnError
from streamkit.flow.parts._batching import Batcher, Unbatch
from streamkit.flow.parts._buffer import Buffer
from streamkit.flow.parts._for_each import ForEach, When
from streamkit.flow.parts._fork import Fork
from streamkit.flow.parts._functions import Filter, FlatMap, Map, Transform
from streamkit.flow.parts._inlet import Inlet
from streamkit.flow.parts._lanes import PerSource
from streamkit.flow.parts._merge import Merge
from streamkit.flow.parts._pacing import Take, Throttle
from streamkit.flow.parts._per_source import Reduce, Reduced, Window
from streamkit.flow.parts._route import Route
from streamkit.flow.parts._source import Source
from streamkit.flow.parts._tee import Tee
from streamkit.flow.parts._zip import Zip
from streamkit.observe._events import RunEvent
from streamkit.observe._stats import StageStats, Stats
from streamkit.observe._trace import Trace

__all__ = [
    "ArgumentError",
    "Backend",
    "Batcher",
    "BlockingRun",
    "Buffer",
    "ClosedError",
    "Cost",
    "Device",
    "DeviceBuffer",
    "DeviceCheckError",
    "DeviceCopyError",
    "DeviceError",
    "DeviceEvent",
    "DeviceLaunchError",
    "DeviceLostError",
    "DeviceMemoryError",
    "DeviceQueue",
    "DeviceStats",
    "Failure",
    "Faults",
    "Filter",
    "FlatMap",
    "ForEach",
    "Fork",
    "Inlet",
    "InputError",
    "JointError",
    "Launch",
    "Map",
    "Merge",
    "NoResultError",
    "OnError",
    "PerSource",
    "Pipeline",
    "Producer",
    "Profile",
    "Reduce",
    "Reduced",
    "Route",
    "Run",
    "RunEvent",
    "Sink",
    "Source",
    "Stage",
    "StageContext",
    "StageStats",
    "StageTimeoutError",
    "StallError",
    "Stats",
    "StreamkitError",
    "Take",
    "Tee",
    "Throttle",
    "Trace",
    "Transform",
    "Unbatch",
    "UsageError",
    "When",
    "Window",
    "Zip",
]

if not TYPE_CHECKING:  # Type checkers must go on refusing unknown names.

    def __getattr__(name):
        # An `import` statement would replace the message of an AttributeError with its own.
        if name in ("Decode", "Demux", "Format", "Infer", "Resize", "VideoReader", "VideoWriter"):
            raise ImportError(f"all that knows of video is in stages: `from stages import {name}`")
        raise AttributeError(f"module 'streamkit' has no attribute {name!r}")
