"""A detector's outputs as boxes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, is_number, one_of
from stages._errors import ModelError
from stages.detect._styles import STYLES, Candidates, Floats, StyleName
from stages.items._detections import Detections
from stages.items._info import FrameInfo
from stages.items._results import Result, ResultBatch
from streamkit import ArgumentError, InputError, Stage, StageContext


@final
class Detect(Stage[ResultBatch | Result, Any]):
    """Turns a detector's outputs into boxes on the source frame, through any resize, crop or tile.

    A `Result` gives its `Detections`, and a `ResultBatch` a list with those of each frame. Boxes
    are clipped to the frame, crop or tile. One that lies wholly in a letterbox's bars is left out.

    Args:
        style: The layout of the model's outputs: "detr" (a softmax), "rt-detr" (a sigmoid for each
            class), "yolov5", "yolov8", or "yolov10" (finished boxes).
        threshold: Keep the objects whose score is above this.
        labels: The classes' names, as a list or by number, such as a config's `id2label`.
        classes: Keep only these classes, given by name or by number.
        iou: For "yolov5" and "yolov8": of two boxes of one class whose intersection over union is
            above this, the less likely is taken for a duplicate.
        limit: The most objects to keep for a frame.
        size: (width, height) of the model's input, for results that did not come from `Infer`.
    """

    def __init__(
        self,
        style: StyleName,
        *,
        threshold: float = 0.5,
        labels: Sequence[str] | Mapping[int, str] | Mapping[str, str] | None = None,
        classes: Iterable[str | int] | None = None,
        iou: float = 0.45,
        limit: int = 300,
        size: tuple[int, int] | None = None,
    ) -> None:
        self._style_name = one_of("Detect", "style", style, STYLES)
        self._threshold = _share("threshold", threshold)
        self._labels = _labels_by_number(() if labels is None else labels)
        self._class_ids = None if classes is None else _class_ids(classes, self._labels)
        self._iou = _share("iou", iou)
        self._limit = integer("Detect", "limit", limit)
        if size is not None and not (isinstance(size, Sequence) and len(size) == 2):
            raise ArgumentError(f"Detect: size must be (width, height), not {size!r}")
        self._size = size and tuple(integer("Detect", "size", side) for side in size)

    async def work(self, context: StageContext[ResultBatch | Result, Any]) -> None:
        def detect(item: ResultBatch | Result) -> list[Detections] | Detections:
            if isinstance(item, ResultBatch):
                return [self._detections(result) for result in item]
            if isinstance(item, Result):
                return self._detections(item)
            raise InputError(f"Detect takes a ResultBatch or a Result, not {type(item).__name__}")

        await context.map(detect)

    def _detections(self, result: Result) -> Detections:
        found = self._candidates(result)
        boxes = on_source(found.boxes, result.info)
        rows = np.flatnonzero(areas(boxes) > 0)
        if STYLES[self._style_name].has_duplicates:
            # Overlaps are measured before clipping, as YOLO's own code does.
            rows = rows[without_duplicates(found.take(rows), self._iou, self._limit)]
        kept = found._replace(boxes=boxes).take(rows[: self._limit])
        return Detections(
            kept.boxes.astype(np.float32),
            kept.scores.clip(0, 1).astype(np.float32),
            kept.class_ids.astype(np.int64),
            tuple(self._labels.get(number, str(number)) for number in kept.class_ids.tolist()),
            result.info,
        )

    def _candidates(self, result: Result) -> Candidates:
        """Return those of the wanted scores and classes, the likeliest first, in input pixels."""
        style = STYLES[self._style_name]
        try:
            found = style.read(result.outputs)
        except ModelError as error:
            raise ModelError(f"Detect({self._style_name!r}): {error}") from None
        is_wanted = found.scores > self._threshold
        if self._class_ids is not None:
            is_wanted &= np.isin(found.class_ids, self._class_ids)
        found = found.take(is_wanted)
        found = found.take(np.argsort(-found.scores, kind="stable"))
        if not style.is_relative:
            return found
        if (size := self._size or result.input_size) is None:
            raise InputError(
                f"Detect({self._style_name!r}): the boxes are shares of the model's input, and "
                "this result does not say how large that was; give size=(width, height)"
            )
        return found._replace(boxes=found.boxes * (*size, *size))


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


def _class_ids(classes: Any, labels: dict[int, str]) -> list[int]:
    wanted = list(classes) if isinstance(classes, Iterable) else [classes]
    if not wanted:
        raise ArgumentError("Detect: classes is empty, so nothing would be found; None keeps all")
    numbers = []
    for each in [classes] if isinstance(classes, str) else wanted:
        if not isinstance(each, str):
            numbers.append(integer("Detect", "classes", each, least=0))
        elif named := [number for number, name in labels.items() if name == each]:
            numbers += named
        else:
            known = f"the labels are {list(labels.values())!r:.200}" if labels else "give labels="
            raise ArgumentError(f"Detect: classes has {each!r}, which is no label; {known}")
    return numbers


def on_source(boxes: Floats, info: FrameInfo) -> Floats:
    """Map boxes from the model's input to the source frame, and clip them to its crop or tile."""
    left, top, right, bottom = info.region or (0, 0, info.width, info.height)
    # Sorting puts the corners of a mirrored picture's boxes back in order.
    corners = np.sort(info.geometry.to_source(boxes).reshape(-1, 2, 2), axis=1)
    lowest = min(left, right), min(top, bottom)
    highest = max(left, right), max(top, bottom)
    return np.clip(corners, lowest, highest).reshape(-1, 4)


def areas(boxes: Floats) -> Floats:
    sides: Floats = np.maximum(boxes[:, 2:] - boxes[:, :2], 0)
    return sides[:, 0] * sides[:, 1]


def without_duplicates(found: Candidates, iou: float, limit: int) -> NDArray[np.intp]:
    """Return the rows that non-maximum suppression keeps, of candidates in order of score.

    It stops at `limit` rows, so its time is at most that many passes over the candidates.
    """
    kept: list[int] = []
    sizes, waiting = areas(found.boxes), np.arange(len(found.scores))
    while len(waiting) and len(kept) < limit:
        best, rest = waiting[0], waiting[1:]
        kept.append(int(best))
        box, others = found.boxes[best], found.boxes[rest]
        shared = areas(
            np.hstack([np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])])
        )
        overlaps = shared > iou * (sizes[best] + sizes[rest] - shared)
        waiting = rest[~(overlaps & (found.class_ids[rest] == found.class_ids[best]))]
    return np.array(kept, np.intp)
