"""`Detect`, against plain float64 loops and against objects that are painted on frames."""

import dataclasses
import json
import math
import pickle
import sys

import anyio
import numpy as np
import onnx
import onnxruntime  # noqa: F401 (its first import starts a thread)
import pytest

from stages import (
    Detect,
    Detections,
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
from stages.detect import _shapes
from streamkit import ArgumentError, ForEach, InputError, Map, Merge, Source, Unbatch
from tests.support.media import flat_frame
from tests.support.models import means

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
    calls, areas = [], _shapes.areas
    monkeypatch.setattr(_shapes, "areas", lambda boxes: calls.append(0) or areas(boxes))
    found = await detect(random_outputs("yolov8", 0, 84_000), "yolov8", iou=1, limit=5)
    assert (len(found), len(calls)) == (5, 1 + 5)  # One pass only measures the boxes.


@pytest.mark.parametrize(
    ("style", "given"),
    [
        (a, b)
        for a in STYLES
        for b in STYLES
        if a != b and not ("detr" in a and "detr" in b) and not ("yolo" in a and b == "yolov8")
    ],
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
        ({"keypoints": 17}, "keypoints must be as"),
        ({"keypoints": (17, 4)}, "keypoints must be an integer"),
        ({"classes": ["Cat"], "labels": ["cat"]}, r"the labels are \['cat'\]"),
        ({"classes": []}, "classes is empty"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ArgumentError, match=f"Detect: .*{message}"):
        Detect(**{"style": "detr"} | keywords)


def same_boxes(one, other):
    return len(one) > 0 and np.array_equal(one.boxes, other.boxes) and one.labels == other.labels


async def test_a_layout_is_told_only_where_there_is_no_doubt():
    for style, labels in [("detr", "abc"), ("rt-detr", "abcd"), ("yolov5", ""), ("yolov8", "")]:
        outputs, names = random_outputs(style, 1), list(labels)
        assert same_boxes(
            await detect(outputs, None, labels=names), await detect(outputs, style, labels=names)
        )
    for style in ("yolov5", "yolov10"):
        assert same_boxes(await detect(outputs, style), await detect(outputs, "yolov8"))
    for style, message in [("detr", "nothing tells whether"), ("yolov10", "fits several layouts")]:
        with pytest.raises(ModelError, match=rf"Detect\(\): .*{message}"):
            await detect(random_outputs(style, 1), None)
    with pytest.raises(ArgumentError, match="give labels="):
        await detect(THREE, "yolov10", classes=["cat"])


async def test_an_exports_metadata_overrules_the_style_and_gives_the_names():
    outputs = {"output0": np.float32([[0.5, 0.5, 0.25, 1 / 3, 0.9, 1]])}
    metadata = {"task": "detect", "names": "{0: 'cat', 1: 'dog'}", "head": "RTDETRDecoder"}
    for style in (None, "yolov10"):
        stage = Detect(style, classes="dog")
        (found,) = await (Source([Result(outputs, INFO, (64, 48), metadata)]) | stage).collect()
        assert (found.labels, found.boxes.tolist()) == (("dog",), [[75, 25, 125, 75]])
    assert (await detect(outputs, "rt-detr")).boxes.tolist() == [[75, 25, 125, 75]]
    with pytest.raises(ModelError, match="in pixels"):
        await detect(outputs, "yolov10")


async def test_infer_passes_a_files_metadata_on():
    model = onnx.load_from_string(means())
    onnx.helper.set_model_props(model, {"task": "detect"})
    stages = Format(layout="nchw") | Infer(model.SerializeToString())
    (batch,) = await (Source([flat_frame(4, 4, 0)]) | stages).collect()
    assert next(iter(pickle.loads(pickle.dumps(batch[:1])))).metadata == {"task": "detect"}


async def test_key_points_and_rotated_boxes_are_on_the_source_frame():
    rows = np.zeros((11, 20), np.float32)
    rows[:, 3] = 32, 24, 16, 8, 0.9, 16, 16, 0.5, 48, 32, 0.25
    found = await detect({"output": rows}, None, keypoints=(2, 3))
    assert found.keypoints.tolist() == [[[50, 25, 0.5], [150, 75, 0.25]]]

    # The second is nearly the first. The third has the same box around it, and lies across it.
    rows = np.zeros((6, 20), np.float32)
    for n, angle in enumerate(np.radians([45, 47, 135])):
        rows[:, n] = 32, 24, 22.627417, 4.5254834, 0.9 - n / 10, angle
    found = await detect({"output": rows}, "yolov8", rotated=True)
    assert found.scores == pytest.approx([0.9, 0.7])
    assert np.allclose(found.corners[0], [(120, 80), (130, 70), (80, 20), (70, 30)], atol=1e-3)
    assert np.allclose(found.boxes, [[70, 20, 130, 80]] * 2, atol=1e-3)


def disc_finder(pixels):
    """A model that finds what is white, with one prototype at half of the input's size."""
    rows, prototypes = np.zeros((len(pixels), 6, 9), "f"), pixels[:, None, ..., 0] - 0.5
    for row, picture in zip(rows, pixels[..., 0], strict=True):
        if len(y := (places := np.nonzero(picture > 0.5))[0]):
            low, high = (
                np.array([places[1].min(), y.min()]),
                np.array([places[1].max(), y.max()]) + 1,
            )
            row[:, 0] = *(low + high) / 2, *(high - low), 0.9, 1
    return rows, prototypes.reshape(len(pixels), 1, -1, 2, pixels.shape[2] // 2, 2).mean(
        axis=(3, 5)
    )


@pytest.mark.parametrize("overlap", [0, 20, 60])
async def test_tiles_merge_into_one_object_with_its_whole_mask_even_after_a_crop(overlap, tmp_path):
    down, across = np.mgrid[:240, :320]
    disc = np.hypot(across - 139.5, down - 119.5) < 40
    frame = Frame.from_rgb(disc.astype(np.uint8) * 255).crop((20, 10, 300, 230))
    finder = (
        Resize(128, 128, fit="letterbox", batch_size=4) | Format() | Infer(disc_finder) | Detect()
    )
    sliced = ForEach(Tile(120, 100, overlap=overlap), finder)
    ((_, parts),) = pairs = await (Source([frame]) | sliced).collect()
    assert sum(map(len, parts)) >= 4
    (found,) = await (Source(pairs) | Map(Detections.merge)).collect()
    assert found.boxes.tolist() == [pytest.approx([100, 80, 180, 160], abs=1.5)]
    assert (found.masks[0] != disc).sum() < 0.03 * disc.sum()
    assert found.info is frame.info

    await (Source([found]) | JsonLinesSink(tmp_path / "a.jsonl")).run()
    (mask,) = json.loads((tmp_path / "a.jsonl").read_text())["masks"]
    values = np.repeat(np.arange(len(mask["counts"])) % 2, mask["counts"])
    assert np.array_equal(values.reshape(mask["size"], order="F"), found.masks[0])


def test_a_merge_keeps_neighbours_and_other_classes_apart():
    def tile(region, boxes, classes):
        info, scores = dataclasses.replace(INFO, region=region), np.linspace(0.9, 0.6, len(boxes))
        return Detections(
            np.float32(boxes), scores, np.array(classes), tuple(map(str, classes)), info
        )

    left = tile((0, 0, 120, 100), [[90, 10, 120, 30], [85, 40, 110, 60]], [0, 0])
    right = tile(
        (80, 0, 200, 100), [[90, 10, 150, 30], [85, 40, 110, 60], [85, 62, 110, 80]], [0, 1, 0]
    )
    found = Detections.merge((left, [left, None, right]))
    assert (found.boxes[0].tolist(), found.labels) == ([90, 10, 150, 30], ("0", "1", "0", "0"))
    assert Detections.merge((left, [])).boxes.shape == (0, 4)
    with pytest.raises(ArgumentError, match="needs a frame and a list of Detections"):
        Detections.merge([left, right])


async def test_a_cascade_gives_each_box_the_result_for_its_own_pixels():
    picture = np.zeros((100, 200, 3), np.uint8)
    picture[20:60, 20:60, 0] = picture[40:90, 120:180, 2] = 255
    frame = Frame.from_rgb(picture)
    boxes, info = (
        np.float32([[120, 40, 180, 90], [20, 20, 60, 60]]),
        dataclasses.replace(frame.info, frame=frame),
    )
    found = Detections(boxes, np.float32([1, 1]), np.array([0, 0]), ("a", "a"), info)
    classifier = Resize(8, 8, batch_size=3) | Format(layout="nchw") | Infer(means())
    pairs = await (Source([found] * 3) | ForEach(Detections.crops, classifier)).collect()
    for _, results in pairs:
        assert np.allclose(
            [result.outputs["logits"] for result in results], [[0, 0, 1], [1, 0, 0]], atol=0.02
        )
        assert [result.info.region for result in results] == list(map(tuple, boxes.tolist()))
    assert found.crops(margin=0.5)[1].info.region == (0, 0, 80, 80)
    assert found.crops()[0].info.frame is frame
    with pytest.raises(InputError, match="keep_frame=True"):
        dataclasses.replace(found, info=INFO).crops()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:OpenCV", "ignore:::matplotlib")
def test_supervision_draws_masks_key_points_and_rotated_boxes():
    sv = pytest.importorskip("supervision")
    found = Detections(
        *(np.float32([[10, 10, 30, 30]]), np.float32([1]), np.array([0]), ("a",), INFO),
        keypoints=np.float32([[[100, 50, 0.9]]]),
        corners=np.float32([[[150, 10], [190, 50], [150, 90], [110, 50]]]),
        box_masks=(np.ones((20, 20), bool),),
    )
    scene = sv.MaskAnnotator().annotate(np.zeros((100, 200, 3), np.uint8), found.to_supervision())
    scene = sv.OrientedBoxAnnotator().annotate(scene, found.to_supervision())
    scene = sv.VertexAnnotator().annotate(scene, found.to_supervision_keypoints())
    assert scene[[20, 30, 50, 70], [20, 170, 100, 60]].any(axis=1).tolist() == [
        True,
        True,
        True,
        False,
    ]
