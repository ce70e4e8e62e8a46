"""On free-threaded Python, the decoders and the event loop really do run at the same moment."""

import sys

import anyio
import pytest

from stages import Decode
from streamkit import Device
from tests.support.clips import write_moving


@pytest.mark.skipif(getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is a GIL")
def test_many_decoders_of_short_gops_give_every_frame_in_order(tmp_path):
    clip = write_moving(tmp_path / "h264.mp4", 1200, (32, 32))
    for _ in range(30):
        frames = anyio.run(Decode(clip).collect, Device(threads=8))
        assert [frame.info.index for frame in frames] == list(range(1200))
