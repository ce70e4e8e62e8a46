"""A few videos, and what a local pipeline makes of them."""

import json
import os
import socket
import subprocess
import sys
import zlib

import anyio
import numpy as np

from stages import Decode, Format, Resize
from streamkit import Merge
from tests.support import ROOT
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


def on_two_ranks(program, *arguments):
    """Run it as a launcher of torch's would. Return the lines of JSON that each rank prints."""
    from torch.distributed import TCPStore

    # The ranks meet at a store that the test holds, since their own would listen on every address.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", program, *arguments]
    ranks = [
        subprocess.Popen(
            command, cwd=ROOT, env=shared | {"RANK": n, "LOCAL_RANK": n}, stdout=subprocess.PIPE
        )
        for n in "01"
    ]
    try:
        printed = [rank.communicate(timeout=100)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [[json.loads(n) for n in lines if not n.startswith(b"[Gloo]")] for lines in printed]
