"""The kernels against libswscale and memcpy, and what the inexact settings cost and lose."""

import argparse
import asyncio
import functools
import itertools
import statistics

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from harness import machine, race, ratio
from PIL import Image

from stages import Decode, Format, Resize, kernels
from stages.items._frame_run import FrameRun
from stages.kernels._concat import concat_channels
from stages.kernels._format import FormatJob, format_planes
from stages.kernels._resize import resize_planes
from stages.transform._formatting import colour_table
from stages.transform._renderer import Renderer
from stages.transform._resizing import prepare_batch
from stages.transform._specs import FormatSpec, RenderSpec, ResizeSpec
from streamkit import Source, Take

BATCH = 8


def repeated(work, times=20):
    def run():
        for _ in range(times):
            work()
        return times * BATCH

    return run


def milliseconds(rates):
    return f"{1000 / statistics.median(rates):.3f} ms"


def pictures_of(video, count):
    with av.open(video) as container:
        return list(itertools.islice(container.decode(video=0), count))


def our_resize(frames, **keywords):
    spec = ResizeSpec(224, 224, **keywords)
    y, uv = (np.empty((BATCH, *shape), np.uint8) for shape in ((224, 224), spec.chroma_shape))
    return lambda: resize_planes(prepare_batch(spec, frames, y, uv)), y, uv


def swscale(pictures, format_name, flags=Interpolation.BILINEAR):
    scale = functools.partial(VideoReformatter().reformat, interpolation=flags, threads=1)
    return lambda: [scale(picture, 224, 224, format_name) for picture in pictures]


def our_format(y, uv, layout, dtype, full_chroma=False):
    table = colour_table(FormatSpec(dtype=dtype), "bt601", "limited")
    shape = (3, *y.shape[1:]) if layout == "nchw" else (*y.shape[1:], 3)
    job = FormatJob(y, uv, [table] * BATCH, np.empty((BATCH, *shape), dtype), full_chroma)
    return functools.partial(format_planes, job, planar=layout == "nchw"), job.target


def report_resize(video, rounds):
    frames = asyncio.run((Decode(video) | Take(BATCH)).collect())
    pictures = pictures_of(video, BATCH)
    renderer, runs = (
        Renderer(RenderSpec(ResizeSpec(224, 224), None)),
        list(map(FrameRun.of, frames)),
    )

    # No resize can be faster than one look at every byte.
    planes = [np.frombuffer(plane, np.uint8) for picture in pictures for plane in picture.planes]
    contestants = {
        "streamkit": lambda: list(map(renderer.resize, runs)),
        "only reading the pictures": lambda: [plane.max() for plane in planes],
    }
    contestants |= {
        f"libswscale to {name}": swscale(pictures, name) for name in ("nv12", "yuv420p")
    }
    rates = race({name: repeated(work) for name, work in contestants.items()}, rounds)
    for name, values in rates.items():
        lead = ratio(rates["streamkit"], values)[1]
        print(f"resize to 224, {name}: {milliseconds(values)}; ours is {lead} times as fast")


def against_memcpy(name, work, target, rounds):
    copy = functools.partial(np.copyto, np.ones_like(target), np.ones_like(target))
    rates = race({"ours": repeated(work), "memcpy": repeated(copy)}, rounds)
    took = milliseconds(rates["ours"])
    print(f"{name}: {took}, {ratio(rates['memcpy'], rates['ours'])[1]} times a memcpy")


def report_format(video, rounds):
    noise = functools.partial(np.random.default_rng(0).integers, 0, 256, dtype=np.uint8)
    for side in (224, 640):
        y, uv = noise((BATCH, side, side)), noise((BATCH, side // 2, side))
        for dtype, layout in itertools.product(("float32", "float16", "uint8"), ("nchw", "nhwc")):
            against_memcpy(
                f"format {side} {dtype} {layout}", *our_format(y, uv, layout, dtype), rounds
            )
        for planar, lanes in [(True, 6), (False, 6), (False, 16)]:
            shapes = [
                (BATCH, n, side, side) if planar else (BATCH, side, side, n) for n in (3, 3, lanes)
            ]
            a, b, target = (np.ones(shape, np.float32) for shape in shapes)
            work = functools.partial(concat_channels, [(a, 3), (b, 3)], target, planar=planar)
            name = f"concat {side} float32 {'nchw' if planar else 'nhwc'}, {lanes} lanes"
            against_memcpy(name, work, target, rounds)


def psnr(ours, theirs):
    return 10 * np.log10(
        255**2 / np.mean((np.asarray(ours, float) - np.asarray(theirs, float)) ** 2)
    )


def report_accuracy(video, rounds):
    frames = asyncio.run((Decode(video) | Take(BATCH)).collect())
    pictures = pictures_of(video, BATCH)
    careful = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    full_size = (p.reformat(format="rgb24", interpolation=careful).to_image() for p in pictures)
    reference = [image.resize((224, 224), Image.Resampling.BILINEAR) for image in full_size]
    works, results = {}, {}
    for full in (False, True):
        resize, y, uv = our_resize(frames, full_chroma=full)
        convert, _ = our_format(y, uv, "nhwc", "uint8", full)
        name = f"full_chroma={full}"
        works[name] = lambda resize=resize, convert=convert: (resize(), convert())
        prepare = Resize(224, 224, batch_size=BATCH, full_chroma=full) | Format(dtype="uint8")
        results[name] = asyncio.run((Source(frames) | prepare).collect())[0].array
    for name, flags in {
        "libswscale": Interpolation.BILINEAR,
        "libswscale, careful": careful,
    }.items():
        works[name] = swscale(pictures, "rgb24", flags)
        results[name] = [picture.to_ndarray() for picture in works[name]()]
    for name, values in race(
        {name: repeated(work) for name, work in works.items()}, rounds
    ).items():
        print(f"{name}: {psnr(results[name], reference):.1f} dB, {milliseconds(values)}")


def report_deblocking(video, rounds):
    def tensors(deblock):
        prepare = Resize(224, 224, batch_size=BATCH) | Format(dtype="uint8")
        batches = asyncio.run((Decode(video, deblock=deblock) | prepare).collect())
        return np.concatenate([batch.array for batch in batches])

    rates = race({"exact": lambda: len(tensors(True)), "not": lambda: len(tensors(False))}, rounds)
    error, gain = psnr(tensors(False), tensors(True)), ratio(rates["not"], rates["exact"])[1]
    print(f"deblock=False: {error:.1f} dB at 224, and {gain} times as fast")


def main():
    reports = {
        "resize": report_resize,
        "format": report_format,
        "accuracy": report_accuracy,
        "deblocking": report_deblocking,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="a 1080p file")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=reports)
    args = parser.parse_args()
    print(f"{machine()}, kernels {kernels.implementations()}; times are for each frame")
    for name, report in reports.items():
        if args.only in (None, name):
            report(args.video, args.rounds)


if __name__ == "__main__":
    main()
