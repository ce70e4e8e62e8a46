"""A detector's outputs as boxes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from stages._arguments import integer, is_number, one_of
from stages._errors import ModelError
from stages.detect._layouts import (
    STYLES,
    Candidates,
    Extras,
    Layout,
    StyleName,
    extras_of,
    from_metadata,
    layout_of,
)
from stages.detect._shapes import mask_in, on_source, rotated_corners, without_duplicates
from stages.items._detections import Detections, areas
from stages.items._results import Result, ResultBatch
from streamkit import ArgumentError, InputError, Stage, StageContext


@final
class Detect(Stage[ResultBatch | Result, Any]):
    """Turns a detector's outputs into boxes on the source frame, through any resize, crop or tile.

    A `Result` gives its `Detections`, and a `ResultBatch` a list with those of each frame. Boxes
    are clipped to the frame, crop or tile. One that lies wholly in a letterbox's bars is left out.
    Masks, key points and rotated boxes are read too, if the model gives them.

    Outputs that do not fit the style, or that hold NaN, are a `ModelError`. Of a YOLO, the first
    output is read, by any name.

    Args:
        style: The layout of the model's outputs: "detr" (a softmax), "rt-detr" (a sigmoid for each
            class), "yolov5", "yolov8", or "yolov10" (finished boxes). An ONNX export of Ultralytics
            is read as its metadata says. By default, others are told by their shapes and by the
            number of `labels`, and refused if those leave a doubt.
        threshold: Keep the objects whose score is above this.
        labels: The classes' names, as a list or by number, such as a config's `id2label`. By
            default, those in the model's metadata.
        classes: Keep only these classes, given by name or by number.
        iou: For "yolov5" and "yolov8": of two boxes of one class whose intersection over union is
            above this, the less likely is taken for a duplicate.
        limit: The most objects to keep for a frame.
        size: (width, height) of the model's input, for results that did not come from `Infer`.
        keypoints: For a YOLO of poses that has no metadata: (points, values for each), as (17, 3).
        rotated: For a YOLO that has no metadata: its last column is the angle of the box.

    Styles:
        - "detr": `logits` or `pred_logits` of (boxes, classes + 1), whose last class is "no
          object", and `pred_boxes` of (boxes, 4), as centre and size in shares of the input.
        - "rt-detr": the same with no extra class, so a box may come with two classes; or
          Ultralytics' one output of (boxes, 6).
        - "yolov5": (boxes, 5 + classes), as centre and size in pixels. The score is the objectness
          times the class's.
        - "yolov8": (4 + classes, boxes), likewise.
        - "yolov10", and any model that ends in its own suppression: (boxes, 6), with the corners in
          pixels, the score and the class.
    """

    def __init__(
        self,
        style: StyleName | None = None,
        *,
        threshold: float = 0.5,
        labels: Sequence[str] | Mapping[int, str] | Mapping[str, str] | None = None,
        classes: Iterable[str | int] | None = None,
        iou: float = 0.45,
        limit: int = 300,
        size: tuple[int, int] | None = None,
        keypoints: tuple[int, int] | None = None,
        rotated: bool = False,
    ) -> None:
        self._style_name = one_of("Detect", "style", style, (*STYLES, None))
        self._threshold = _share("threshold", threshold)
        self._labels = _labels_by_number(() if labels is None else labels)
        self._classes = None if classes is None else _listed(classes)
        if self._classes is not None and self._labels:
            _class_ids(self._classes, self._labels)
        self._iou = _share("iou", iou)
        self._limit = integer("Detect", "limit", limit)
        if size is not None and not (isinstance(size, Sequence) and len(size) == 2):
            raise ArgumentError(f"Detect: size must be (width, height), not {size!r}")
        self._size = size and tuple(integer("Detect", "size", side) for side in size)
        if keypoints is not None:
            if not (isinstance(keypoints, Sequence) and len(keypoints) == 2):
                raise ArgumentError(f"Detect: keypoints must be as (17, 3), not {keypoints!r}")
            count = integer("Detect", "keypoints", keypoints[0])
            keypoints = count, integer("Detect", "keypoints", keypoints[1], least=2, most=3)
        self._extras = Extras(None, keypoints, one_of("Detect", "rotated", rotated, (True, False)))

    async def work(self, context: StageContext[ResultBatch | Result, Any]) -> None:
        known: dict[object, _Reading] = {}

        def detect_in(result: Result) -> Detections:
            # Results of several models may come, and each model's metadata is one object.
            key = id(result.metadata), *((name, np.shape(a)) for name, a in result.outputs.items())
            try:
                if key not in known:
                    known.clear()
                    known[key] = self._reading_of(result)
                return self._detections(result, known[key])
            except ModelError as error:
                style = "" if self._style_name is None else repr(self._style_name)
                raise ModelError(f"Detect({style}): {error}") from None

        def detect(item: ResultBatch | Result) -> list[Detections] | Detections:
            if isinstance(item, ResultBatch):
                return [detect_in(result) for result in item]
            if isinstance(item, Result):
                return detect_in(item)
            raise InputError(f"Detect takes a ResultBatch or a Result, not {type(item).__name__}")

        await context.map(detect)

    def _reading_of(self, result: Result) -> "_Reading":
        outputs, metadata = result.outputs, result.metadata
        labels = self._labels or _labels_by_number(from_metadata(metadata, "names") or ())
        return _Reading(
            layout_of(self._style_name, outputs, metadata, len(labels)),
            extras_of(outputs, metadata, self._extras),
            labels,
            None if self._classes is None else _class_ids(self._classes, labels),
            metadata,
        )

    def _detections(self, result: Result, reading: "_Reading") -> Detections:
        found, info, extras = self._candidates(result, reading), result.info, reading.extras
        boxes, corners = found.boxes, None
        if extras.rotated:
            corners = rotated_corners(found)
            boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        clipped = on_source(boxes, info).astype(np.float32)
        rows = np.flatnonzero(areas(clipped) > 0)
        if reading.layout.has_duplicates:
            # Overlaps are measured before clipping, as YOLO's own code does.
            most = self._iou, self._limit
            rows = rows[without_duplicates(found.take(rows), *most, rotated=extras.rotated)]
        kept, clipped = found.take(rows := rows[: self._limit]), clipped[rows]
        more: dict[str, Any] = {}
        if corners is not None:
            more["corners"] = info.geometry.to_source(corners[rows]).astype(np.float32)
        elif extras.keypoints is not None:
            given = kept.more.reshape(len(rows), *extras.keypoints)
            points = more["keypoints"] = np.ones((*given.shape[:2], 3), np.float32)
            points[..., : given.shape[2]] = given
            points[..., :2] = info.geometry.to_source(given[..., :2])
        elif extras.masks is not None:
            size, pictures = self._input_size(result), result.outputs[extras.masks]
            logits = (np.einsum("i,ijk->jk", weights, pictures) for weights in kept.more)
            pairs = zip(clipped, logits, strict=True)
            more["box_masks"] = tuple(mask_in(box, each, size, info) for box, each in pairs)
        return Detections(
            clipped,
            kept.scores.clip(0, 1).astype(np.float32),
            kept.class_ids.astype(np.int64),
            tuple(reading.labels.get(number, str(number)) for number in kept.class_ids.tolist()),
            info,
            **more,
        )

    def _candidates(self, result: Result, reading: "_Reading") -> Candidates:
        """Return those of the wanted scores and classes, the likeliest first, in input pixels."""
        found = reading.layout.read(result.outputs, reading.extras)
        is_wanted = found.scores > self._threshold
        if reading.class_ids is not None:
            is_wanted &= np.isin(found.class_ids, reading.class_ids)
        rows = np.flatnonzero(is_wanted)
        found = found.take(rows[np.argsort(-found.scores[rows], kind="stable")])
        if not reading.layout.is_relative:
            return found
        return found._replace(boxes=found.boxes * (self._input_size(result) * 2))

    def _input_size(self, result: Result) -> tuple[int, ...]:
        if (size := self._size or result.input_size) is None:
            raise InputError(
                "Detect: the boxes or the masks go by the size of the model's input, and this "
                "result does not say how large that was; give size=(width, height)"
            )
        return tuple(size)


class _Reading(NamedTuple):
    """How one model's results are read. It keeps their `metadata` alive, whose id tells them."""

    layout: Layout
    extras: Extras
    labels: dict[int, str]
    class_ids: list[int] | None
    metadata: Mapping[str, str]


def _share(name: str, value: Any) -> float:
    if not (is_number(value) and 0 <= value <= 1):
        raise ArgumentError(f"Detect: {name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def _labels_by_number(labels: Any) -> dict[int, str]:
    """A config.json has the numbers as text, since JSON has no other keys."""
    if isinstance(labels, Iterable) and not isinstance(labels, str | bytes | set | frozenset):
        pairs = list(labels.items() if isinstance(labels, Mapping) else enumerate(labels))
        if all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
            return {int(number): str(name) for number, name in pairs}
    raise ArgumentError(
        f"Detect: labels must be a list of names, or names by class number, not {labels!r:.80}"
    )


def _listed(classes: Any) -> list[str | int]:
    is_many = isinstance(classes, Iterable) and not isinstance(classes, str)
    if not (wanted := list(classes) if is_many else [classes]):
        raise ArgumentError("Detect: classes is empty, so nothing would be found; None keeps all")
    return [n if isinstance(n, str) else integer("Detect", "classes", n, least=0) for n in wanted]


def _class_ids(classes: list[str | int], labels: dict[int, str]) -> list[int]:
    numbers = []
    for each in classes:
        if not isinstance(each, str):
            numbers.append(each)
        elif named := [number for number, name in labels.items() if name == each]:
            numbers += named
        else:
            known = f"the labels are {list(labels.values())!r:.200}" if labels else "give labels="
            raise ArgumentError(f"Detect: classes has {each!r}, which is no label; {known}")
    return numbers
