"""What is done to candidate boxes, whichever model gave them."""

import numpy as np
from numpy.typing import NDArray

from stages.detect._styles import Candidates, Floats
from stages.items._info import FrameInfo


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
