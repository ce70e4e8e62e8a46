"""Packets for the recording sinks, and what other programs read from their files."""

import functools
import itertools
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import av

from stages import Demux
from tests.support.media import ffmpeg

NOON = 1_772_366_400  # 2026-03-01 12:00:00 UTC


def write_video(path, seconds=4, size="64x48", sound="aac", video="libx264", more=()):
    """Write 10 different frames a second, with B-frames, and a keyframe each second."""
    inputs = ["-f", "lavfi", "-i", f"testsrc2=s={size}:r=10:d={seconds}"]
    if sound:
        rate = 48000 if sound == "libopus" else 8000
        inputs += ["-f", "lavfi", "-i", f"anoisesrc=r={rate}:d={seconds}:seed=1", "-c:a", sound]
    coding = ["-c:v", video, "-g", 10, "-threads", 1]
    if video == "libx264":
        coding += ["-bf", 2, "-b_strategy", 0, "-sc_threshold", 0]
    ffmpeg(*inputs, *coding, *more, path)
    return path


def packets_in(path, name="door", **keywords):
    """Return the packets, with wall times that count from `NOON`. This blocks."""
    with Demux(path, name=name, **keywords).open_blocking() as run:
        return [replace(packet, wall_time=NOON + packet.time) for packet in run]


@functools.cache
def sample(seconds=4, size="64x48", sound="aac", suffix=".mp4"):
    with tempfile.TemporaryDirectory() as folder:
        return tuple(packets_in(write_video(Path(folder, f"a{suffix}"), seconds, size, sound)))


def later(packets, seconds, **changes):
    return [
        replace(p, time=p.time + seconds, wall_time=p.wall_time + seconds, **changes)
        for p in packets
    ]


def data_of(packets, kind="video"):
    return [packet.data for packet in packets if packet.kind == kind]


def files_in(folder):
    return sorted(Path(folder).rglob("*.mp4"))


def stored(paths, kind="video"):
    """Return the bytes of each packet in these files, as PyAV reads them."""
    found = []
    for path in paths:
        with av.open(str(path)) as container:
            if streams := getattr(container.streams, kind):
                found += [bytes(packet) for packet in container.demux(streams[0]) if packet.size]
    return found


def stored_once(paths, kind):
    """A file stores again the last packets before it that a decoder needs. Leave those out."""
    found = []
    for path in paths:
        own = stored([path], kind)
        found += itertools.dropwhile(found[-16:].__contains__, own)
    return found


def shown(path):
    """Return the time and the pixels of each frame that a player shows."""
    with av.open(str(path)) as container:
        return [(round(f.time, 3), f.to_ndarray().tobytes()) for f in container.decode(video=0)]


def checksums(*paths):
    """Return each frame's checksum by the ffmpeg program, which must find no fault in the files."""
    sums = []
    for path in paths:
        command = ["ffmpeg", "-v", "error", "-nostdin", "-xerror", "-i", path, "-map", "0"]
        command += ["-fps_mode", "passthrough", "-autoscale", "0", "-f", "framecrc", "-"]
        result = subprocess.run(command, capture_output=True, text=True)
        # H.264 that starts at an open GOP speaks of pictures before that, and needs none of them.
        faults = [line for line in result.stderr.splitlines() if "mmco: unref short" not in line]
        assert (result.returncode, faults) == (0, []), result.stderr
        lines = [line.split(",") for line in result.stdout.splitlines() if line.startswith("0,")]
        sums += [line[5].strip() for line in lines]
    return sums


def ffprobe(path):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_packets", path]
    return json.loads(subprocess.check_output(command))


async def events_of(pipeline):
    """Run it, and return its last stage's statistics and the messages of each kind of event."""
    events = {}
    async with pipeline.open() as run:
        async for event in run.events():
            events.setdefault(event.kind, []).append(event.message)
        await run.wait()
    return run.stats().stages[-1], events
