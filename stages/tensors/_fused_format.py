"""How `Format` deals with frames that were resized before their batch was complete."""

import math
import weakref
from typing import Any

from numpy.typing import NDArray

from stages._limits import check_size
from stages.items._frame_batch import FrameBatch
from stages.items._tensor_batch import TensorBatch
from stages.transform._formatting import format_resized
from stages.transform._fusion import FormatOffer, finished_tensors
from stages.transform._specs import FormatSpec, Transform
from streamkit import StageContext

# The decoders are given blank arrays of this size in all, and one launch formats no more. So a
# larger batch is allocated only when the stage's output has room for it.
_AHEAD_BYTES, _AHEAD_FRAMES = 6_000_000, 32


class FusedFormat:
    """Serves one run of a `Format`. It makes the stage's offer, and keeps that supplied."""

    def __init__(self, spec: FormatSpec, context: StageContext[Any, TensorBatch]) -> None:
        self._spec = spec
        self._transform = Transform(None, spec)
        self._context = context
        self._offer = FormatOffer(spec)
        self._formatted = weakref.WeakKeyDictionary[FrameBatch, NDArray[Any]]()
        # These are the blanks that have not come back. One whose frames are dropped disappears.
        self._lent = weakref.WeakValueDictionary[int, NDArray[Any]]()
        self._guesses_fail = False
        context.offer(self._offer)

    async def format(self, batch: FrameBatch) -> TensorBatch:
        if (array := finished_tensors(batch)) is not None:
            self._context.count_fused(len(batch))
            self._lent.pop(id(array), None)
            out = self._transform.batch(array, batch.infos)
        else:
            if any(frame.tensors is not None for frame in batch._resized):
                self._guesses_fail = True
                self._offer.blanks.clear()
            array = self._formatted.pop(batch, None)
            out = (
                await self._launch(batch)
                if array is None
                else self._transform.batch(array, batch.infos)
            )
        await self._lend_blanks(out.array)
        return out

    async def _launch(self, batch: FrameBatch) -> TensorBatch:
        """Format `batch`, and with it the small batches that are waiting behind it."""
        out = self._transform.batch(await self._allocate(batch), batch.infos)
        later: dict[FrameBatch, NDArray[Any]] = {}
        coming = [each for reference in self._offer.coming if (each := reference()) is not None]
        if batch in coming:
            for each in coming[coming.index(batch) + 1 :][: _AHEAD_BYTES // out.array.nbytes - 1]:
                is_alike = (len(each), each.width, each.height) == (len(out), out.width, out.height)
                if out.array.nbytes > _AHEAD_BYTES or not is_alike or each._resized[-1].tensors:
                    break
                later[each] = await self._allocate(each)
        work = [(each._resized, array) for each, array in ((batch, out.array), *later.items())]
        writes = [array for _, array in work]
        await self._context.queue.run(
            format_resized, self._spec, work, writes=writes, kernel="Format"
        )
        self._formatted.update(later)
        return out

    async def _allocate(self, batch: FrameBatch) -> NDArray[Any]:
        shape, dtype = self._spec.row_shape(batch.width, batch.height), self._spec.storage
        check_size("Format", len(batch), math.prod(shape) * dtype.itemsize)
        return (await self._context.device.empty(((len(batch), *shape), dtype)))[0]

    async def _lend_blanks(self, like: NDArray[Any]) -> None:
        context, offer = self._context, self._offer
        if len(like) != offer.batch_size:
            return
        wanted = min(_AHEAD_BYTES // like.nbytes, max(1, _AHEAD_FRAMES // len(like)))
        if self._guesses_fail:
            context.count_fused(0, why_not="its batches are not runs of one source's frames")
        elif not wanted:
            context.count_fused(0, why_not="its batches are too large to make ahead")
        else:
            while len(self._lent) < wanted:
                (blank,) = await context.device.empty((like.shape, like.dtype))
                self._lent[id(blank)] = blank
                offer.blanks.append(blank)
