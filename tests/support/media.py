"""Frames and clips that the tests make, and the real videos that they can borrow."""

import os
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from stages import Frame, FrameInfo, TensorBatch
from tests.support import ROOT

MEDIA = Path(os.environ.get("STREAMKIT_MEDIA", ROOT.parent / "shared" / "media"))
ASKED_FOR = []  # the real videos that the running test has asked for


def real_video(name):
    ASKED_FOR.append(name)
    if not (MEDIA / name).exists():
        pytest.skip("the sample videos are absent; STREAMKIT_MEDIA names their folder")
    return MEDIA / name


def ffmpeg(*arguments):
    if shutil.which("ffmpeg") is None:
        pytest.skip("the ffmpeg program is not installed")
    return subprocess.check_output(["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)])


def noise(random, rows, columns, padding=0):
    """The last row has no padding, so that a sanitizer sees a read past its end."""
    flat = random.integers(0, 256, rows * (columns + padding) - padding, np.uint8)
    return np.ndarray((rows, columns), np.uint8, flat, strides=(columns + padding, 1))


def noise_frame(width, height, seed=0, padding=0, **keywords):
    random = np.random.default_rng(seed)
    y = noise(random, height, width, padding)
    return Frame(y, noise(random, (height + 1) // 2, width + width % 2, padding), **keywords)


def flat_frame(width, height, y, u=128, v=128, **keywords):
    uv = np.tile(np.array([u, v], np.uint8), ((height + 1) // 2, (width + 1) // 2))
    return Frame(np.full((height, width), y, np.uint8), uv, **keywords)


def tensors(array, source="test", **keywords):
    infos = [FrameInfo(source=source, index=n, width=1, height=1) for n in range(len(array))]
    return TensorBatch(array, infos, **keywords)


def write_clip(path, frames=20, size=(64, 48), rate=10, times=None, codec="libx264", **options):
    """Write a clip whose frame n has luma 16 + 4 * (n % 50). `times` are in milliseconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options={"bf": "2", "g": "12", **options})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *size, "yuv420p"
        if times is not None:
            encoder.time_base = Fraction(1, 1000)
        for n in range(frames if times is None else len(times)):
            planes = np.full((size[1] * 3 // 2, size[0]), 128, np.uint8)
            planes[: size[1]] = 16 + 4 * (n % 50)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.pts = n if times is None else times[n]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def number_of(frame):
    return round((frame.y.mean() - 16) / 4)


def write_colours(path, colours, size=(96, 48), rate=10):
    """Write a clip with a flat frame for each (red, green, blue)."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, width=size[0], height=size[1])
        for colour in colours:
            picture = np.full((*size[::-1], 3), colour, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path
