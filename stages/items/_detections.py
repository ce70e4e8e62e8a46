"""The objects that were found in one frame."""

import importlib
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages.items._copying import Copyable
from stages.items._info import FrameInfo, kept_bytes


@final
@dataclass(frozen=True, eq=False)
class Detections(Copyable):
    """The objects in one frame, crop or tile, the likeliest first. `len` is their number.

    Attributes:
        boxes: (N, 4) float32: left, top, right and bottom, in pixels of the upright source frame.
        scores: (N,) float32, from 0 to 1.
        class_ids: (N,) int64.
        labels: Each object's class by name. A class without a name has its number, as text.
        info: The frame's info.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    labels: tuple[str, ...]
    info: FrameInfo

    @property
    def nbytes(self) -> int:
        """The size of the arrays, and of any source frame that the info keeps."""
        arrays = self.boxes, self.scores, self.class_ids
        return sum(array.nbytes for array in arrays) + kept_bytes((self.info,))

    def __len__(self) -> int:
        return len(self.scores)

    def to_supervision(self) -> Any:
        """Return a copy as `supervision.Detections`, with the labels as its "class_name"."""
        try:
            supervision = importlib.import_module("supervision")
        except ImportError as error:
            raise ImportError(
                "to_supervision needs supervision; install streamkit-video's extra 'supervision'"
            ) from error
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            data={"class_name": np.array(self.labels, str)},
        )
