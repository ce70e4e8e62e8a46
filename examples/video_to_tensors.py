"""Decode, resize, format and concat video, and stream the tensors to a .npy file.

Two videos are joined frame by frame. One video is joined with its own centre crop. With none,
two short clips are generated.
"""

import argparse
import tempfile
from pathlib import Path

import anyio
import av
import numpy as np
from export_model import plain_errors

from stages import Concat, Decode, Format, NpySink, Resize, kernels
from streamkit import Fork, Zip


def build(videos, args):
    def prepare(fit):
        resize = Resize(args.size, args.size, batch_size=8, fit=fit)
        return resize | Format(
            dtype="float16", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
        )

    sources = [Decode(video, name=video.name, fps=args.fps) for video in videos]
    if len(sources) == 1:
        pairs = sources[0] | Fork(prepare("letterbox"), prepare("crop"))
    else:
        pairs = Zip(*(source | prepare("stretch") for source in sources))
    concat = Concat(align="fpga" if args.fpga else 1)
    return pairs | concat | NpySink(args.output, overwrite=args.overwrite)


def declared_frames(video):
    """A hint for the progress bar. If the file is bad, the pipeline will say why."""
    try:
        with av.open(f"file:{video}") as container:
            return container.streams.best("video").frames
    except (av.FFmpegError, AttributeError):
        return 0


def generate(path, shift):
    """Write six seconds of a moving colour pattern."""
    rows, columns = np.indices((360, 640))
    pattern = np.stack([columns, rows, columns ^ rows], axis=2).astype(np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=640, height=360, bit_rate=2_000_000)
        for n in range(150):
            picture = np.roll(pattern, 4 * n + shift, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, metavar="VIDEO")
    parser.add_argument("--output", type=Path, default=Path("out/tensors.npy"))
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--size", type=int, default=224, help="the tensors' width and height")
    parser.add_argument("--fps", type=float, help="sample at this rate")
    parser.add_argument("--fpga", action="store_true", help="pad the channels by the FPGA's rule")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        clips = {"left.mp4": 0, "right.mp4": 16}
        videos = args.videos or [generate(Path(folder, name), n) for name, n in clips.items()]
        total = 0 if args.fps else min(map(declared_frames, videos))
        with plain_errors():
            args.output.parent.mkdir(parents=True, exist_ok=True)
            stats = anyio.run(lambda: build(videos, args).run(progress=total or True))
    tensors = np.load(args.output, mmap_mode="r")
    print(stats)
    print(f"kernels: {kernels.implementations()}")
    print(f"wrote {args.output}: {tensors.dtype} {tensors.shape}")


if __name__ == "__main__":
    main()
