"""What a camera system tells of each camera, and what it takes to disturb a recording."""

import dataclasses
import time

import anyio
import prometheus_client
import pytest

from stages import CallbackSink, ClipSink, DecodePackets, Demux, FrameInfo, SegmentSink
from streamkit import Device, Inlet, Map, Merge, Source, Tee
from streamkit.prometheus import Collector
from tests.stages.sinks.recordings import NOON, checksums, files_in, sample, write_video
from tests.support.media import ffmpeg
from tests.support.parts import then_silent, until
from tests.support.servers import CameraServer


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("health") / "a.mp4")


async def test_a_camera_that_only_records_keeps_its_labels_when_it_is_added_again(tmp_path, video):
    def camera(name, source=video):
        return Demux(source, name=name, live=True, loop=True) | sink

    def value(name, **labels):
        return registry.get_sample_value(f"streamkit_{name}", {"pipeline": "p", **labels})

    sink, registry = SegmentSink(tmp_path), prometheus_client.CollectorRegistry()
    watching = Demux(video, name="yard", live=True, loop=True) | Tee(sink) | DecodePackets()
    async with (Merge(watching, on_error="skip") | CallbackSink(print)).open() as run:
        registry.register(Collector({"p": run}))
        await run.add_source(camera("shed", "absent.mp4"))
        for _ in range(2):
            assert await run.add_source(camera("door")) == "door"
            await until(lambda: value("source_recording", source="door") == 1)
            assert value("source_connected", source="door") == 1
            assert value("source_frame_age_seconds", source="door") < 5
            labels = {"source": "door", "outcome": "dropped"}
            assert value("frames_total", stage="SegmentSink", **labels) == 0
            assert value("frames_total", stage="Demux(door)", **labels) == 0
            await run.remove_source("door")
            await until(lambda: "door" not in run.stats().health)
        assert run.stats().health["shed"]["connected"] == 0
        await until(
            lambda: value("frames_total", source="", stage="CallbackSink", outcome="consumed")
        )
        await run.drain()
    saved = [event.source async for event in run.events() if event.kind == "segment_saved"]
    assert (saved.count("door"), {*saved}) == (2, {"door", "yard"})
    assert len(files_in(tmp_path / "door")) == 2


async def test_a_failure_to_write_names_its_camera_even_after_a_merge(tmp_path):
    (tmp_path / "door").write_text("It is in the way of the folder.")
    packets = {"door": sample(), "yard": [dataclasses.replace(p, source="yard") for p in sample()]}
    cameras = (Source(then_silent(each)).configure(name=name) for name, each in packets.items())
    async with (Merge(*cameras) | SegmentSink(tmp_path)).open() as run:
        async for event in run.events():
            if event.kind == "write_failed":
                break
        assert event.source == "door"
        await until(lambda: run.stats().health["yard"]["recording"])
        assert run.stats().health["door"] == {"recording": 0}


async def test_a_substreams_frame_saves_a_clip_of_the_main_stream_by_the_wall_clock(tmp_path):
    saved, sub = [], FrameInfo(source="small", time=900, wall_time=NOON + 5.5, width=1, height=1)
    how = {"before": 0, "after": 1, "lag": 30, "on_saved": saved.append}
    tied, untied = (
        ClipSink(tmp_path / "a", substreams={"small": "door"}, **how),
        ClipSink(tmp_path / "b", **how),
    )
    packets = sample(9, sound=None)
    async with (Inlet() | Tee(untied) | tied).open() as run:
        for packet in packets:
            await run.send(packet)
        await until(
            lambda: all(
                row.entered == len(packets) and not row.queue_depth for row in run.stats().stages
            )
        )
        assert (tied.trigger(sub), untied.trigger(sub)) == (True, False)
        await run.drain()
    assert [(clip.source, clip.time, round(clip.duration)) for clip in saved] == [("door", 5, 2)]


async def test_packets_that_are_lost_are_an_event_and_a_warning(video, caplog):
    async def stuck(packet):
        await anyio.sleep_forever()

    async with (
        Demux(video, name="door", live=True, backlog_seconds=0.1) | Map(stuck)
    ).open() as run:
        async for event in run.events():
            if event.kind == "packets_dropped":
                break
    assert event.source == "door"
    assert "is losing packets" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_threads_of_pure_python_cost_a_recording_nothing(tmp_path):
    def hog(frame):
        start = time.thread_time()
        while time.thread_time() < start + 0.2:
            sum(range(1000))
        return frame.info

    inputs = "-f lavfi -i testsrc2=s=160x90:r=25:d=30 -f lavfi -i sine=r=48000:d=30 -g 25 -bf 0"
    ffmpeg(*inputs.split(), "-preset", "ultrafast", clip := tmp_path / "clip.mp4")
    with CameraServer(tmp_path, clip, sound=True) as server:
        camera = Demux(server.url(), name="door") | Tee(SegmentSink(tmp_path)) | DecodePackets()
        async with (camera | Map(hog, concurrency=4)).open(Device(threads=4)) as run:
            start = (await anext(run)).wall_time
            async for _ in run:
                if (seconds := time.time() - start) > 10:
                    break
            await run.drain()
    (saved,) = (checksums(path) for path in files_in(tmp_path / "door"))
    assert len(saved) > 25 * (seconds - 3)  # It would otherwise get a quarter.
    assert " ".join(saved) in " ".join(checksums(clip))
