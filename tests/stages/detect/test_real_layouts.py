"""`Detect` on real exports, against their own libraries' reading of the same outputs.

`scripts/export_detectors.py` makes the folder that the variable DETECTORS names.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime  # noqa: F401 (its first import starts a thread)
import pytest

from stages import Detect, FrameInfo, Infer, TensorBatch
from streamkit import Source, Unbatch

FOLDER = os.environ.get("DETECTORS")
MODELS = sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else []
NAMESAKES = {"yolov5n": "yolov5", "yolov10n": "yolov10", "rtdetr": "yolov10", "yolo": "yolov8"}


@pytest.mark.skipif(not MODELS, reason="DETECTORS names no folder of exports")
@pytest.mark.parametrize("model", MODELS, ids=[path.stem for path in MODELS])
async def test_with_no_style_and_with_a_namesake(model):
    with np.load(model.with_suffix(".npz")) as file:
        theirs = dict(file)
    height, width = theirs["picture"].shape[:2]
    labels = list("abcde") if "classes" in theirs else None
    boxes = theirs["boxes"].clip(0, [width, height] * 2)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    theirs = {name: theirs[name][inside] for name in theirs.keys() - {"picture", "classes"}} | {
        "picture": theirs["picture"]
    }
    assert inside.sum() >= 3
    # A random network makes much of its input's last bits, so those are as its library has them.
    pixels = theirs["picture"].transpose(2, 0, 1)[None].astype(np.float32) / 255
    batch = TensorBatch(pixels, [FrameInfo(source="a", width=width, height=height)], layout="nchw")
    namesake = next((style for name, style in NAMESAKES.items() if name in model.stem), None)
    for style in {None, namesake}:
        detect = Detect(style, threshold=0.01, labels=labels)
        (ours,) = await (Source([batch]) | Infer(model) | detect | Unbatch()).collect()
        # Scores may tie, so each of their objects is looked for among ours.
        apart = abs(boxes[inside][:, None] - ours.boxes).max(axis=2)
        apart += 100 * abs(theirs["scores"][:, None] - ours.scores)
        apart += theirs["class_ids"][:, None] != ours.class_ids
        assert apart.min(axis=1).max() < 0.3
        rows = apart.argmin(axis=1)
        likelier = np.flatnonzero(ours.scores > theirs["scores"].min() + 1e-3)
        # Ultralytics leaves out an object whose mask is empty.
        assert set(likelier) <= set(rows) or "masks" in theirs
        for name in ("corners", "keypoints", "masks"):
            assert (getattr(ours, name) is not None) == (name in theirs)
        if "corners" in theirs:
            apart = ours.corners[rows][:, :, None] - theirs["corners"][:, None]
            assert abs(apart).sum(axis=3).min(axis=2).max() < 0.3
        if "keypoints" in theirs:
            points = (
                each.clip(0, [width, height, 1])
                for each in (ours.keypoints[rows], theirs["keypoints"])
            )
            assert np.allclose(*points, atol=0.05)
        if "masks" in theirs:
            # Ultralytics cuts a mask to its box before it enlarges it, so the edges differ.
            cores = np.zeros(theirs["masks"].shape, bool)
            for core, box in zip(cores, ours.boxes[rows], strict=True):
                left, top, right, bottom = np.add(box, [4, 4, -4, -4]).astype(int).clip(0)
                core[top:bottom, left:right] = True
            masks, expected = ours.masks[rows] & cores, (theirs["masks"] > 0) & cores
            assert (masks & expected).sum() > 0.98 * (masks | expected).sum() > 0
