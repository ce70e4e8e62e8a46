import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from stages import CallbackSink, Decode, Format, Infer, Resize, Synthetic
from streamkit import (
    ArgumentError,
    Cost,
    DeviceMemoryError,
    Inlet,
    Map,
    Merge,
    Profile,
    Source,
    Stage,
    UsageError,
)
from streamkit.device._driver import Driver
from streamkit.planning import calibrate, plan
from tests.support.media import write_clip

FRAME = 64 * 64 * 3 // 2
CARD = Profile(name="card", memory=10**9, cores=8, memory_channels=2)
VIDEO = Synthetic(64, 64, seconds=40)


def same(item):
    return item


def test_one_camera_worked_by_hand():
    card = replace(
        CARD,
        launch=0.001,
        transfer=Cost(0.002, 1e-7),
        kernels={"Resize": Cost(0.008), "Format": Cost(per_byte=1e-7)},
    )
    camera = Synthetic(64, 64, seconds=60, fps=10, live=True)
    result = plan(camera | Resize(64, 64, batch_size=2, cores=4) | Format(dtype="uint8"), card)
    up, down = 0.002 + 2 * FRAME * 1e-7, 0.002 + 4 * FRAME * 1e-7
    work = up + (0.001 + 0.008 / 4) + (0.001 + 6 * FRAME * 1e-7) + down
    assert result.latency_p99 == pytest.approx(0.1 + work)  # the first of two waits for the second
    assert result.latency_p50 == pytest.approx(0.05 + work)
    assert result.rate == pytest.approx(600 / (59.9 + work))
    assert (result.peak_memory, result.bottleneck) == (6 * FRAME, "Synthetic")
    assert (result.device_stats.launches, result.device_stats.host_to_device) == (600, 300)


@pytest.mark.parametrize("slow", ["Resize", "Format", "model"])
def test_the_slowest_stage_sets_the_rate_and_is_named(slow):
    costs = dict.fromkeys(["Resize", "Format", "model"], Cost(0.001)) | {slow: Cost(0.01)}
    pipeline = VIDEO | Resize(8, 8) | Format() | Map(lambda b: b).configure(name="model")
    result = plan(pipeline, replace(CARD, kernels=costs))
    assert (result.bottleneck, result.rate) == (slow, pytest.approx(100, rel=0.01))


@pytest.mark.parametrize(
    ("core", "channels", "rate"),
    [(1, (None, None), 200), (4, (0, 1), 800), (4, (0, 2), 400), (8, (None, None), 800)],
)
def test_queues_compete_for_cores_and_channels(core, channels, rate):
    both = Merge(*(VIDEO | Resize(8, 8, cores=core, channel=channel) for channel in channels))
    result = plan(both, replace(CARD, kernel=Cost(0.01)))
    assert result.rate == pytest.approx(rate, rel=0.01)


def test_decoding_shares_the_cores_with_the_kernels():
    host = Profile(
        name="two cores", cores=2, kernels={"source": Cost(0.003), "Resize": Cost(0.001)}
    )
    assert plan(VIDEO | Resize(8, 8), host).rate == pytest.approx(500, rel=0.05)
    lone = Synthetic(64, 64, seconds=40, threads=1)
    apart = plan(lone | Map(same) | Resize(8, 8), host)
    assert (apart.rate, apart.stats["Resize"].fused) == (pytest.approx(333, rel=0.01), 0)


def test_on_the_host_the_decoders_do_the_resizing():
    host = Profile(name="host", cores=4, kernels={"source": Cost(0.001), "Resize": Cost(0.012)})
    fused = plan(VIDEO | Resize(8, 8, batch_size=4) | Format(), host)
    assert (fused.rate, fused.bottleneck) == (pytest.approx(1000, rel=0.02), "Synthetic")
    assert fused.stats["Resize"].fused == 1000
    on_a_card = plan(VIDEO | Resize(8, 8), replace(host, memory=10**9))
    assert (on_a_card.rate, on_a_card.bottleneck) == (pytest.approx(83.3, rel=0.01), "Resize")


def test_a_kernel_on_the_host_does_not_wait_for_the_decoders():
    kernels = {"source": Cost(0.01), "Resize": Cost(0.001)}
    result = plan(VIDEO | Map(same) | Resize(8, 8), Profile(name="host", cores=2, kernels=kernels))
    assert result.bottleneck == "Synthetic"
    assert result.stats["Resize"].busy <= 1000 * 0.001 * 3 / 2  # Three calls share two cores.


@pytest.mark.parametrize(("threads", "rate"), [(0, 250), (1, 250), (2, 200)])
def test_a_model_takes_cores_from_the_decoders(threads, rate):
    model = Cost(per_byte=0.004 / FRAME, threads=threads)
    host = Profile(name="host", cores=2, kernels={"source": Cost(0.002), "model": model})
    result = plan(VIDEO | Map(same).configure(name="model"), host)
    assert (result.rate, result.bottleneck) == (pytest.approx(rate, rel=0.15), "model")
    assert (result.rate < 202) == (threads == 2)


@pytest.mark.parametrize("backlog", [1, 4])
def test_an_overloaded_camera_drops_frames_as_a_real_one_does(backlog):
    camera = Synthetic(64, 64, seconds=10, fps=50, live=True, backlog=backlog)
    host = Profile(name="host", kernels={"model": Cost(0.1)})
    result = plan(camera | Map(same).configure(name="model"), host)
    taken = result.stats["consumer"].consumed
    assert (taken, result.dropped) == (pytest.approx(101 + backlog, abs=1), 500 - taken)
    assert result.bottleneck == "model"
    # A frame waits in the backlog, then on the link for one call, and then has its own.
    assert result.latency_p50 == pytest.approx(0.2 + (backlog - 0.5) / 50, abs=0.011)


def test_cameras_are_decoded_and_dropped_while_a_model_holds_every_core():
    kernels = {"source": Cost(0.001), "Resize": Cost(0.001), "Infer": Cost(0.1, threads=2)}
    camera = Synthetic(64, 64, seconds=10, fps=50, live=True)
    pipeline = Merge(camera, camera) | Resize(8, 8) | Format() | Infer(same, threads=2)
    result = plan(pipeline, Profile(name="host", cores=2, kernels=kernels))
    assert (result.dropped, result.bottleneck) == (pytest.approx(890, abs=15), "Infer")


def test_it_touches_no_pixels(monkeypatch):
    for name in (
        "stages.transform._renderer.Renderer.resize",
        "stages.transform._renderer.Renderer.format",
        "numpy.copyto",
    ):
        monkeypatch.setattr(name, None)
    huge = Synthetic(8000, 8000, seconds=1) | Resize(4000, 4000, batch_size=4) | Format()
    assert plan(huge, "mlu").peak_memory > 10**9
    with pytest.raises(DeviceMemoryError, match="can never fit"):
        plan(huge, "npu")


def test_what_cannot_be_planned():
    with pytest.raises(ArgumentError, match="without a sink"):
        plan(VIDEO | CallbackSink(print), "mlu")
    with pytest.raises(UsageError, match="would wait for ever"):
        plan(Inlet(), "mlu")


async def test_calibration_gives_a_cost_for_each_part_that_a_plan_then_uses(tmp_path):
    stages = Resize(32, 32, batch_size=4) | Format()
    profile = await calibrate(Merge(Decode(write_clip(tmp_path / "a.mp4", 200))) | stages)
    assert set(profile.kernels) == {"source", "Resize", "Format"}
    costs, small = profile.kernels, 32 * 32 * 3 // 2
    work = [
        costs["source"].seconds,
        costs["Resize"]._of(4 * (64 * 72 + small)) / 4,
        costs["Format"]._of(4 * 8 * small) / 4,
    ]
    result = plan(Synthetic(64, 48, seconds=40) | stages, profile)
    assert 1 / sum(work) <= result.rate * 1.001 <= 1.002 * profile.cores / sum(work)


async def test_calibration_shares_the_elapsed_time_by_the_cpu_time_of_each_part(monkeypatch):
    spent = []  # (thread, seconds) on a CPU clock that only this test moves
    me = threading.get_ident
    monkeypatch.setattr(time, "process_time", lambda: sum(s for _, s in spent))
    monkeypatch.setattr(time, "thread_time", lambda: sum(s for t, s in spent[:] if t == me()))

    class Kernel(Stage):
        input_memory = "device"

        def __init__(self, seconds):
            self.seconds = seconds

        async def work(self, context):
            await context.map(lambda array: spent.append((me(), self.seconds)) or array)

    async def arrays():
        for _ in range(10):
            spent.append((me(), 1))
            await anyio.sleep(0.01)
            yield np.zeros(1000, np.uint8)

    kernels = Kernel(2).configure(name="light") | Kernel(7).configure(name="heavy")
    started = time.monotonic()
    profile = await calibrate(Source(arrays) | kernels)
    elapsed, costs = time.monotonic() - started, profile.kernels
    frame = [costs["source"].seconds, *(1000 * costs[n].per_byte for n in ("light", "heavy"))]
    assert [cost / sum(frame) for cost in frame] == pytest.approx([0.1, 0.2, 0.7])
    assert 0.09 <= 10 * sum(frame) / profile.cores <= elapsed


async def test_calibration_leaves_out_the_time_of_its_own_checks(monkeypatch, tmp_path):
    spent, launch = [], Driver.launch  # Only the checks move the CPU clocks by much.
    fake = SimpleNamespace(
        perf_counter=time.perf_counter,
        process_time=lambda: len(spent) + time.process_time(),
        thread_time=lambda: spent.count(threading.get_ident()) + time.thread_time(),
    )
    monkeypatch.setattr("streamkit.planning._calibrate.time", fake)
    monkeypatch.setattr(
        Driver, "launch", lambda *details: spent.append(threading.get_ident()) or launch(*details)
    )
    pipeline = Decode(write_clip(tmp_path / "a.mp4", 200)) | Resize(8, 8)
    started = time.monotonic()
    profile = await calibrate(pipeline)
    in_all = sum(200 * cost.seconds for cost in profile.kernels.values())
    assert len(spent) == 200
    assert in_all < 0.2 * profile.cores * (time.monotonic() - started)


@pytest.mark.parametrize("threads", [1, 2])
async def test_calibration_books_a_model_under_its_own_name(monkeypatch, tmp_path, threads):
    clock = SimpleNamespace(now=0.0)  # Only the model moves this, and it is busy half the time.
    fake = SimpleNamespace(
        perf_counter=lambda: clock.now,
        process_time=lambda: clock.now / 2 + time.process_time() / 1e6,
        thread_time=lambda: clock.now / 2,
    )
    monkeypatch.setattr("streamkit.planning._calibrate.time", fake)
    monkeypatch.setattr("streamkit.planning._calibrate.usable_cores", lambda: 2)

    def model(array):
        clock.now += len(array)
        return array

    video = Decode(write_clip(tmp_path / "a.mp4", 8))
    prepare = Resize(8, 8, batch_size=8) | Format(layout="nchw")
    profile = await calibrate(video | prepare | Infer(model, threads=threads))
    cost = profile.kernels["Infer"]
    assert (cost._of(8 * 8 * 12), cost.threads) == pytest.approx((1, 0.5), rel=0.001)
    assert profile.kernels["source"].seconds < 0.01


async def test_synthetic_frames_also_serve_a_real_run():
    frames = await Synthetic(5, 3, seconds=0.2, fps=10).collect()
    assert [(f.info.time, f.y.shape, f.uv.min()) for f in frames] == [
        (t, (3, 5), 128) for t in (0, 0.1)
    ]
