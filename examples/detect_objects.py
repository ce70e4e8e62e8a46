"""Detect objects with DETR, and write a video with the boxes drawn on the original frames."""

import argparse
import json
import sys
from pathlib import Path

import anyio
from export_model import labels_of, model_folder, plain_errors
from PIL import Image

from stages import Decode, Detect, Infer, VideoSink, preprocessing
from streamkit import Map, Unbatch

# These score their classes with a softmax. The later models of the family use sigmoids.
SOFTMAX_MODELS = ("detr", "table-transformer")


def detector(folder, size, threshold, classes=None, **batching):
    """Return the stages from frames to the `Detections` of each, for an exported model."""
    kind = json.loads((folder / "config.json").read_bytes()).get("model_type", "detr")
    style = "detr" if kind in SOFTMAX_MODELS else "rt-detr"
    # RT-DETR's processor fixes the size itself.
    size = None if kind.startswith(("rt_detr", "d_fine")) else size
    return (
        preprocessing(folder, size=size, **batching)
        | Infer(folder / "model.onnx")
        | Detect(style, labels=labels_of(folder), threshold=threshold, classes=classes)
        | Unbatch()
    )


def new_tracker():
    """Return a tracker for one camera. It looks for a lost object for five seconds."""
    try:
        from trackers import ByteTrackTracker
    except ImportError as error:
        sys.exit(f"error: tracking needs the extra 'track' ({error})")
    return ByteTrackTracker(lost_track_buffer=150)  # The unit is a thirtieth of a second.


def annotated(image, boxes, labels):
    """Draw `boxes`, which are supervision's, on a Pillow image."""
    import supervision as sv  # Importing it takes seconds, which --help need not wait for.

    line = max(2, image.height // 300)
    writer = sv.LabelAnnotator(
        sv.Color.BLACK, text_scale=line / 3, text_padding=line, smart_position=True
    )
    if labels is not None:  # They go first, so that they hide no box.
        image = writer.annotate(image, boxes, labels)
    return sv.BoxAnnotator(sv.Color.from_hex("#00ff00"), line).annotate(image, boxes)


def draw(found):
    frame, pairs = found.info.frame, zip(found.labels, found.scores, strict=True)
    labels = [f"{label} {score:.0%}" for label, score in pairs]
    image = Image.fromarray(frame.to_rgb())
    return frame.with_rgb(annotated(image, found.to_supervision(), labels))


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
        pipeline = (
            Decode(args.video, fps=args.fps, keep_frame=True)
            | detector(model_folder(args.model), args.size, args.threshold)
            | Map(draw).configure(name="draw")
            | VideoSink(args.output, overwrite=args.overwrite)
        )
        print(anyio.run(lambda: pipeline.run(progress=True)))


if __name__ == "__main__":
    main()
