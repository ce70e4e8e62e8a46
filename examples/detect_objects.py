"""Detect objects with DETR, and write a video with the boxes drawn on the original frames."""

import argparse
import functools
from pathlib import Path

import anyio
import numpy as np
from export_model import labels_of, model_folder, plain_errors
from PIL import Image, ImageDraw

from stages import Decode, Infer, VideoSink, preprocessing
from streamkit import Map, Unbatch


def draw(result, names, size, threshold):
    logits, frame = result.outputs["logits"], result.info.frame
    scores = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores = (scores / scores.sum(axis=1, keepdims=True))[:, :-1]  # the last class is "nothing"
    # DETR gives each box's centre and size, as shares of its input.
    centres, sizes = np.split(result.outputs["pred_boxes"] * [*size, *size], 2, axis=1)
    boxes = result.info.geometry.to_source(np.hstack([centres - sizes / 2, centres + sizes / 2]))
    image = Image.fromarray(frame.to_rgb())
    pen, line = ImageDraw.Draw(image), max(2, frame.height // 300)
    for box, row in zip(boxes.tolist(), scores, strict=True):
        if row.max() >= threshold:
            text = f"{names.get(row.argmax(), row.argmax())} {row.max():.0%}"
            pen.rectangle(box, outline="lime", width=line)
            pen.text((box[0] + 2 * line, box[1] + line), text, "lime", font_size=7 * line)
    return frame.with_rgb(image)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("boxes.mp4"))
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--fps", type=float, help="sample at this rate")
    parser.add_argument("--size", type=int, nargs=2, default=(1333, 750), metavar=("W", "H"))
    parser.add_argument("--threshold", type=float, default=0.8)
    args = parser.parse_args()

    with plain_errors():
        folder = model_folder(args.model)
        how = {"names": labels_of(folder), "size": args.size, "threshold": args.threshold}
        pipeline = (
            Decode(args.video, fps=args.fps, keep_frame=True)
            | preprocessing(folder, size=args.size)
            | Infer(folder / "model.onnx")
            | Unbatch()
            | Map(functools.partial(draw, **how)).configure(name="draw")
            | VideoSink(args.output, overwrite=args.overwrite)
        )
        print(anyio.run(lambda: pipeline.run(progress=True)))


if __name__ == "__main__":
    main()
