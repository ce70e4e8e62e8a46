"""Launches the resize of a batch in which some frames are not 8-bit 4:2:0."""

from collections.abc import Sequence

import numpy as np

from stages.items._copying import frozen
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import AnyPlane, chroma_shape
from stages.resize._operator import ResizeOperator
from stages.transform._resizing import plain_format, resize_frame, resized_format, resized_info
from stages.transform._specs import ResizeSpec
from streamkit import DeviceQueue


async def resize_any_formats(
    operator: ResizeOperator, queue: DeviceQueue, frames: Sequence[Frame | ResizedFrame]
) -> FrameBatch:
    """Resize `frames`, which are on the device, in one launch. Each result has its own format."""
    spec, device = operator.spec, queue.device
    for size in {(frame.width, frame.height) for frame in frames if isinstance(frame, Frame)}:
        device.profile.check_resize(size, (spec.width, spec.height))
    formats = [
        resized_format(spec, frame._format) if isinstance(frame, Frame) else frame.layout.format
        for frame in frames
    ]
    if is_plain := set(formats) == {plain_format(spec)}:
        shapes = (len(frames), *spec.luma_shape), (len(frames), *spec.chroma_shape)
        planes = await device.empty(*((shape, np.uint8) for shape in shapes))
    else:
        planes = await device.empty(
            *((spec.luma_shape, each.dtype) for each in formats),
            *((chroma_shape(*spec.luma_shape, not each.is_420), each.dtype) for each in formats),
        )
    y, uv = planes if is_plain else (planes[: len(frames)], planes[len(frames) :])
    await queue.run(
        resize_each,
        spec,
        frames,
        y,
        uv,
        writes=(y, uv),
        kernel="Resize",
        cores=operator.cores,
        channel=operator.channel,
    )
    infos = [resized_info(spec, frame) for frame in frames]
    matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
    if is_plain:
        return FrameBatch(
            planes[0], planes[1], infos, matrices, ranges, subsampling=spec.subsampling
        )
    pairs = zip(map(frozen, y), map(frozen, uv), strict=True)
    resized = map(Frame._from_planes, pairs, matrices, ranges, infos, formats)
    return FrameBatch._of_frames(list(resized), spec.subsampling)


def resize_each(
    spec: ResizeSpec,
    frames: Sequence[Frame | ResizedFrame],
    y: Sequence[AnyPlane] | AnyPlane,
    uv: Sequence[AnyPlane] | AnyPlane,
) -> None:
    for frame, luma, chroma in zip(frames, y, uv, strict=True):
        if isinstance(frame, ResizedFrame):
            frame.copy_to(luma, chroma)
        else:
            resize_frame(spec, frame, luma, chroma)
