"""A few videos, and what a local pipeline makes of them."""

import zlib

import anyio
import numpy as np

from stages import Decode, Format, Resize
from streamkit import Merge
from tests.support.clips import write_moving

PREPARE = Resize(32, 24, batch_size=8) | Format(layout="nchw")


def write_corpus(folder):
    lengths = {"h264.mp4": 100, "hevc-open.mkv": 37, "mpeg2.ts": 60, "vp9.webm": 9, "wmv.asf": 30}
    return [str(write_moving(folder / name, frames)) for name, frames in lengths.items()]


def summary(rows, column="array"):
    """Return the rows in a form that compares, repeats and all."""
    return sorted(
        (row["source"], int(row["index"]), float(row["time"]), checksum(row[column]))
        for row in rows
    )


def checksum(values):
    array = np.asarray(values)
    return array.shape, array.dtype.name, zlib.crc32(array.tobytes())


def local_summary(videos, stages=PREPARE, output=None):
    sources = [video if isinstance(video, Decode) else Decode(video) for video in videos]
    return sorted(
        (info.source, info.index, info.time, checksum(row))
        for batch in anyio.run((Merge(*sources) | stages).collect)
        for info, row in zip(
            batch.infos, batch.outputs[output] if output else batch.array, strict=True
        )
    )
