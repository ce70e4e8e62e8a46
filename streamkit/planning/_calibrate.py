"""Measures what each part of a pipeline costs on this machine."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from streamkit._errors import ArgumentError
from streamkit.device._cores import usable_cores
from streamkit.device._device import Device
from streamkit.device._driver import Driver
from streamkit.device._executor import Executor, QueueJob
from streamkit.device._owner import OWNER
from streamkit.device._profile import HOST, Cost, Profile
from streamkit.device._work import Work
from streamkit.device.backends._protocol import Backend
from streamkit.device.backends._simulator import SimulatedBackend
from streamkit.flow._pipeline import Pipeline
from streamkit.planning._virtual import argument_bytes

# Kernels can be timed only where decoders pass on whole frames, which leaves up to this share of
# the cores idle. A plan must not inherit that, since it has waits of its own.
_IDLE_FOR_MEASURING = 0.2


async def calibrate(pipeline: Pipeline[Any]) -> Profile:
    """Run `pipeline` for real on the host, and return a profile of this machine for `plan`.

    Each kernel costs the CPU time that it took, by the byte, and the event loop's, by the call. A
    model, or any other blocking function, costs the time that its calls took, under its stage's
    name. The rest of the process's CPU time is the cost named "source", by the frame. Unless such a
    function was the bottleneck, kernels and source are scaled up if the cores often stood idle.
    So run nothing else meanwhile, and choose a pipeline that goes as fast as it can.
    """
    meter, cores = _Meter(), usable_cores()
    device = Device(_MeteredBackend(replace(HOST, cores=cores), meter), threads=cores)
    device._executor = _MeteredExecutor(cores, device.now, meter)
    device._driver = _MeteredDriver(device.backend, meter)
    started, loop_started = time.process_time(), time.thread_time()
    async with pipeline.open(device) as run:
        run._require_no_feeding("calibrate")
        async for item in run:
            del item
    cpu, stats = time.process_time() - started, run.stats()
    on_loop = time.thread_time() - loop_started - meter.overhead
    frames = sum(stage.entered for stage in stats.stages if not stage.inputs)
    if not frames or not cpu:
        raise ArgumentError("calibrate: the pipeline read no frames")

    stages = {stage.name for stage in stats.stages if stage.inputs}
    calls = {key: total for key, total in meter.calls.items() if key[0] in stages}
    # A stage's calls with no data, such as the loading of a model, count only if it has no others.
    costs = {name: calls[name, has_data].cost() for name, has_data in sorted(calls)}
    rest = cpu - sum(total.cpu for total in calls.values())
    core_seconds = stats.elapsed * cores - sum(total.core_seconds for total in calls.values())
    scale = 1.0 if stats.bottleneck in costs or rest <= 0 else max(0.0, core_seconds) / rest
    if meter.has_decoders and scale > 1:
        scale = max(1.0, scale * (1 - _IDLE_FOR_MEASURING))
    rest -= meter.overhead
    # Where sources decode on threads, the loop's time goes on the stages after them. A pipeline
    # with fewer stages must not inherit it.
    launches = sum(total.calls for total in meter.kernels.values())
    handling = on_loop / launches if meter.has_decoders and launches else 0.0
    for name, total in meter.kernels.items():
        rest -= total.cpu + handling * total.calls
        if total.nbytes:
            costs[name] = Cost(scale * handling, per_byte=scale * total.cpu / total.nbytes)
    costs["source"] = Cost(scale * max(0.0, rest) / frames)
    return replace(device.profile, name="calibrated host", kernels=costs)


@dataclass
class _Total:
    """The sums over the calls of one name.

    Attributes:
        core_seconds: The time that they kept cores busy, or held them of the thread budget.
    """

    calls: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    cpu: float = 0.0
    core_seconds: float = 0.0

    def cost(self) -> Cost:
        threads = self.cpu / self.seconds if self.seconds else 0.0
        if self.nbytes:
            return Cost(per_byte=self.seconds / self.nbytes, threads=threads)
        return Cost(self.seconds / self.calls, threads=threads)


class _Meter:
    """Times calls. One that has threads of its own runs alone, so that their time is its own.

    Attributes:
        calls: By a stage's name, and by whether the calls had any data.
        overhead: The CPU time that a run which is not being measured would not have taken.
    """

    def __init__(self) -> None:
        self.kernels: defaultdict[str, _Total] = defaultdict(_Total)
        self.calls: defaultdict[tuple[str, bool], _Total] = defaultdict(_Total)
        self.has_decoders = False
        self.overhead = 0.0
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._running = 0

    def measure(
        self, total: _Total, nbytes: int, threads: int, fn: Callable[..., Any], *args: Any
    ) -> Any:
        """Call `fn(*args)`, which holds `threads` of the budget, and add its times to `total`."""
        cpu_clock = time.process_time if threads > 1 else time.thread_time
        with self.turn(threads):
            started, cpu_started = time.perf_counter(), cpu_clock()
            try:
                return fn(*args)
            finally:
                seconds, cpu = time.perf_counter() - started, cpu_clock() - cpu_started
                with self._changed:
                    total.calls += 1
                    total.nbytes += nbytes
                    total.seconds += seconds
                    total.cpu += cpu
                    total.core_seconds += max(cpu, threads * seconds)

    @contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        """Calls with one thread run side by side. Those with none hold no turn."""
        if threads > 1:
            with self._entrance:
                with self._changed:
                    self._changed.wait_for(lambda: not self._running)
                yield
            return
        if not threads:
            yield
            return
        with self._entrance, self._changed:
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


class _MeteredBackend(SimulatedBackend):
    """The host, with each kernel launched by itself, so that its cost is known apart."""

    def __init__(self, profile: Profile, meter: _Meter) -> None:
        super().__init__(profile)
        self._meter = meter

    def _admit(self, work: Work) -> None:
        if not work.is_copy:
            total = self._meter.kernels[work.name]
            work.call = partial(self._meter.measure, total, work.nbytes, 1, work.call)


class _MeteredDriver(Driver):
    """Times its own checks, since the plain host makes none."""

    def __init__(self, backend: Backend, meter: _Meter) -> None:
        super().__init__(backend, None)
        self._meter = meter

    def launch(self, *details: Any, **more: Any) -> Work:
        started = time.thread_time()
        try:
            return super().launch(*details, **more)
        finally:
            self._meter.overhead += time.thread_time() - started


class _MeteredExecutor(Executor):
    """Times the calls that are not kernels."""

    def __init__(self, budget: int, clock: Callable[[], float], meter: _Meter) -> None:
        super().__init__(budget, clock)
        self._meter = meter

    def submit(self, job: QueueJob) -> None:
        context, fn, args = job.call
        if job.background:
            self._meter.has_decoders = True
            job.call = context, self._meter.turn(1)(fn), args
        elif job.op is None and args:  # A call with no arguments is a source's, or cleans up.
            nbytes = argument_bytes(job)
            total = self._meter.calls[OWNER.get().name, nbytes > 0]
            job.call = context, self._meter.measure, (total, nbytes, job.threads, fn, *args)
        super().submit(job)
