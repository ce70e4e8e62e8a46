"""`VideoSink` with a source whose time starts again, and with arguments that are mistakes."""

from pathlib import Path

import av
import pytest

from stages import (
    ClipSink,
    Decode,
    FrameInfo,
    ImageSink,
    JsonLinesSink,
    NpySink,
    SegmentSink,
    StreamSink,
    VideoSink,
)
from streamkit import ArgumentError, Merge, Source
from tests.support.media import flat_frame, write_clip
from tests.support.parts import then_silent, until


def shown_times(path):
    with av.open(str(path)) as container:
        times = [frame.time for frame in container.decode(video=0)]
    return [round(time - times[0], 3) for time in times]


@pytest.mark.parametrize(
    ("times", "arrivals", "expected"),
    [
        ([0, 0.1, 0.2, 0, 0.1], [5, 5.1, 5.2, 8.2, 8.3], [0, 0.1, 0.2, 3.2, 3.3]),
        ([0, 0.5, 0.3, 0.4], [5, 5.5, 7.5, 7.6], [0, 0.5, 2.5, 2.6]),
        ([0, 0.1, 0, 0.1, 0, 0.1], [0] * 6, [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ([0, 0.2, 0.1, 0.3], [5, 5.2, 5.1, 5.3], [0, 0.2, 0.201, 0.3]),
    ],
    ids=["added again", "first frames filtered", "no arrivals", "only out of order"],
)
async def test_time_that_starts_again_goes_on_after_the_pause(tmp_path, times, arrivals, expected):
    frames = [
        flat_frame(16, 16, 90, info=FrameInfo(source="a", time=t, arrived=a, width=16, height=16))
        for t, a in zip(times, arrivals, strict=True)
    ]
    await (Source(frames) | VideoSink(tmp_path / "a.mp4")).run()
    assert shown_times(tmp_path / "a.mp4") == expected


async def test_a_source_that_is_added_again_keeps_its_pace(tmp_path):
    frames = await Decode(write_clip(tmp_path / "in.mp4", 20), name="door").collect()
    async with (Merge(Source(then_silent([]))) | VideoSink(tmp_path / "a.mp4")).open() as run:
        for total in (20, 40):
            name = await run.add_source(Source(then_silent(frames)))
            await until(lambda total=total: run.stats()["VideoSink"].consumed == total)
            await run.remove_source(name)
        await run.drain()
    times = shown_times(tmp_path / "a.mp4")
    assert times[20] >= 2
    assert times[39] - times[20] == pytest.approx(1.9, abs=0.002)


@pytest.mark.parametrize("sink", [VideoSink, JsonLinesSink, NpySink, ImageSink])
@pytest.mark.parametrize("url", ["rtsp://me:secret@host/a", Path("https://me:secret@host/a.mp4")])
def test_a_url_is_refused_without_showing_its_password(sink, url):
    with pytest.raises(ArgumentError, match=r"not a URL .*StreamSink") as caught:
        sink(url)
    assert "secret" not in str(caught.value)


def test_an_unknown_option_is_refused(tmp_path):
    VideoSink(tmp_path / "a.mp4", options={"crf": 18, "g": 5, "b": "1M", "x264-params": "ref=1"})
    with pytest.raises(ArgumentError, match=r"libx264 has no option 'presett'.*'preset'"):
        VideoSink(tmp_path / "a.mp4", options={"presett": "fast"})


@pytest.mark.parametrize(
    ("sink", "name"),
    [(VideoSink, "a.mp4"), (SegmentSink, ""), (ClipSink, ""), (StreamSink, "a.m3u8")],
)
async def test_a_drain_before_any_frame_writes_nothing_and_is_no_error(
    tmp_path, sink, name, caplog
):
    async with (Source(then_silent([])) | sink(tmp_path / name)).open() as run:
        await run.drain()
    assert list(tmp_path.iterdir()) == []
    assert ("no frame came before the drain" in caplog.text) == (sink is VideoSink)
