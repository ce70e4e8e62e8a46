"""What the tests of sources share."""

import contextlib
import traceback

import av
import numpy as np
import pytest

from stages import Decode, DecodeError
from stages.media.io._access import Access
from stages.media.io._input import Input
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource
from tests.support.clips import digest, read_plainly
from tests.support.media import ffmpeg
from tests.support.servers import PASSWORD

GOP = 10


async def digests(source, **keywords):
    return [digest(frame) for frame in await Decode(source, **keywords).collect()]


def expected(path):
    return [frame.digest for frame in read_plainly(path, 25)]


async def refusal(source, **keywords):
    """Return the message of the error, having checked that no part of it has the password."""
    with pytest.raises(DecodeError) as caught:
        await Decode(source, **keywords).run()
    told = "".join(traceback.format_exception(caught.value)) + repr(caught.value.__cause__)
    assert PASSWORD not in told
    return str(caught.value)


def write_noise(path, frames, seed=0, **muxer):
    """Each frame takes about 40 kB, and its size does not depend on `seed` in a Y4M file."""
    random = np.random.default_rng(seed)
    with av.open(str(path), "w", container_options=muxer) as container:
        if path.suffix == ".y4m":
            stream = container.add_stream("rawvideo", rate=25)
        else:
            options = {"preset": "ultrafast", "qp": "1", "g": str(GOP), "sc_threshold": "0"}
            stream = container.add_stream("libx264", rate=25, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 192, 128, "yuv420p"
        for _ in range(frames):
            planes = random.integers(0, 256, (192, 192), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode())
    return path


def write_hls(folder, clip, *options):
    folder.mkdir(exist_ok=True)
    cutting = ["-hls_time", 0.4, "-hls_playlist_type", "vod"]
    ffmpeg("-i", clip, "-c", "copy", *cutting, *options, folder / "a.m3u8")
    return folder / "a.m3u8"


def access_to(source, stopping=lambda: False, **keywords):
    options = OpenOptions.checked("VideoReader", **keywords)
    return contextlib.closing(Access(GivenSource("VideoReader", source), options, stopping))


def opened(access):
    return contextlib.closing(Input(access, {}))


def packets(container):
    return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def stored_packets(path):
    with av.open(str(path)) as container:
        return packets(container)


def gop_at(container, frame):
    """Seek to `frame`, and return the packets of its GOP."""
    stream = container.streams.video[0]
    container.seek(frame * stream.time_base.denominator // 25, stream=stream)
    demuxed = container.demux(stream)
    return [bytes(next(demuxed)) for _ in range(GOP)]
