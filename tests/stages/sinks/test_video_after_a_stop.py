"""A video that is cut short by an error or Ctrl-C keeps every frame that the sink was given."""

import signal
import subprocess
import sys

import av
import pytest

from stages import FrameInfo, VideoSink
from streamkit import Source
from tests.support import ROOT
from tests.support.media import flat_frame
from tests.support.parts import Boom, then_failing
from tests.support.systems import posix_only


def numbered_frames(count, width, height):
    for n in range(count):
        info = FrameInfo(source="test", index=n, time=n / 25, width=width, height=height)
        yield flat_frame(width, height, 16 + 4 * (n % 50), info=info)


def numbers_in(path):
    with av.open(str(path)) as container:
        pictures = container.decode(video=0)
        return [round((p.to_ndarray()[: p.height].mean() - 16) / 4) for p in pictures]


@pytest.mark.parametrize(
    ("name", "size"), [("a.mp4", (1920, 1080)), ("a.mkv", (640, 360)), ("a.webm", (160, 90))]
)
async def test_an_error_leaves_all_the_frames_before_it(
    tmp_path,
    name,
    size,
):
    frames = Source(then_failing(numbered_frames(70, *size)))
    with pytest.raises(Boom):
        await (frames | VideoSink(tmp_path / name)).run()
    assert numbers_in(tmp_path / f"{name}.partial") == [n % 50 for n in range(70)]


# The last append and the flush each take longer than a call may that reports no progress.
PROGRAM = """
import asyncio, signal, sys, time, trio
from stages import VideoSink
from stages.media.write._video_encoder import VideoEncoder
from streamkit import Source
from tests.stages.sinks.test_video_after_a_stop import numbered_frames
from tests.support.parts import then_silent

signal.signal(signal.SIGINT, signal.default_int_handler)
encode, flush = VideoEncoder.encode, VideoEncoder.flush

def slow_encode(encoder, still, *when):
    if still.info.index == 29:
        print("ready", flush=True)
        time.sleep(1.2)
    return encode(encoder, still, *when)

def slow_flush(encoder):
    time.sleep(1.2)
    return flush(encoder)

VideoEncoder.encode, VideoEncoder.flush = slow_encode, slow_flush
pipeline = Source(then_silent(numbered_frames(30, 64, 48))) | VideoSink(sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize(
    "main",
    [
        "asyncio.run(pipeline.run())",
        "trio.run(pipeline.run)",
        "with pipeline.open_blocking() as run: list(run)",
    ],
)
def test_ctrl_c_waits_for_the_running_append_and_the_flush(tmp_path, main):
    command = [sys.executable, "-c", PROGRAM + main, tmp_path / "a.mp4"]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert (child.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    assert "daemon thread" not in errors
    assert numbers_in(tmp_path / "a.mp4.partial") == list(range(30))
