"""Classify a video's frames, and write the likeliest labels as JSON Lines."""

import argparse
from pathlib import Path

import anyio
import numpy as np
from export_model import labels_of, model_folder, plain_errors

from stages import Decode, Infer, JsonLinesSink, preprocessing
from streamkit import Map, Trace


def classifier(folder, **batching):
    """Return the stages from frames to lists of {"frame": its info, "labels": the top three}."""
    names = labels_of(folder)

    def top_three(batch):
        logits = batch.outputs["logits"]
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
        return [
            {
                "frame": info,
                "labels": [
                    {"label": names[n], "score": round(float(row[n]), 4)}
                    for n in np.argsort(-row)[:3]
                ],
            }
            for info, row in zip(batch.infos, scores, strict=True)
        ]

    return preprocessing(folder, **batching) | Infer(folder / "model.onnx") | Map(top_three)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("labels.jsonl"))
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--fps", type=float, help="sample at this rate")
    parser.add_argument(
        "--report", type=Path, help="write an HTML report here, and a trace beside it"
    )
    args = parser.parse_args()

    with plain_errors():
        pipeline = Decode(args.video, fps=args.fps) | classifier(
            model_folder(args.model), batch_size=8
        )
        pipeline |= JsonLinesSink(args.output, overwrite=args.overwrite)
        trace = Trace() if args.report else None
        print(anyio.run(lambda: pipeline.run(trace=trace, progress=True)))
        if trace is not None:
            trace.save_report(args.report)
            trace.save(args.report.with_suffix(".trace.json"))


if __name__ == "__main__":
    main()
