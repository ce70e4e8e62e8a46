"""Launches a resize on a device queue. `Resize` and `MluResize` share this."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._frame_run import Stack
from stages.items._info import Infos, moved
from stages.kernels._checks import AnyPlane, Plane, chroma_shape
from stages.transform._resizing import resize_batch, resize_step, resized_format
from stages.transform._specs import ResizeSpec
from streamkit import DeviceQueue


@dataclass(frozen=True)
class ResizeOperator:
    """A spec, with the cores and the memory channel of a card that its launches use."""

    spec: ResizeSpec
    cores: int
    channel: int | None

    async def run(
        self, queue: DeviceQueue, frames: Sequence[Frame], into: Sequence[Plane] = ()
    ) -> FrameBatch:
        """Resize `frames`, which are on the device, in one launch: `into` Y and UV if given."""
        spec, device = self.spec, queue.device
        for size in {(frame.width, frame.height) for frame in frames}:
            device.profile.check_resize(size, (spec.width, spec.height))
        # Each result keeps its frame's depth, so each format gets arrays of its own.
        formats = [resized_format(spec, frame._format) for frame in frames]
        groups = [(result, len(list(group))) for result, group in itertools.groupby(formats)]
        shapes = [
            ((count, *shape), result.dtype)
            for result, count in groups
            for shape in (spec.luma_shape, chroma_shape(*spec.luma_shape, not result.is_420))
        ]
        planes = into or await device.empty(*shapes)
        stacks = [Stack(planes[2 * n : 2 * n + 2], *group) for n, group in enumerate(groups)]
        y, uv = planes if len(stacks) == 1 else (_rows(planes[0::2]), _rows(planes[1::2]))
        await queue.run(
            resize_batch,
            spec,
            frames,
            y,
            uv,
            writes=(y, uv),
            kernel="Resize",
            cores=self.cores,
            channel=self.channel,
        )
        infos = Infos.of(moved(frame.info, resize_step(spec, frame)) for frame in frames)
        matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
        return FrameBatch._of(stacks, infos, matrices, ranges, spec.subsampling)


def _rows(arrays: Sequence[AnyPlane]) -> list[AnyPlane]:
    return [array[n] for array in arrays for n in range(len(array))]
