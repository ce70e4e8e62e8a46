"""What `Resize` and `Format` offer to the decoders before them, for one run.

A decoder resizes every frame as it comes out, while that is still in the cache. It also formats
the batches that are next in line, into arrays that `Format` has put by. Frames that must wait their
turn stay as NV12, at an eighth of the size of float32, and `Format` does those itself.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stages.items._frame_batch import FrameBatch
from stages.items._resized_frame import ResizedFrame
from stages.transform._formatting import format_resized
from stages.transform._pool import FramePool
from stages.transform._specs import FormatSpec, ResizeSpec

# The link between the two stages holds no more batches than this.
_MOST_COMING = 16


class FormatOffer:
    """Is shared by a `Format`, the `Resize` before it, and the decoders before that.

    Attributes:
        batch_size: The `Resize`'s, once a decoder has taken the offer. Until then it is 0.
        blanks: Arrays for whole batches. `Format` adds them, and decoders take them.
        coming: The batches that the `Resize` has emitted last, so that `Format` can do several
            small ones in one launch.
    """

    def __init__(self, spec: FormatSpec) -> None:
        self.spec = spec
        self.batch_size = 0
        self.blanks: list[NDArray[Any]] = []
        self.coming: deque[weakref.ref[FrameBatch]] = deque(maxlen=_MOST_COMING)


class ResizeOffer(NamedTuple):
    """`take_format` returns the offer of a `Format` that comes next. Call it on the event loop."""

    spec: ResizeSpec
    batch_size: int
    take_format: Callable[[], FormatOffer | None]


class Fusion:
    """The work that one source's decoders have taken over. Make it on the event loop."""

    def __init__(self, offer: ResizeOffer) -> None:
        self.resize = offer.spec
        # The decoders take turns at having frames that wait, so they need only one stock.
        self.pool = FramePool()
        self.batch_size = offer.batch_size
        self._format = offer.take_format()
        if self._format is not None:
            self._format.batch_size = offer.batch_size
        self._batch: list[ResizedFrame] = []
        self._next_position = 0

    def add(self, frame: ResizedFrame, position: int) -> None:
        """Format the batch that `frame` ends, if it ends one. One thread at a time may call this.

        This guesses that the `Resize` will batch the source's frames in order, with no others
        between them. `finished_tensors` checks the guess, so a wrong one only wastes the work.

        Args:
            position: How many frames the source emits before this one.
        """
        offer, size, batch = self._format, self.batch_size, self._batch
        if offer is None or not offer.blanks or not frame.layout.is_plain:
            batch.clear()
            return
        if position != self._next_position:
            batch.clear()
        self._next_position = position + 1
        batch.append(frame)
        if (position + 1) % size:
            return
        self._batch = []
        if len(batch) < size or any(each.layout is not frame.layout for each in batch):
            return
        try:
            array = offer.blanks.pop()
        except IndexError:  # Another source's decoder took the last one.
            return
        if array.shape[1:] == offer.spec.row_shape(frame.layout.width, frame.layout.height):
            format_resized(offer.spec, [(batch, array)])
            frame.tensors = [each.info for each in batch], array


def finished_tensors(batch: FrameBatch) -> NDArray[Any] | None:
    """Return the array that a decoder has formatted for exactly these frames, if there is one."""
    if (tensors := batch._resized[-1].tensors) is None:
        return None
    infos, array = tensors
    return (
        array if len(infos) == len(batch) and all(map(operator.is_, infos, batch.infos)) else None
    )
