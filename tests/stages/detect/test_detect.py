"""`Detect`, against plain float64 loops and against objects that are painted on frames."""

import json
import math
import pickle
import sys

import anyio
import numpy as np
import pytest

from stages import (
    Detect,
    Format,
    Frame,
    FrameInfo,
    Geometry,
    Infer,
    JsonLinesSink,
    ModelError,
    Resize,
    Result,
    Tile,
)
from stages.detect import _stage
from streamkit import ArgumentError, InputError, Map, Merge, Source, Unbatch

STYLES = ["detr", "rt-detr", "yolov5", "yolov8", "yolov10"]
# A frame of 200x100, letterboxed to 64x48.
INFO = FrameInfo(source="a", width=200, height=100, geometry=Geometry(0.32, 0.32, 0, 8))


async def detect(outputs, style, info=INFO, **keywords):
    stage = Detect(style, size=(64, 48), **keywords)
    (found,) = await (Source([Result(outputs, info)]) | stage).collect()
    return found


def random_outputs(style, seed, count=60):
    random = np.random.default_rng(seed)
    centred = np.hstack([random.random((count, 2)), random.uniform(0.05, 0.6, (count, 2))])
    pixels, scores = centred * (64, 48, 64, 48), random.random((count, 4))
    if "detr" in style:
        outputs = {"logits": random.normal(-1, 3, (count, 4)), "pred_boxes": centred}
    elif style == "yolov10":
        corners = [corners_of(*box) for box in pixels]
        outputs = {"output": np.c_[corners, scores[:, 0], random.integers(0, 3, count)]}
    else:
        rows = np.hstack([pixels, scores])
        outputs = {"output": rows if style == "yolov5" else rows.T}
    return {name: array.astype(np.float32) for name, array in outputs.items()}


def corners_of(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def plain_candidates(style, outputs):
    """Return (score, class, box on the input) for each candidate."""
    if "detr" in style:
        found = []
        for logits, (x, y, w, h) in zip(*(a.tolist() for a in outputs.values()), strict=True):
            box = corners_of(64 * x, 48 * y, 64 * w, 48 * h)
            if style == "detr":
                total = sum(map(math.exp, logits))
                found.append(max((math.exp(v) / total, n, box) for n, v in enumerate(logits[:-1])))
            else:
                found += [(1 / (1 + math.exp(-v)), n, box) for n, v in enumerate(logits)]
        return sorted(found, reverse=True)[: len(outputs["logits"])]
    rows = (outputs["output"].T if style == "yolov8" else outputs["output"]).tolist()
    if style == "yolov10":
        return [(row[4], int(row[5]), row[:4]) for row in rows]
    if style == "yolov5":
        rows = [row[:4] + [row[4] * score for score in row[5:]] for row in rows]
    return [max((v, n, corners_of(*row[:4])) for n, v in enumerate(row[4:])) for row in rows]


def plain_iou(a, b):
    width, height = (max(0, min(a[n + 2], b[n + 2]) - max(a[n], b[n])) for n in (0, 1))
    both = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (both - width * height)


def plain_detections(style, outputs, threshold=0.5, iou=0.45, classes=range(9), limit=300):
    kept = []
    for score, number, box in sorted(plain_candidates(style, outputs), reverse=True):
        left, right = (min(max(x / 0.32, 0), 200) for x in box[::2])
        top, bottom = (min(max((y - 8) / 0.32, 0), 100) for y in box[1::2])
        is_duplicate = style in ("yolov5", "yolov8") and any(
            number == other[1] and plain_iou(box, other[2]) > iou for other in kept
        )
        if score > threshold and number in classes and top < bottom and not is_duplicate:
            kept.append((score, number, box, [left, top, right, bottom]))
    return kept[:limit]


@pytest.mark.parametrize("style", STYLES)
async def test_each_style_agrees_with_plain_loops(style):
    cases = [{}, {"threshold": 0, "iou": 0.1}, {"classes": [0, 2]}, {"limit": 3}, {"iou": 1}]
    for seed, keywords in enumerate(cases * 2):
        outputs = random_outputs(style, seed)
        found = await detect(outputs, style, **keywords)
        scores, numbers, _, boxes = zip(*plain_detections(style, outputs, **keywords), strict=True)
        assert found.class_ids.tolist() == list(numbers)
        np.testing.assert_allclose(found.scores, scores, atol=1e-6)
        np.testing.assert_allclose(found.boxes, boxes, atol=1e-4)


def painted(box, source="a"):
    y = np.full((120, 320), 16, np.uint8)
    y[box[1] : box[3], box[0] : box[2]] = 235
    info = FrameInfo(source=source, width=320, height=120)
    return Frame(y, np.full((60, 320), 128, np.uint8), info=info)


def finds_what_is_white(style):
    def model(array):
        height, width = array.shape[1:3]
        centred, scores = np.ones((len(array), 1, 4)), np.zeros((len(array), 1, 1))
        for n, picture in enumerate(array):
            if (ys_and_xs := np.argwhere(picture[..., 0] > 127)).size:
                low, high = ys_and_xs.min(0)[::-1], ys_and_xs.max(0)[::-1] + 1
                centred[n], scores[n] = [*(low + high) / 2, *(high - low)], 1
        if style == "yolov8":
            return np.concatenate([centred, scores], 2).transpose(0, 2, 1)
        logits = np.concatenate([18 * scores - 9, 0 * scores], 2)
        return {"logits": logits, "pred_boxes": centred / (width, height, width, height)}

    return Format(dtype="uint8") | Infer(model) | Detect(style) | Unbatch()


@pytest.mark.parametrize("style", ["detr", "yolov8"])
@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
async def test_a_painted_box_is_found_where_it_was_painted(style, fit):
    box = [130, 30, 190, 70]
    whole, cropped = painted(box), painted(box).crop((100, 10, 260, 110))
    resize = Resize(192, 160, fit=fit, batch_size=2)
    found = await (Source([whole, cropped]) | resize | finds_what_is_white(style)).collect()
    np.testing.assert_allclose([each.boxes for each in found], [[box], [box]], atol=1)


async def test_each_tile_gives_its_part_of_an_object_on_the_whole_frame():
    tiles = Source([painted([90, 30, 190, 70])]) | Tile(120, 120, overlap=20)
    found = await (tiles | Resize(60, 60, batch_size=3) | finds_what_is_white("detr")).collect()
    np.testing.assert_allclose(found[0].boxes, [[90, 30, 120, 70]], atol=1)
    np.testing.assert_allclose(found[1].boxes, [[100, 30, 190, 70]], atol=1)
    assert (len(found[2]), found[2].boxes.shape, found[2].labels) == (0, (0, 4), ())


async def test_a_batch_of_several_cameras_keeps_each_ones_boxes():
    cameras = [Source([painted([x, 0, x + 20, 20], str(x))] * 3) for x in (40, 80)]
    pipeline = Merge(*cameras) | Resize(320, 120, batch_size=4) | finds_what_is_white("yolov8")
    found = await (pipeline | Map(lambda d: (d.info.source, d.boxes[0, 0]))).collect()
    assert sorted(found) == [("40", 40)] * 3 + [("80", 80)] * 3


async def test_boxes_are_clipped_to_a_tile_and_put_in_order_after_a_mirror():
    outputs = {"output": np.array([[-9, 5, 10, 99, 0.9, 0]])}
    tile = FrameInfo(
        source="a", width=200, height=99, region=(50, 0, 114, 48), geometry=Geometry(1, 1, -50, 0)
    )
    assert (await detect(outputs, "yolov10", tile)).boxes.tolist() == [[50, 5, 60, 48]]
    mirrored = FrameInfo(source="a", width=64, height=48, geometry=Geometry(-1, 1, 64, 0))
    assert (await detect(outputs, "yolov10", mirrored)).boxes.tolist() == [[54, 5, 64, 48]]


THREE = {"output": np.array([[0, 8, 16, 16, 0.9 - n / 10, n] for n in range(3)])}


@pytest.mark.parametrize("labels", [["cat", "dog"], {1: "dog", 0: "cat"}, {"0": "cat", "1": "dog"}])
async def test_labels_and_classes(labels):
    assert (await detect(THREE, "yolov10", labels=labels)).labels == ("cat", "dog", "2")
    assert (await detect(THREE, "yolov10", labels=labels, classes="dog")).labels == ("dog",)
    found = await detect(THREE, "yolov10", labels=labels, classes=["cat", 2])
    assert found.labels == ("cat", "2")


async def test_detections_are_plain_values_that_a_sink_can_write_and_resume(tmp_path):
    found = pickle.loads(pickle.dumps(await detect(THREE, "yolov10", limit=1, labels=["cat"])))
    for _ in range(2):
        await (Source([found]) | JsonLinesSink(tmp_path / "a.jsonl", resume=True)).run()
    record = json.loads((tmp_path / "a.jsonl").read_text())
    assert (record["boxes"], record["labels"]) == ([[0, 0, 50, 25]], ["cat"])
    assert record["info"]["source"] == "a"


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(ImportError, match="extra 'supervision'"):
        (await detect(THREE, "yolov10")).to_supervision()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:OpenCV", "ignore:::matplotlib")
def test_supervision_gets_a_copy():
    supervision = pytest.importorskip("supervision")
    found = anyio.run(lambda: detect(THREE, "yolov10", labels=["cat", "dog"]))
    given = found.to_supervision()
    assert (given.xyxy.tolist(), given.class_id.tolist()) == ([[0, 0, 50, 25]] * 3, [0, 1, 2])
    assert given[given.confidence < 0.85]["class_name"].tolist() == ["dog", "2"]
    assert not np.shares_memory(given.xyxy, found.boxes)
    nothing = anyio.run(lambda: detect(THREE, "yolov10", threshold=1)).to_supervision()
    assert len(supervision.Detections.merge([nothing, given])) == 3


async def test_suppression_makes_one_pass_for_each_object_that_it_keeps(monkeypatch):
    calls, areas = [], _stage.areas
    monkeypatch.setattr(_stage, "areas", lambda boxes: calls.append(0) or areas(boxes))
    found = await detect(random_outputs("yolov8", 0, 84_000), "yolov8", iou=1, limit=5)
    assert (len(found), len(calls)) == (5, 2 + 5)  # Two passes only measure the boxes.


@pytest.mark.parametrize(
    ("style", "given"),
    [(a, b) for a in STYLES for b in STYLES if a != b and not ("detr" in a and "detr" in b)],
)
async def test_the_outputs_of_another_style_are_refused(style, given):
    with pytest.raises(ModelError, match=rf"Detect\('{style}'\): needs .* the styles are"):
        await detect(random_outputs(given, 0), style)


async def test_bad_outputs_and_items():
    with pytest.raises(ModelError, match="'output' has values that are NaN"):
        await detect({"output": THREE["output"] * np.nan}, "yolov10")
    with pytest.raises(ModelError, match="'output' is int64"):
        await detect({"output": THREE["output"].astype(np.int64)}, "yolov10")
    with pytest.raises(InputError, match="give size="):
        await (Source([Result(random_outputs("detr", 0), INFO)]) | Detect("detr")).run()
    with pytest.raises(InputError, match="takes a ResultBatch or a Result, not int"):
        await (Source([1]) | Detect("detr")).run()
    assert len(await detect({"output": np.zeros((0, 6))}, "yolov10")) == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"style": "yolo"}, "style must be one of"),
        ({"threshold": 50}, "threshold must be a number from 0 to 1"),
        ({"iou": math.nan}, "iou must be"),
        ({"limit": 0}, "limit must be"),
        ({"size": 640}, r"size must be \(width, height\)"),
        ({"labels": "coco.txt"}, "labels must be"),
        ({"labels": {"cat": 0}}, "labels must be"),
        ({"classes": ["cat"]}, "give labels="),
        ({"classes": ["Cat"], "labels": ["cat"]}, r"the labels are \['cat'\]"),
        ({"classes": []}, "classes is empty"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ArgumentError, match=f"Detect: .*{message}"):
        Detect(**{"style": "detr"} | keywords)
