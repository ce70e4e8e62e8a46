"""The agent example, between aiortc's own tracks. No connection is made."""

import asyncio
import subprocess
import sys
import threading

import av
import numpy as np
import pytest
from aiortc import AudioStreamTrack, VideoStreamTrack
from webrtc_agent import Agent

from tests.support import ROOT
from tests.support.media import ffmpeg
from tests.support.parts import Boom

pytestmark = pytest.mark.slow


class Counting(VideoStreamTrack):
    count = 0

    async def recv(self):
        self.count += 1
        picture = av.VideoFrame.from_ndarray(np.full((96, 64), 128, np.uint8), "yuv420p")
        picture.pts, picture.time_base = await self.next_timestamp()
        return picture


class Loud(AudioStreamTrack):
    async def recv(self):
        piece = await super().recv()
        piece.planes[0].update(np.full(piece.samples, 8192, np.int16).tobytes())
        return piece


def test_the_video_goes_on_while_the_model_thinks_and_the_model_then_gets_the_newest():
    seen, may_answer = [], threading.Semaphore(0)

    def model(batch, sound):
        seen.append((round(batch.infos[0].time * 30), sound[-1]))
        may_answer.acquire()
        if len(seen) > 1:
            raise Boom
        return 0.5

    async def main():
        async with Agent(Counting(), Loud(), model).running() as agent:
            pictures = [await agent.recv() for _ in range(15)]
            assert [each.pts for each in pictures] == list(range(0, 45_000, 3000))
            assert (len(seen), pictures[-1].to_ndarray().max()) == (1, 128)
            may_answer.release()
            while len(seen) < 2:
                await asyncio.sleep(0.01)
            assert seen[1] == (14, pytest.approx(0.25, abs=0.01))
            luma = (await agent.recv()).to_ndarray()[:64]
            assert np.argwhere(luma == 235).max(axis=0).tolist() == [3, 31]
            may_answer.release()
            while True:
                await agent.recv()

    with pytest.raises(Boom):
        asyncio.run(main())


def test_as_a_program(tmp_path):
    inputs = "-f lavfi -i color=gray:s=64x64:d=2 -f lavfi -i sine=d=2"
    ffmpeg(*inputs.split(), tmp_path / "in.mp4")
    command = [sys.executable, ROOT / "examples/webrtc_agent.py", "in.mp4", "out.mp4"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    gray = ffmpeg("-i", tmp_path / "out.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-")
    corners = np.frombuffer(gray, np.uint8).reshape(-1, 64 * 64)[:, 65]
    assert (len(corners) >= 49, corners[0] < 140, corners[-1] > 230) == (True, True, True)
