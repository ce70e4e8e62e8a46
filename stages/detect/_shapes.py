"""Takes boxes and masks from a model's input to the source frame, and finds duplicates."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.detect._layouts import Candidates, Floats
from stages.items._detections import areas, intersections, pixels_of
from stages.items._info import FrameInfo


def on_source(boxes: Floats, info: FrameInfo) -> Floats:
    """Map boxes from the model's input to the source frame, and clip them to its crop or tile."""
    left, top, right, bottom = info.region or (0, 0, info.width, info.height)
    # Sorting puts the corners of a mirrored picture's boxes back in order.
    corners = np.sort(info.geometry.to_source(boxes).reshape(-1, 2, 2), axis=1)
    lowest = min(left, right), min(top, bottom)
    highest = max(left, right), max(top, bottom)
    return np.clip(corners, lowest, highest).reshape(-1, 4)


def rotated_corners(found: Candidates) -> Floats:
    """Return (N, 4, 2): each box, turned about its centre from the x axis towards the y axis."""
    low, high = found.boxes[:, :2], found.boxes[:, 2:]
    offsets = ((high - low) / 2)[:, None] * [(1, 1), (1, -1), (-1, -1), (-1, 1)]
    turned = (offsets @ [1, 1j]) * np.exp(1j * found.more.astype(float))
    corners: Floats = ((low + high) / 2)[:, None] + np.stack([turned.real, turned.imag], axis=2)
    return corners


def mask_in(
    box: NDArray[Any], logits: NDArray[Any], input_size: tuple[int, ...], info: FrameInfo
) -> NDArray[np.bool_]:
    """Return where `logits`, stretched over the model's input, is above 0 within `box`."""
    step, (rows, columns) = info.geometry, pixels_of(box)
    axes = (rows, step.scale_y, step.offset_y), (columns, step.scale_x, step.offset_x)
    for (part, scale, offset), side in zip(axes, input_size[::-1], strict=True):
        count, centres = len(logits), np.arange(part.start, part.stop) + 0.5
        places = ((centres * scale + offset) * count / side - 0.5).clip(0, count - 1)
        before = places.astype(int)
        share = (places - before).astype(np.float32)[:, None]
        after = np.minimum(before + 1, count - 1)
        logits = (logits[before] * (1 - share) + logits[after] * share).T
    mask: NDArray[np.bool_] = logits > 0
    return mask


def without_duplicates(
    found: Candidates, iou: float, limit: int, *, rotated: bool = False
) -> NDArray[np.intp]:
    """Return the rows that non-maximum suppression keeps, of candidates in order of score.

    It stops at `limit` rows, so its time is at most that many passes over the candidates.
    """
    kept: list[int] = []
    sizes, waiting = areas(found.boxes), np.arange(len(found.scores))
    clouds = _as_gaussians(found) if rotated else None
    while len(waiting) and len(kept) < limit:
        best, rest = waiting[0], waiting[1:]
        kept.append(int(best))
        if clouds is None:
            shared = areas(intersections(found.boxes[best], found.boxes[rest]))
            overlaps = shared > iou * (sizes[best] + sizes[rest] - shared)
        else:
            overlaps = _probable_iou(clouds[:, best, None], clouds[:, rest]) > iou
        waiting = rest[~(overlaps & (found.class_ids[rest] == found.class_ids[best]))]
    return np.array(kept, np.intp)


def _as_gaussians(found: Candidates) -> Floats:
    """Return the rows x, y, and the covariances xx, yy and xy of the points in each rotated box."""
    corners = rotated_corners(found)
    centres = corners.mean(axis=1)
    x, y = (corners - centres[:, None]).transpose(2, 0, 1)
    return np.array([*centres.T, *((a * b).mean(axis=1) / 3 for a, b in ((x, x), (y, y), (x, y)))])


def _probable_iou(one: Floats, others: Floats) -> Floats:
    """This is ProbIoU, with which YOLO trains: one less the Gaussians' Hellinger distance."""
    dx, dy = one[:2] - others[:2]
    xx, yy, xy = mean = (one[2:] + others[2:]) / 2
    joint, own, theirs = (
        (c[0] * c[1] - c[2] ** 2).clip(1e-12) for c in (mean, one[2:], others[2:])
    )
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / joint
    likeness = np.exp(-apart / 8) * np.sqrt(np.sqrt(own * theirs) / joint)
    overlap: Floats = 1 - np.sqrt((1 - likeness).clip(0))
    return overlap
