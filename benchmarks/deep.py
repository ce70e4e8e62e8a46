"""A 10-bit HLG HEVC clip to 224x224 tensors: against PyAV, and with and without tone mapping."""

import argparse
import asyncio
import itertools
import statistics
import tempfile
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from harness import machine, race, ratio, verdict

from stages import Decode, Format, Resize, kernels
from stages.transform import _tone_map

SIDE, BATCH = 224, 32
LEAST_LEAD, MOST_ADDED = 1.3, 0.15
HLG_TAGS = {"color_primaries": "bt2020", "color_trc": "arib-std-b67", "colorspace": "bt2020nc"}


def transcode(video, clip, frames, bit_rate):
    """Write the start of `video` as 10-bit HEVC. It is only tagged as HLG, which costs the same."""
    with av.open(video) as source, av.open(clip, "w") as target:
        given = source.streams.video[0]
        options = {"preset": "fast", "x265-params": "log-level=error:keyint=30", **HLG_TAGS}
        stream = target.add_stream("libx265", 30, options, bit_rate=bit_rate)
        stream.width, stream.height, stream.pix_fmt = given.width, given.height, "yuv420p10le"
        for n, picture in enumerate(itertools.islice(source.decode(given), frames)):
            deep = picture.reformat(format="yuv420p10le")
            deep.pts, deep.time_base, deep.pict_type = n, 1 / stream.codec_context.framerate, 0
            target.mux(stream.encode(deep))
        target.mux(stream.encode())


def ours(clip, tone_map):
    async def count():
        prepare = Resize(SIDE, SIDE, batch_size=BATCH) | Format(layout="nchw")
        async with (Decode(clip, tone_map=tone_map) | prepare).open() as run:
            return sum([len(batch) async for batch in run])

    _tone_map._curves.cache_clear()  # Each round pays for building the tables.
    frames = asyncio.run(count())
    if _tone_map._curves.cache_info().currsize != tone_map:
        raise SystemExit(f"tone_map={tone_map} was not followed")
    return frames


def with_pyav(clip):
    batch, scaler, count = np.empty((BATCH, 3, SIDE, SIDE), np.float32), VideoReformatter(), 0
    with av.open(clip) as container:
        container.streams.video[0].thread_type = "AUTO"
        for count, picture in enumerate(container.decode(video=0), 1):
            rgb = scaler.reformat(picture, SIDE, SIDE, "rgb24", threads=1).to_ndarray()
            np.multiply(rgb.transpose(2, 0, 1), np.float32(1 / 255), out=batch[count % BATCH])
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="a 1080p file to transcode")
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--bit-rate", type=int, default=8_000_000, help="in bits a second")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--clip", type=Path, help="where to keep the clip; reused if it exists")
    args = parser.parse_args()
    print(f"{machine()}, PyAV {av.__version__}, kernels {kernels.implementations()}")
    with tempfile.TemporaryDirectory() as folder:
        clip = args.clip or Path(folder, "hlg.mp4")
        if not clip.exists():
            transcode(args.video, clip, args.frames, args.bit_rate)
        contestants = {
            "streamkit": lambda: ours(clip, False),
            "streamkit, tone_map=True": lambda: ours(clip, True),
            "PyAV with libswscale": lambda: with_pyav(clip),
        }
        rates = race(contestants, args.rounds)
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.0f} frames a second")
    plain, mapped, pyav = rates.values()
    lead, text = ratio(plain, pyav)
    print(f"{text} times as fast as PyAV; at least {LEAST_LEAD}: {verdict(lead >= LEAST_LEAD)}")
    cost, text = ratio(plain, mapped)
    most = 1 + MOST_ADDED
    print(f"tone mapping takes {text} times as long; at most {most}: {verdict(cost <= most)}")


if __name__ == "__main__":
    main()
