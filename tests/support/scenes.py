"""A still scene with a sensor's noise, through which a bright square passes now and then."""

import itertools

import av
import numpy as np

from stages import is_moving
from tests.support.clips import CODINGS


def scene(n, size, events, seed=0):
    """Return frame n's luma. `events` are the ranges of frames in which the square is seen."""
    width, height = size
    still = np.random.default_rng(seed).integers(60, 120, (height // 8 + 1, width // 8 + 1))
    luma = still.repeat(8, 0).repeat(8, 1)[:height, :width]
    luma = luma + np.random.default_rng([seed, n]).integers(-3, 4, luma.shape)
    for event in events:
        if n in event:
            side = height // 4
            left = (n - event.start) * (width - side) // len(event)
            luma[side : 2 * side, left : left + side] = 230
    return luma.astype(np.uint8)


def write_scene(path, frames, events, size=(96, 64), rate=25, seed=0):
    """Write it in the coding that its name has in CODINGS."""
    codec, options = CODINGS[path.name]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *size, "yuv420p"
        grey = np.full((size[1] // 2, size[0]), 128, np.uint8)
        for n in range(frames):
            planes = np.concatenate([scene(n, size, events, seed), grey])
            picture = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            picture.pts = n
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def events_in(frames):
    """Return the first and the last index of each run of moving frames."""
    runs = [list(run) for moves, run in itertools.groupby(frames, is_moving) if moves]
    return [(run[0].info.index, run[-1].info.index) for run in runs]
