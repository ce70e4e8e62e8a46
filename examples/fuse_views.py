"""Fuse two views with Concat on the FPGA-like device, and classify them together.

The device checks the stages against its rules and counts the copies. The model runs on the host,
on each view's three lanes of the fused tensor, and their logits are averaged.
"""

import argparse
from pathlib import Path

import anyio
import onnxruntime
from export_model import labels_of, model_folder, plain_errors

from stages import Concat, Decode, Infer, JsonLinesSink, preprocessing
from streamkit import Device, Map, Zip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs=2, metavar="VIDEO")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("fused.jsonl"))
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--fps", type=float, default=2, help="sample at this rate")
    parser.add_argument("--size", type=int, help="for a model that does not fix its own")
    args = parser.parse_args()

    with plain_errors():
        folder = model_folder(args.model)
        names = labels_of(folder)
        session = onnxruntime.InferenceSession(folder / "model.onnx")

        def both_views(fused):  # NHWC, with 16 lanes of which 6 hold data
            views = (fused[..., n : n + 3].transpose(0, 3, 1, 2).astype("float32") for n in (0, 3))
            return sum(session.run(None, {session.get_inputs()[0].name: v})[0] for v in views) / 2

        def label(batch):
            return [
                {"views": [r.info, *r.info.others], "label": names[r.outputs["output"].argmax()]}
                for r in batch
            ]

        size = args.size and (args.size, args.size)
        prepare = preprocessing(folder, batch_size=4, size=size, dtype="float16", layout="nhwc")
        views = (Decode(video, fps=args.fps) | prepare for video in args.videos)
        pipeline = Zip(*views, by="time", tolerance=0.5 / args.fps) | Concat(align="fpga")
        pipeline |= Infer(both_views, input_shape=(None, None, None, 16)) | Map(label)
        pipeline |= JsonLinesSink(args.output, overwrite=args.overwrite)
        device = Device("fpga")
        print(anyio.run(pipeline.run, device))
        print(device.stats())


if __name__ == "__main__":
    main()
