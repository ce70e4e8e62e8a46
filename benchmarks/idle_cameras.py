"""Eight mostly idle RTSP cameras: the CPU for decoding by motion, against decoding everything.

The cameras are paths of one mediamtx on loopback. Each shows a still scene with a sensor's noise,
in H.264 with a keyframe every two seconds, and in some of them a figure crosses it once. Only this
process's CPU is counted. It needs ffmpeg and mediamtx, and the repository's root on PYTHONPATH.
"""

import argparse
import asyncio
import itertools
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import machine, verdict

from stages import Decode, DecodePackets, Demux, Motion, is_moving
from streamkit import Merge
from tests.support.media import ffmpeg
from tests.support.servers import CameraServer

RATE, GOP, EVENT = 25, 2, 2.4  # The last two are in seconds.
LEAD_IN = 6  # The cameras are joined within this many seconds, and nothing moves meanwhile.
MUST, AIM = 3, 8


def write_scenes(folder, height):
    """Encode one still GOP, and two with an event that begins between their keyframes."""
    width = height * 16 // 9 // 2 * 2
    background = folder / "background.png"
    ffmpeg("-f", "lavfi", "-i", f"mandelbrot=s={width}x{height}", "-frames:v", 1, background)
    coding = ["-c:v", "libx264", "-preset", "veryfast", "-bf", 0, "-g", RATE * GOP]
    coding += ["-sc_threshold", 0, "-b:v", width * height * 2, "-pix_fmt", "yuv420p"]
    crossing = f"overlay=x='(t-0.7)/{EVENT}*(W-w)':y=H/3:enable='between(t,0.7,{0.7 + EVENT})'"
    figure = ["-f", "lavfi", "-i", f"color=white:s={height // 16 * 2}x{height // 6 * 2}:r={RATE}"]
    noise = "format=yuv420p,noise=c0s=5:c0f=t"
    still = ["-loop", 1, "-framerate", RATE, "-i", background]
    ffmpeg(*still, "-vf", noise, "-t", GOP, *coding, folder / "still.mp4")
    graph = ["-filter_complex", f"{crossing},{noise}"]
    ffmpeg(*still, *figure, *graph, "-t", 2 * GOP, *coding, folder / "event.mp4")


def write_camera(folder, number, events, seconds):
    """Join those into a camera's clip. The first `events` cameras have one each, in turn."""
    gops = (LEAD_IN + seconds) // GOP + 5
    before = LEAD_IN // GOP + number * max(0, seconds // GOP - 5) // events
    parts = ["still"] * before + ["event"] * (number < events) + ["still"] * (gops - before)
    (folder / "list.txt").write_text("".join(f"file {part}.mp4\n" for part in parts))
    ffmpeg("-f", "concat", "-i", folder / "list.txt", "-c", "copy", folder / f"{number}.mp4")
    return folder / f"{number}.mp4"


def everything(url, name):
    return Decode(url, name=name, reconnect=True, backlog=RATE) | Motion()


def by_motion(url, name):
    return Demux(url, name=name, reconnect=True) | DecodePackets(motion=Motion(), backlog=RATE)


async def watch(camera, urls, seconds):
    """Return the CPU seconds for each second, the frames that were lost, and the events.

    An event is its first frame's place in its GOP, and its number of frames. Neither depends on the
    keyframe at which the camera was joined.
    """
    marks = {name: [] for name in urls}

    async def consume():
        async for frame in run:
            marks[frame.info.source].append((is_moving(frame), frame.info.index))

    async with Merge(*(camera(url, name) for name, url in urls.items())).open() as run:
        consumer = asyncio.create_task(consume())
        await asyncio.sleep(LEAD_IN)
        cpu, started = time.process_time(), time.monotonic()
        await asyncio.sleep(seconds)
        load = (time.process_time() - cpu) / (time.monotonic() - started)
        await run.drain()
        await consumer
    events = {}
    for name, frames in marks.items():
        runs = [list(each) for moves, each in itertools.groupby(frames, lambda f: f[0]) if moves]
        events[name] = [(each[0][1] % (RATE * GOP), len(each)) for each in runs]
    return load, sum(stage.dropped + stage.failed for stage in run.stats().stages), events


def measure(camera, server, clips, seconds):
    urls = {f"camera {n}": server.url(f"{camera.__name__}{n}") for n in range(len(clips))}
    with ExitStack() as stack:
        for clip, url in zip(clips, urls.values(), strict=True):
            play = ["ffmpeg", "-v", "error", "-nostdin", "-re", "-i", clip, "-c", "copy"]
            send = ["-f", "rtsp", "-rtsp_transport", "tcp", url]
            stack.callback(stack.enter_context(subprocess.Popen([*play, *send])).kill)
        time.sleep(1)
        return asyncio.run(watch(camera, urls, seconds))


def are_same(ours, theirs):
    """Starts must be on the same frame. An end fades out, so it may differ by two frames."""
    return len(ours) == len(theirs) and all(
        a[0] == b[0] and abs(a[1] - b[1]) <= 2 for a, b in zip(ours, theirs, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--events", type=int, default=4, help="from 1 to the number of cameras")
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--seconds", type=int, default=60, help="for each way; at least 10")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_scenes(folder, args.height)
        clips = [write_camera(folder, n, args.events, args.seconds) for n in range(args.cameras)]
        with CameraServer(folder, folder / "still.mp4") as server:
            server.publisher.kill()
            results = [measure(way, server, clips, args.seconds) for way in (everything, by_motion)]
    print(f"{args.cameras} cameras, {args.height}p at {RATE} frames/s, for {args.seconds} s")
    for label, (load, lost, events) in zip(("everything", "by motion"), results, strict=True):
        print(f"{label:>10}: {load:.3f} cores, {lost} frames lost, events {[*events.values()]}")
    (full, _, expected), (idle, _, found) = results
    is_same = all(are_same(found[name], expected[name]) for name in expected)
    is_same &= sum(map(len, expected.values())) == args.events
    print(f"the same events: {verdict(is_same)}")
    print(
        f"{full / idle:.1f} times less CPU: must {MUST}, {verdict(full / idle >= MUST)}; "
        f"aim {AIM}, {verdict(full / idle >= AIM)}"
    )
    if not is_same:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
