"""What is known about a frame, whatever is done to its pixels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamkit import ArgumentError

if TYPE_CHECKING:
    from stages.items._frame import Frame

Box = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Geometry:
    """Takes a point of the upright source frame to the current picture: `x * scale_x + offset_x`.

    Coordinates are continuous: (0, 0) is the top left corner of the first pixel.
    """

    scale_x: float = 1.0
    scale_y: float = 1.0
    offset_x: float = 0.0
    offset_y: float = 0.0

    def to_source(self, points: ArrayLike) -> NDArray[np.float64]:
        """Map points back to the source frame. The last axis is x, y, or x, y, x, y for boxes."""
        given = np.asarray(points, np.float64)
        if not given.ndim or given.shape[-1] % 2:
            raise ArgumentError(f"to_source: needs x, y pairs on the last axis, not {given.shape}")
        pairs = given.reshape(-1, 2) - (self.offset_x, self.offset_y)
        return (pairs / (self.scale_x, self.scale_y)).reshape(given.shape)

    def then(self, later: "Geometry") -> "Geometry":
        """Return this step followed by `later`."""
        return Geometry(
            self.scale_x * later.scale_x,
            self.scale_y * later.scale_y,
            self.offset_x * later.scale_x + later.offset_x,
            self.offset_y * later.scale_y + later.offset_y,
        )


_IDENTITY = Geometry()


@dataclass(frozen=True, slots=True, kw_only=True)
class FrameInfo:
    """Travels with a frame through every stage.

    Attributes:
        source: The source's name.
        time: Seconds from the source's first frame, whatever the sampling.
        index: The frame's place in a full sequential read, or None if that is unknown.
        arrived: When the frame was decoded, on the device's clock, which all sources share.
        width: The upright source frame's width.
        height: The upright source frame's height.
        pixel_aspect: The width of the source frame's pixels over their height.
        interlaced: The source frame is two fields, woven together.
        color_transfer: The video's tag by FFmpeg's name, such as "bt709", or None. No stage
            applies it. The same holds for `color_primaries`.
        region: For a crop or a tile, its left, top, right and bottom on the source frame.
        geometry: What has been done to the picture's size and place so far.
        frame: The source frame, if `Decode` was given `keep_frame`.
        others: After `Concat`, the infos of the frames that were joined to this one.
    """

    source: str
    time: float = 0.0
    index: int | None = None
    arrived: float = 0.0
    width: int
    height: int
    pixel_aspect: float = 1.0
    interlaced: bool = False
    color_transfer: str | None = None
    color_primaries: str | None = None
    region: Box | None = None
    geometry: Geometry = _IDENTITY
    frame: "Frame | None" = field(default=None, repr=False, compare=False)
    others: "tuple[FrameInfo, ...]" = ()

    @property
    def hdr(self) -> bool:
        """Whether the transfer is PQ or HLG. Such frames are not tone-mapped."""
        return self.color_transfer in ("smpte2084", "arib_std_b67")


def moved(info: FrameInfo, step: Geometry, region: Box | None = None) -> FrameInfo:
    """Return `info` with `step` added to its geometry, and to that of each of its `others`."""
    # This runs for every frame, and dataclasses.replace takes three times as long.
    return FrameInfo(
        source=info.source,
        time=info.time,
        index=info.index,
        arrived=info.arrived,
        width=info.width,
        height=info.height,
        pixel_aspect=info.pixel_aspect,
        interlaced=info.interlaced,
        color_transfer=info.color_transfer,
        color_primaries=info.color_primaries,
        region=region or info.region,
        geometry=step if info.geometry is _IDENTITY else info.geometry.then(step),
        frame=info.frame,
        others=info.others and tuple(moved(other, step) for other in info.others),
    )


def kept_bytes(infos: tuple[FrameInfo, ...]) -> int:
    """Return the size of the source frames that `infos` keep alive."""
    return sum(
        (0 if info.frame is None else info.frame.nbytes) + kept_bytes(info.others)
        for info in infos
        if info.frame is not None or info.others
    )
