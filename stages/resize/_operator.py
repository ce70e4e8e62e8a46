"""Launches a resize on a device queue. `Resize` and `MluResize` share this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane
from stages.kernels._resize import resize_planes
from stages.transform._resizing import prepare_batch, resized_info
from stages.transform._specs import ResizeSpec
from streamkit import DeviceQueue


@dataclass(frozen=True)
class ResizeOperator:
    """A spec, with the cores and the memory channel of a card that its launches use."""

    spec: ResizeSpec
    cores: int
    channel: int | None

    async def run(
        self, queue: DeviceQueue, frames: Sequence[Frame | ResizedFrame], into: Sequence[Plane] = ()
    ) -> FrameBatch:
        """Resize `frames`, which are on the device, in one launch: `into` Y and UV if given."""
        spec, device = self.spec, queue.device
        for size in {(frame.width, frame.height) for frame in frames if isinstance(frame, Frame)}:
            device.profile.check_resize(size, (spec.width, spec.height))
        shapes = (len(frames), *spec.luma_shape), (len(frames), *spec.chroma_shape)
        y, uv = into or await device.empty(*((shape, np.uint8) for shape in shapes))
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
        infos = [resized_info(spec, frame) for frame in frames]
        matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
        return FrameBatch(y, uv, infos, matrices, ranges, subsampling=spec.subsampling)


def resize_batch(
    spec: ResizeSpec, frames: Sequence[Frame | ResizedFrame], y: Plane, uv: Plane
) -> None:
    """The host's form of the kernel "Resize"."""
    resize_planes(prepare_batch(spec, frames, y, uv))
