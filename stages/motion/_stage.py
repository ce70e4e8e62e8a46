"""Motion as a stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stages._arguments import is_number
from stages.items._frame import Frame
from stages.motion._detector import MotionDetector, MotionOptions
from streamkit import ArgumentError, InputError, Stage, StageContext


@final
class Motion(Stage[Frame, Frame]):
    """Marks each frame as moving or still, by its own source's past. `is_moving` reads the mark.

    The luma is reduced to 64 cells along its longer side, and compared with that of the last half
    second or so. A source starts afresh, and still, when it reconnects or changes its size.
    The score is `info.values["moving_area"]`: the share of the watched cells that have changed.

    A sudden change of light is motion too. The default `area` is 5 of a 16:9 picture's 2,304 cells.

    Args:
        threshold: A cell has changed if it differs by more than this many of the 255 levels.
        area: The share of the watched cells that must change. One cell is the least.
        hold: The seconds for which frames still count as moving after the last change.
        mask: A 2-D array of any size, which is stretched over the picture. Only where it is not
            zero is watched. A dict gives masks by the sources' names, and others are watched whole.
    """

    def __init__(
        self,
        *,
        threshold: float = 12.0,
        area: float = 0.002,
        hold: float = 2.0,
        mask: ArrayLike | Mapping[str, ArrayLike] | None = None,
    ) -> None:
        for name, value, most in (("threshold", threshold, 255), ("area", area, 1)):
            if not (is_number(value) and 0 <= value <= most):
                raise ArgumentError(f"Motion: {name} must be from 0 to {most}, not {value!r}")
        if not (is_number(hold) and hold >= 0):
            raise ArgumentError(f"Motion: hold must be a number of seconds >= 0, not {hold!r}")
        self._masks: dict[str, NDArray[np.bool_]] = {}
        if isinstance(mask, Mapping):
            self._masks, mask = {name: _checked_mask(each) for name, each in mask.items()}, None
        shared = None if mask is None else _checked_mask(mask)
        self._options = MotionOptions(threshold=threshold, area=area, hold=hold, mask=shared)

    async def work(self, context: StageContext[Frame, Frame]) -> None:
        detectors: dict[str, MotionDetector] = {}

        async def mark(frame: Frame) -> None:
            if not isinstance(frame, Frame):
                raise InputError(f"Motion: needs a Frame, not {type(frame).__name__}")
            if (source := context.source) not in detectors:
                detectors[source] = self._new_detector(source)
            await context.emit(await context.queue.run(detectors[source].mark, frame, threads=1))

        async def forget(source: str, error: BaseException | None) -> None:
            detectors.pop(source, None)

        await context.each(mark, source_ended=forget)

    def _new_detector(self, source: str) -> MotionDetector:
        mask = self._masks.get(source, self._options.mask)
        return MotionDetector(replace(self._options, mask=mask))


def is_moving(item: Any) -> bool:
    """Return `Motion`'s verdict on a frame, given the frame, a result of it, or its info."""
    values = getattr(getattr(item, "info", item), "values", None)
    if not isinstance(values, Mapping) or "moving" not in values:
        raise InputError(
            f"is_moving: this {type(item).__name__} has no verdict; put Motion() before it"
        )
    return bool(values["moving"])


def _checked_mask(given: Any) -> NDArray[np.bool_]:
    try:
        mask = np.asarray(given)
    except ValueError:
        mask = np.asarray(None)
    if mask.ndim != 2 or mask.dtype.kind not in "biuf":
        raise ArgumentError(
            "Motion: mask must be a 2-D array of numbers or booleans, such as a grey image, "
            f"not {type(given).__name__} of shape {mask.shape}"
        )
    if not mask.any():
        raise ArgumentError("Motion: mask is zero everywhere, so nothing would be watched")
    return mask.astype(np.bool_)
