"""Stops real decoders at seeded moments, in every way that the random graphs know.

This runs in real time, because virtual time stands still while a decoder's thread waits for bytes.
"""

import asyncio
import contextlib
import io
import itertools
import random

import anyio
import pytest

from stages import Decode, Format, Resize
from streamkit import ArgumentError, Device, Merge, Source
from streamkit.flow.engine import _node
from tests.support.clips import Unseekable, write_moving
from tests.support.parts import Boom, assert_balanced, until

FRAMES = 150
KINDS = ["path", "bytes", "file", "stream", "upload"]
WAYS = ["leave", "raise", "cancel", "drain", "scope", "native", "native twice", "remove", "failure"]
PHASES = ["not started", "opening", "first frame", "flowing", "stalled", "last frame"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [write_moving(folder / name, FRAMES) for name in ("h264.mkv", "open.ts")]


@pytest.fixture
def missed_stops(monkeypatch):
    """Give a function that names the stages which missed a stop and had to be cancelled.

    The time limits are raised, so that a busy machine does not count as a missed stop.
    """
    scopes, stop = {}, _node.Node.stop

    def noting_stop(node, **how):
        scopes[node._work_scope] = node.name
        stop(node, **how)

    monkeypatch.setattr(_node, "GRACE", 10)
    monkeypatch.setattr(_node, "_ABANDON_AFTER", 15)
    monkeypatch.setattr(_node.Node, "stop", noting_stop)
    return lambda: [name for scope, name in scopes.items() if scope.cancelled_caught]


def source_of(kind, path):
    data = path.read_bytes()

    async def upload():
        for start in range(0, len(data), 8000):
            await anyio.sleep(0)
            yield data[start : start + 8000]

    sources = {"path": path, "bytes": data, "file": io.BytesIO(data), "stream": Unseekable(data)}
    return upload() if kind == "upload" else sources[kind]


async def stop_once(rand, source, phase, way):
    """Run a decoder up to `phase`, stop it in that `way`, and return the run's statistics."""
    reached, runs = anyio.Event(), []

    async def fail_on_cue():
        await reached.wait()
        raise Boom

    pipeline = Decode(source, name="clip")
    if rand.random() < 0.5:
        pipeline = pipeline | Resize(16, 16) | Format()
    if way == "remove":
        pipeline = Merge(pipeline, keep_open=True)
    elif way == "failure":
        pipeline = Merge(pipeline, Source(fail_on_cue))
    steps = rand.randrange(1, 12)

    async def reach_the_phase(run):
        if phase == "opening":
            for _ in range(steps):
                await anyio.sleep(0)
        elif phase == "stalled":
            await until(lambda: run.stats()["consumer"].queue_depth >= 16)
        elif phase != "not started":
            for _ in range({"first frame": 1, "flowing": 10 * steps, "last frame": FRAMES}[phase]):
                await anext(run)

    async def host():
        with contextlib.suppress(Boom):
            async with pipeline.open(Device(threads=rand.choice([1, 4]))) as run:
                runs.append(run)
                await reach_the_phase(run)
                reached.set()
                if way == "raise":
                    raise Boom
                if way == "cancel":
                    run.cancel()
                    await run.wait()
                elif way == "drain":
                    await run.drain()
                elif way == "remove":
                    with contextlib.suppress(ArgumentError):  # The clip has ended by itself.
                        await run.remove_source("clip")
                elif way == "failure":
                    async for _ in run:
                        pass
                elif way != "leave":
                    await anyio.sleep_forever()

    if way == "scope":
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(host)
            await reached.wait()
            tasks.cancel_scope.cancel()
    elif way.startswith("native"):
        task = asyncio.create_task(host())
        await reached.wait()
        task.cancel()
        if way == "native twice":
            await anyio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    else:
        await host()
    return runs[0].stats()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
async def test_a_decoder_stops_at_any_phase_with_no_call_abandoned(
    kind, clips, anyio_backend, missed_stops, caplog
):
    ways = [way for way in WAYS if anyio_backend == "asyncio" or not way.startswith("native")]
    for phase, way in itertools.product(PHASES, ways):
        case = f"{kind}, {phase}, {way}"
        rand = random.Random(case)
        stats = await stop_once(rand, source_of(kind, rand.choice(clips)), phase, way)
        assert (missed_stops(), caplog.messages) == ([], []), case
        assert sum(stage.abandoned for stage in stats.stages) == 0, case
        assert_balanced(stats, ("Decode", "Source"))


def test_a_blocking_run_that_is_left_at_once_abandons_nothing(clips, missed_stops, caplog):
    for _ in range(10):
        with Decode(clips[0]).open_blocking():
            pass
        assert (missed_stops(), caplog.messages) == ([], [])
