"""How each family of detectors lays out what it has found. These are pure functions of arrays."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages._errors import ModelError

StyleName = Literal["detr", "rt-detr", "yolov5", "yolov8", "yolov10"]
Outputs = Mapping[str, NDArray[Any]]
Floats = NDArray[np.float64]

# A quantised sigmoid can come out a step beyond 0 or 1.
_SCORE_SLACK = 0.05


class Candidates(NamedTuple):
    """Boxes as left, top, right and bottom on the model's input, each with one class."""

    boxes: Floats
    scores: Floats
    class_ids: NDArray[np.int64]

    def take(self, rows: NDArray[Any] | slice) -> "Candidates":
        return Candidates(self.boxes[rows], self.scores[rows], self.class_ids[rows])


class Style(NamedTuple):
    """One layout of outputs.

    Attributes:
        read: Gives the candidates in one frame's outputs.
        is_relative: Its boxes are shares of the input's width and height, and not pixels.
        has_duplicates: The model gives many boxes for one object, so they need suppression.
    """

    read: Callable[[Outputs], Candidates]
    is_relative: bool = False
    has_duplicates: bool = False


def _detr(outputs: Outputs) -> Candidates:
    logits, boxes = _logits_and_boxes(outputs, least_classes=2)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    # The last class means "no object".
    return _likeliest_class(boxes, weights[:, :-1] / weights.sum(axis=1, keepdims=True))


def _rt_detr(outputs: Outputs) -> Candidates:
    """Each class has its own sigmoid. As many pairs of box and class count as there are boxes."""
    logits, boxes = _logits_and_boxes(outputs, least_classes=1)
    pairs = np.argsort(-logits, axis=None, kind="stable")[: len(boxes)]
    rows, class_ids = np.divmod(pairs, logits.shape[1])
    scores = np.exp(-np.logaddexp(0, -logits[rows, class_ids]))
    return Candidates(_corners(boxes[rows]), scores, class_ids)


def _yolov5(outputs: Outputs) -> Candidates:
    layout = "(boxes, 5 + classes)"
    rows = _first_output(outputs)
    _require(rows.ndim == 2 and rows.shape[1] > 5 and _are_scores(rows[:, 4:]), layout, outputs)
    return _likeliest_class(rows[:, :4], rows[:, 5:] * rows[:, 4:5])


def _yolov8(outputs: Outputs) -> Candidates:
    layout = "(4 + classes, boxes)"
    rows = _first_output(outputs).T
    _require(rows.ndim == 2 and rows.shape[1] > 4 and _are_scores(rows[:, 4:]), layout, outputs)
    return _likeliest_class(rows[:, :4], rows[:, 4:])


def _yolov10(outputs: Outputs) -> Candidates:
    layout = "(boxes, 6) of left, top, right, bottom, score and class"
    rows = _first_output(outputs)
    _require(rows.ndim == 2 and rows.shape[1] == 6 and _are_scores(rows[:, 4]), layout, outputs)
    _require(bool((rows[:, 5] % 1 == 0).all()), layout, outputs)
    return Candidates(rows[:, :4].astype(float), rows[:, 4].astype(float), rows[:, 5].astype(int))


STYLES: dict[StyleName, Style] = {
    "detr": Style(_detr, is_relative=True),
    "rt-detr": Style(_rt_detr, is_relative=True),
    "yolov5": Style(_yolov5, has_duplicates=True),
    "yolov8": Style(_yolov8, has_duplicates=True),
    "yolov10": Style(_yolov10),
}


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
    """Any later outputs of a YOLO are its raw feature maps, or the prototypes of masks."""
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


def _likeliest_class(centred_boxes: NDArray[Any], scores: NDArray[Any]) -> Candidates:
    return Candidates(_corners(centred_boxes), scores.max(axis=1).astype(float), scores.argmax(1))


def _corners(centred_boxes: NDArray[Any]) -> Floats:
    centres, sizes = np.split(centred_boxes.astype(float), 2, axis=1)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])
