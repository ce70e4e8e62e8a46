"""How each family of detectors lays out what it has found. These are pure functions of arrays."""

import ast
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages._errors import ModelError

StyleName = Literal["detr", "rt-detr", "yolov5", "yolov8", "yolov10"]
STYLES: tuple[StyleName, ...] = "detr", "rt-detr", "yolov5", "yolov8", "yolov10"
Outputs = Mapping[str, NDArray[Any]]
Floats = NDArray[np.float64]

# A quantised sigmoid can come out a step beyond 0 or 1.
_SCORE_SLACK = 0.05


class Candidates(NamedTuple):
    """Boxes as left, top, right and bottom on the model's input, each with one class.

    Attributes:
        more: A row for each: the weights of its mask, its key points, or the angle of its box.
    """

    boxes: Floats
    scores: Floats
    class_ids: NDArray[np.int64]
    more: NDArray[Any]

    def take(self, rows: NDArray[Any] | slice) -> "Candidates":
        return Candidates._make(column[rows] for column in self)


class Extras(NamedTuple):
    """What a model gives beside boxes.

    Attributes:
        masks: The name of the output with the pictures of which each mask is a weighted sum.
        keypoints: Their number, and the values for each: 2, or 3 with a score.
    """

    masks: str | None = None
    keypoints: tuple[int, int] | None = None
    rotated: bool = False

    def columns(self, outputs: Outputs) -> int:
        if self.masks is not None:
            return len(outputs[self.masks])
        return math.prod(self.keypoints) if self.keypoints else int(self.rotated)


class Layout(NamedTuple):
    """One layout of outputs.

    Attributes:
        read: Gives the candidates in one frame's outputs.
        is_relative: Its boxes are shares of the input's width and height, and not pixels.
        has_duplicates: The model gives many boxes for one object, so they need suppression.
    """

    read: Callable[[Outputs, Extras], Candidates]
    is_relative: bool = False
    has_duplicates: bool = False


def from_metadata(metadata: Mapping[str, str], name: str) -> Any:
    """Ultralytics stores its facts as Python's literals."""
    try:
        return ast.literal_eval(metadata.get(name, "None"))
    except (ValueError, SyntaxError):
        raise ModelError(
            f"the model's metadata has a bad {name!r}: {metadata[name]!r:.80}"
        ) from None


def extras_of(outputs: Outputs, metadata: Mapping[str, str], given: Extras) -> Extras:
    if (task := metadata.get("task")) == "obb":
        return Extras(rotated=True)
    if task == "pose" and (shape := from_metadata(metadata, "kpt_shape")):
        return Extras(keypoints=(shape[0], shape[1]))
    if "pred_masks" in outputs:
        return Extras(masks="pred_masks")
    # A YOLO's later outputs are the prototypes of its masks, or else several raw feature maps.
    pictures = [name for name in list(outputs)[1:] if np.ndim(outputs[name]) == 3]
    return (
        Extras(masks=pictures[0]) if len(pictures) == 1 and "pred_boxes" not in outputs else given
    )


def layout_of(
    style: StyleName | None, outputs: Outputs, metadata: Mapping[str, str], classes: int
) -> Layout:
    """Go by what an export of Ultralytics says of itself, then by the style, then by the shapes.

    Args:
        classes: The number of labels, or 0.
    """
    if "pred_boxes" in outputs or style == "detr":
        return _LAYOUTS[style or _kind_of_detr(outputs, classes)]
    if "task" in metadata and "names" in metadata:
        about = metadata.get("head", "") + metadata.get("description", "")
        if "rtdetr" in about.lower().replace("-", ""):
            return _QUERIES
        is_finished = (from_metadata(metadata, "args") or {}).get("nms")
        return _LAYOUTS[
            "yolov10" if is_finished or from_metadata(metadata, "end2end") else "yolov8"
        ]
    if style == "rt-detr":
        return _QUERIES
    rows = _first_output(outputs)
    _require(rows.ndim == 2, "a first output with two axes", outputs)
    is_wide = len(rows) < rows.shape[1]
    if style is None:
        if rows.shape[1] <= 7 or (not is_wide and _are_scores(rows[:, :4])):
            raise ModelError(
                f"the model's output of {rows.shape} fits several layouts, and it has no metadata; "
                "give the style: 'yolov10' for finished boxes, 'yolov5' or 'rt-detr'"
            )
        return _LAYOUTS["yolov8" if is_wide else "yolov5"]
    # Ultralytics now exports YOLOv5 and YOLOv10 as it does YOLOv8.
    is_like_v8 = is_wide and _are_scores(rows[4:5]) and not _are_scores(rows[:, 4])
    return _LAYOUTS["yolov8" if is_like_v8 else style]


def _kind_of_detr(outputs: Outputs, classes: int) -> StyleName:
    columns = _logits_and_boxes(outputs, least_classes=1)[0].shape[1]
    if classes and columns in (classes, classes + 1):
        return "rt-detr" if columns == classes else "detr"
    raise ModelError(
        f"nothing tells whether the last of the model's {columns} classes means 'no object'; give "
        "all its labels, or the style: 'detr' if it does, and otherwise 'rt-detr'"
    )


def _detr(outputs: Outputs, extras: Extras) -> Candidates:
    logits, boxes = _logits_and_boxes(outputs, least_classes=2)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    # The last class means "no object".
    scores = weights[:, :-1] / weights.sum(axis=1, keepdims=True)
    return _likeliest_class(boxes, scores, _own_masks(len(boxes), extras))


def _rt_detr(outputs: Outputs, extras: Extras) -> Candidates:
    """Each class has its own sigmoid. As many pairs of box and class count as there are boxes."""
    logits, boxes = _logits_and_boxes(outputs, least_classes=1)
    pairs = np.argsort(-logits, axis=None, kind="stable")[: len(boxes)]
    rows, class_ids = np.divmod(pairs, logits.shape[1])
    scores = np.exp(-np.logaddexp(0, -logits[rows, class_ids]))
    return Candidates(
        _corners(boxes[rows]), scores, class_ids, _own_masks(len(boxes), extras)[rows]
    )


def _own_masks(count: int, extras: Extras) -> NDArray[Any]:
    """Each box has a whole picture of its own."""
    return np.eye(count, count if extras.masks else 0, dtype=np.float32)


def _queries(outputs: Outputs, extras: Extras) -> Candidates:
    """Ultralytics' RT-DETR gives a score and a class for each box. It used to give every score."""
    layout = "(boxes, 6) or (boxes, 4 + classes), with centres and sizes from 0 to 1"
    rows = _first_output(outputs)
    _require(rows.ndim == 2 and rows.shape[1] > 4 and _are_scores(rows[:, :5]), layout, outputs)
    if rows.shape[1] == 6 and (rows[:, 5] % 1 == 0).all():
        return Candidates(_corners(rows[:, :4]), *_score_and_class(rows), rows[:, :0])
    _require(_are_scores(rows), layout, outputs)
    return _likeliest_class(rows[:, :4], rows[:, 4:], rows[:, :0])


def _yolov5(outputs: Outputs, extras: Extras) -> Candidates:
    rows, more = _split(_first_output(outputs), outputs, extras)
    _require(rows.shape[1] > 5 and _are_scores(rows[:, 4:]), "(boxes, 5 + classes)", outputs)
    return _likeliest_class(rows[:, :4], rows[:, 5:] * rows[:, 4:5], more)


def _yolov8(outputs: Outputs, extras: Extras) -> Candidates:
    rows, more = _split(_first_output(outputs).T, outputs, extras)
    _require(rows.shape[1] > 4 and _are_scores(rows[:, 4:]), "(4 + classes, boxes)", outputs)
    return _likeliest_class(rows[:, :4], rows[:, 4:], more)


def _yolov10(outputs: Outputs, extras: Extras) -> Candidates:
    layout = "(boxes, 6) of left, top, right and bottom in pixels, score and class"
    rows, more = _split(_first_output(outputs), outputs, extras)
    _require(rows.shape[1] == 6 and _are_scores(rows[:, 4]), layout, outputs)
    are_shares = rows[:, :4].any() and _are_scores(rows[:, :4])
    _require(bool((rows[:, 5] % 1 == 0).all()) and not are_shares, layout, outputs)
    # A rotated box is always given by its centre and its size.
    boxes = _corners(rows[:, :4]) if extras.rotated else rows[:, :4].astype(float)
    return Candidates(boxes, *_score_and_class(rows), more)


_LAYOUTS: dict[StyleName, Layout] = {
    "detr": Layout(_detr, is_relative=True),
    "rt-detr": Layout(_rt_detr, is_relative=True),
    "yolov5": Layout(_yolov5, has_duplicates=True),
    "yolov8": Layout(_yolov8, has_duplicates=True),
    "yolov10": Layout(_yolov10),
}
_QUERIES = Layout(_queries, is_relative=True)


def _split(rows: NDArray[Any], outputs: Outputs, extras: Extras) -> list[NDArray[Any]]:
    """Return the columns of the boxes and the scores, and those after them."""
    _require(rows.ndim == 2, "a first output with two axes", outputs)
    return np.split(rows, [max(0, rows.shape[1] - extras.columns(outputs))], axis=1)


def _score_and_class(rows: NDArray[Any]) -> tuple[Floats, NDArray[np.int64]]:
    return rows[:, 4].astype(float), rows[:, 5].astype(np.int64)


def _logits_and_boxes(outputs: Outputs, least_classes: int) -> tuple[Floats, Floats]:
    layout = "'logits' of (boxes, classes) and 'pred_boxes' of (boxes, 4)"
    # The first name is that of transformers, and the second that of DETR's own code.
    name = "logits" if "logits" in outputs else "pred_logits"
    _require(name in outputs and "pred_boxes" in outputs, layout, outputs)
    logits, boxes = (_numbers(outputs, key).astype(float) for key in (name, "pred_boxes"))
    fits = logits.ndim == 2 and logits.shape[1] >= least_classes
    _require(fits and boxes.shape == (len(logits), 4), layout, outputs)
    return logits, boxes


def _first_output(outputs: Outputs) -> NDArray[Any]:
    _require(bool(outputs), "an output", outputs)
    return _numbers(outputs, next(iter(outputs)))


def _numbers(outputs: Outputs, name: str) -> NDArray[Any]:
    array = np.asarray(outputs[name])
    if array.dtype.kind != "f":
        raise ModelError(f"needs floating-point outputs, but {name!r} is {array.dtype}")
    if not np.isfinite(array).all():
        raise ModelError(f"the model's output {name!r} has values that are NaN or infinite")
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _are_scores(values: NDArray[Any]) -> bool:
    """In the layout of another style, coordinates stand where scores should."""
    return bool(
        values.min(initial=0) >= -_SCORE_SLACK and values.max(initial=0) <= 1 + _SCORE_SLACK
    )


def _require(holds: bool, layout: str, outputs: Outputs) -> None:
    if not holds:
        shapes = ", ".join(f"{name!r} of {np.shape(array)}" for name, array in outputs.items())
        raise ModelError(
            f"needs {layout} for each frame, which the model's {shapes or 'outputs'} is not, by "
            f"its shape or its values; the styles are {', '.join(map(repr, STYLES))}"
        )


def _likeliest_class(centred: NDArray[Any], scores: NDArray[Any], more: NDArray[Any]) -> Candidates:
    return Candidates(_corners(centred), scores.max(axis=1).astype(float), scores.argmax(1), more)


def _corners(centred_boxes: NDArray[Any]) -> Floats:
    centres, sizes = np.split(centred_boxes.astype(float), 2, axis=1)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])
