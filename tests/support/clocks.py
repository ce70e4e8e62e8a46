"""Virtual time on asyncio and trio: it jumps when every task waits and no queue is at work."""

import asyncio
import functools
import inspect
import math
import selectors
import sys
import threading

import anyio
import pytest
import trio

from streamkit import Device
from streamkit.testing import assert_no_leaks


class Hang(BaseException):
    """Every task waits, and nothing is left that could wake one."""


def _worker_frames():
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # or this frame would keep the others' variables, in a cycle
    workers = [thread for thread in threading.enumerate() if thread.name == "streamkit-worker"]
    return [frames.get(thread.ident) for thread in workers]


def _threads_at_work():
    frames = _worker_frames()
    for frame in frames:
        if frame is None or frame.f_code.co_name != "_wait_for_job":
            return True
        worker = frame.f_locals["worker"]
        if worker.job is not None or worker.on_exit is not None:
            return True
    # A worker may have done a whole job meanwhile, and not yet have told the loop.
    return bool(frames) and frames != _worker_frames()


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout == 0 or _threads_at_work():
            return super().select(0 if timeout == 0 else 0.001)
        if not (ready := super().select(0)):
            if timeout is None:
                raise Hang
            self.now += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual = _Selector()
        super().__init__(self._virtual)

    def time(self):
        return self._virtual.now


class _TrioClock(trio.abc.Clock, trio.abc.Instrument):
    now = 0.0
    quiet = False  # a whole turn of the loop has passed with nothing to do

    def start_clock(self):
        pass

    def current_time(self):
        return self.now

    def before_task_step(self, task):
        self.quiet = False

    def deadline_to_sleep_time(self, deadline):
        if deadline <= self.now:
            return 0
        if _threads_at_work():
            self.quiet = False
            return 0.001
        if self.quiet:
            if deadline == math.inf:
                raise Hang
            self.now = deadline
        self.quiet = not self.quiet
        return 0


def run_virtual(backend, main):
    async def checked():
        async with assert_no_leaks(timeout=5):
            return await main()

    if backend == "asyncio":
        return anyio.run(checked, backend_options={"loop_factory": _Loop})
    clock = _TrioClock()
    return trio.run(checked, clock=clock, instruments=[clock])


def virtual(test):
    """Run an async test in virtual time, on both libraries."""

    @functools.wraps(test)
    def wrapper(backend, **arguments):
        run_virtual(backend, lambda: test(**arguments))

    names = ["backend", *inspect.signature(test).parameters]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    wrapper.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    del wrapper.__wrapped__
    return pytest.mark.parametrize("backend", ["asyncio", "trio"])(wrapper)


def virtual_device():
    """A device whose statistics follow the virtual clock."""
    try:
        return Device(clock=asyncio.get_running_loop().time)
    except RuntimeError:
        return Device(clock=trio.lowlevel.current_clock().current_time)


async def settle():
    """In virtual time, wait until everything that can move has moved."""
    await anyio.sleep(1000)
