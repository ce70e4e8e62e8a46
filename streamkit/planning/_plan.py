"""Runs a pipeline on shapes alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit._arguments import without_text
from streamkit._errors import ArgumentError
from streamkit.device._device import DeviceStats
from streamkit.device._profile import Profile
from streamkit.flow._pipeline import Pipeline
from streamkit.flow.engine._items import infos_of
from streamkit.observe._stats import Stats
from streamkit.planning._virtual import VirtualLoop, virtual_device


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `plan` predicts.

    Attributes:
        rate: The frames that come out each second, over the whole run.
        latency_p50: The median seconds from a frame's `info.arrived` to its coming out, or None if
            the results have no infos.
        latency_p99: The 99th percentile of the same.
        peak_memory: The most bytes in device buffers at once.
        bottleneck: The stage that is busy longest. A live source is, if the rest keeps up.
        stats: Each stage's statistics.
        device_stats: The device's.
        dropped: The frames that live sources and other stages dropped.
    """

    rate: float
    latency_p50: float | None
    latency_p99: float | None
    peak_memory: int
    bottleneck: str | None
    stats: Stats
    device_stats: DeviceStats
    dropped: int = 0


def plan(pipeline: Pipeline[Any], profile: str | Profile) -> Plan:
    """Run `pipeline` to its end on shapes alone, taking every result at once. This blocks.

    Launches that declare `writes`, and copies, take their time and are not carried out. Other
    functions do run, on arrays whose values mean nothing, and take the time that the profile's
    `kernels` gives for their stage's name. Start at sources such as `stages.Synthetic`.

    Decoding a frame costs "source". A stored video is decoded only on idle cores, and kernels do
    not wait for it, as in a real run. When the running calls want more cores than the host has, all
    of them slow down alike.
    """
    if not isinstance(pipeline, Pipeline) or pipeline._is_sink():
        raise ArgumentError(f"plan: needs a pipeline without a sink, not {without_text(pipeline)}")
    chosen = profile if isinstance(profile, Profile) else Profile.named(profile)

    def in_virtual_time() -> Plan:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(_predict(pipeline, chosen))

    with ThreadPoolExecutor(1) as thread:  # the caller's may already have a loop, as in a notebook
        return thread.submit(in_virtual_time).result()


async def _predict(pipeline: Pipeline[Any], profile: Profile) -> Plan:
    device = virtual_device(profile)
    ages: list[float] = []
    async with pipeline.open(device) as run:
        run._require_no_feeding("plan")
        async for item in run:
            infos = infos_of(item) or [getattr(item, "info", None)]
            ages += [device.now() - info.arrived for info in infos if hasattr(info, "arrived")]
            del item
    stats, counts = run.stats(), device.stats()
    median, p99 = np.percentile(ages, [50, 99]).tolist() if ages else (None, None)
    frames = stats.stages[-1].consumed
    return Plan(
        rate=frames / stats.elapsed if stats.elapsed else float("inf"),
        latency_p50=median,
        latency_p99=p99,
        peak_memory=counts.peak_memory,
        bottleneck=stats.bottleneck,
        stats=stats,
        device_stats=counts,
        dropped=sum(stage.dropped for stage in stats.stages),
    )
