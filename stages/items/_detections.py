"""The objects that were found in one frame."""

import importlib
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages.items import _showing
from stages.items._copying import Copyable
from stages.items._frame import Frame
from stages.items._info import FrameInfo, changed, kept_bytes
from streamkit import ArgumentError, InputError

# Boxes and tiles that come within this many pixels of each other are taken to touch.
_SEAM = 2.0


@final
@dataclass(frozen=True, eq=False)
class Detections(Copyable):
    """The objects in one frame, crop or tile, the likeliest first. `len` is their number.

    All places are in pixels of the upright source frame. What the model does not give is None.

    Attributes:
        boxes: (N, 4) float32: left, top, right and bottom.
        scores: (N,) float32, from 0 to 1.
        class_ids: (N,) int64.
        labels: Each object's class by name. A class without a name has its number, as text.
        info: The frame's info.
        keypoints: (N, K, 3) float32: x, y and a score, which is 1 if the model gives none.
        corners: (N, 4, 2) float32: those of rotated boxes. `boxes` are then the ones around them.
        box_masks: Each object's mask, for just the pixels that its box touches.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    labels: tuple[str, ...]
    info: FrameInfo
    keypoints: NDArray[np.float32] | None = None
    corners: NDArray[np.float32] | None = None
    box_masks: tuple[NDArray[np.bool_], ...] | None = None

    @property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, H, W) for the whole frame. This is made anew each time, and can be large."""
        if self.box_masks is None:
            return None
        masks = np.zeros((len(self), self.info.height, self.info.width), np.bool_)
        for mask, box, inside in zip(masks, self.boxes, self.box_masks, strict=True):
            mask[pixels_of(box)] = inside
        return masks

    @property
    def nbytes(self) -> int:
        """The size of the arrays, and of any source frame that the info keeps."""
        arrays = self.boxes, self.scores, self.class_ids, self.keypoints, self.corners
        sizes = [each.nbytes for each in (*arrays, *(self.box_masks or ())) if each is not None]
        return sum(sizes) + kept_bytes((self.info,))

    def __len__(self) -> int:
        return len(self.scores)

    def crops(self, margin: float = 0.0) -> list[Frame]:
        """Return a view of the source frame for each box. `ForEach` takes this method as it is.

        Args:
            margin: Grow each box on each side by this share of its size.
        """
        if (frame := self.info.frame) is None:
            raise InputError(
                f"crops: the frame of {self.info.source!r} was not kept; "
                "give its decoder keep_frame=True"
            )
        if not len(self):
            return []
        whole, growth = frame.__copy__(), (self.boxes[:, 2:] - self.boxes[:, :2]) * margin
        whole.info = changed(frame.info, frame=frame, values=self.info.values)
        return [whole.crop(box) for box in self.boxes + np.hstack([-growth, growth])]

    @staticmethod
    def merge(pair: tuple[Any, Iterable["Detections | None"]], iou: float = 0.5) -> "Detections":
        """Join those of a frame's tiles or crops, as `ForEach` gives them, so each object is one.

        Two boxes of one class are the same object if they agree where their tiles overlap or meet.
        The object then has the box around both, and the higher score.

        Args:
            pair: Anything with the frame's `info`, and a list. A None in that is passed over.
            iou: They agree if their intersection over union is above this, there.
        """
        info = (
            getattr(pair[0], "info", None) if isinstance(pair, tuple) and len(pair) == 2 else None
        )
        parts = [] if info is None else [part for part in pair[1] if part is not None]
        if not isinstance(info, FrameInfo) or not all(type(part) is Detections for part in parts):
            raise ArgumentError(
                "Detections.merge: needs a frame and a list of Detections, as "
                f"ForEach(Tile(...), detector) gives them, not {pair!r:.80}"
            )
        groups = sorted(
            _same_objects(parts, iou), key=lambda group: -max(p.scores[n] for p, n in group)
        )
        joined = [np.array([part.boxes[n] for part, n in group]) for group in groups]
        boxes = np.array(
            [[*each[:, :2].min(0), *each[:, 2:].max(0)] for each in joined], np.float32
        )
        # The largest view of an object is the one that no tile's edge has cut.
        best = [group[areas(each).argmax()] for group, each in zip(groups, joined, strict=True)]

        def column(name: str) -> Any:
            if not parts or (like := getattr(parts[0], name)) is None:
                return None
            rows = [getattr(part, name)[n] for part, n in best]
            return np.array(rows, like.dtype).reshape(-1, *like.shape[1:])

        has_masks = bool(parts) and parts[0].box_masks is not None
        return Detections(
            boxes.reshape(-1, 4),
            np.array([max(part.scores[n] for part, n in group) for group in groups], np.float32),
            np.array([part.class_ids[n] for part, n in best], np.int64),
            tuple(part.labels[n] for part, n in best),
            info,
            column("keypoints"),
            column("corners"),
            tuple(map(_joined_mask, boxes, groups)) if has_masks else None,
        )

    def to_supervision(self) -> Any:
        """Return a copy as `supervision.Detections`, with any masks.

        Its data has the labels as "class_name", and any "keypoints", and corners as "xyxyxyxy".
        """
        more = {"keypoints": self.keypoints, "xyxyxyxy": self.corners}
        return _supervision().Detections(
            xyxy=self.boxes.copy(),
            mask=self.masks,
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            data={"class_name": np.array(self.labels, str)}
            | {name: array.copy() for name, array in more.items() if array is not None},
        )

    def to_supervision_keypoints(self) -> Any:
        """Return a copy as `supervision.KeyPoints`, which its annotators draw as skeletons."""
        if self.keypoints is None:
            raise InputError("to_supervision_keypoints: the model gives no key points")
        points, scores = self.keypoints[..., :2].copy(), self.keypoints[..., 2].copy()
        data = {"class_name": np.array(self.labels, str)}
        return _supervision().KeyPoints(points, self.class_ids.copy(), scores, data=data)

    def _repr_html_(self) -> str:
        info, objects = self.info, []
        rgb = None if info.frame is None else info.frame.to_rgb()
        for n, box in enumerate(self.boxes):
            colour = _showing.colour_of(int(self.class_ids[n]))
            if rgb is not None and self.box_masks is not None:
                inside, mask = rgb[pixels_of(box)], self.box_masks[n]
                inside[mask] = (
                    inside[mask] // 2 + np.frombuffer(bytes.fromhex(colour[1:]), "B") // 2
                )
            outline = (
                box[[[0, 1], [2, 1], [2, 3], [0, 3]]] if self.corners is None else self.corners[n]
            )
            points = np.empty((0, 3)) if self.keypoints is None else self.keypoints[n]
            label = f"{self.labels[n]}: {self.scores[n]:.2f}"
            objects.append((label, colour, outline, points[points[:, 2] > 0.5, :2]))
        caption = f"{len(self)} found in {info.source!r} at {info.time:.3f} s"
        hint = "; Decode(keep_frame=True) shows the picture" if rgb is None else ""
        return _showing.figure(_showing.with_outlines(rgb, info, objects), caption + hint)


def areas(boxes: NDArray[Any]) -> NDArray[Any]:
    sides: NDArray[Any] = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    product: NDArray[Any] = sides[..., 0] * sides[..., 1]
    return product


def intersections(one: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    low, high = np.maximum(one[..., :2], other[..., :2]), np.minimum(one[..., 2:], other[..., 2:])
    return np.concatenate([low, high], axis=-1)


def pixels_of(box: NDArray[Any]) -> tuple[slice, slice]:
    """Return the rows and the columns that a box touches."""
    left, top, right, bottom = box.tolist()
    return slice(math.floor(top), math.ceil(bottom)), slice(math.floor(left), math.ceil(right))


_Object = tuple[Detections, int]


def _same_objects(parts: list[Detections], iou: float) -> list[list[_Object]]:
    group_of = {(part, n): [(part, n)] for part in parts for n in range(len(part))}
    seam = np.array([-_SEAM, -_SEAM, _SEAM, _SEAM])
    for pair in itertools.combinations(filter(len, parts), 2):
        regions = (np.array(p.info.region or (0, 0, p.info.width, p.info.height)) for p in pair)
        if not areas(shared := intersections(*(region + seam for region in regions))):
            continue
        one, other = (intersections(part.boxes + seam, shared) for part in pair)
        common = areas(intersections(one[:, None], other))
        agree = common > iou * (areas(one)[:, None] + areas(other) - common)
        agree &= pair[0].class_ids[:, None] == pair[1].class_ids
        for n, m in np.argwhere(agree).tolist():
            if (kept := group_of[pair[0], n]) is not (absorbed := group_of[pair[1], m]):
                kept += absorbed
                group_of.update(dict.fromkeys(absorbed, kept))
    return list({id(group): group for group in group_of.values()}.values())


def _joined_mask(box: NDArray[Any], group: list[_Object]) -> NDArray[np.bool_]:
    rows, columns = pixels_of(box)
    mask = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.bool_)
    for part, n in group:
        assert part.box_masks is not None
        own = part.boxes[n].astype(float) - [columns.start, rows.start] * 2
        mask[pixels_of(own)] |= part.box_masks[n]
    return mask


def _supervision() -> Any:
    try:
        return importlib.import_module("supervision")
    except ImportError as error:
        raise ImportError(
            "to_supervision needs supervision; install streamkit-video's extra 'supervision'"
        ) from error
