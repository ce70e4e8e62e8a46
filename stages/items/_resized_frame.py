"""What a decoder emits when it has done the work of the next `Resize`."""

from typing import final

from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import Copyable
from stages.items._info import FrameInfo
from stages.kernels._checks import Plane


@final
class ResizedFrame(Copyable):
    """A future row of a `FrameBatch`. Only the `Resize` that it was made for ever receives it.

    Attributes:
        y: Luma, read-only.
        uv: Interleaved chroma, read-only, in the subsampling that the `Resize` asked for.
        info: The frame's info, with the resize in its geometry.
        nbytes: The size of both planes.
    """

    def __init__(
        self,
        y: Plane,
        uv: Plane,
        color_matrix: ColorMatrix,
        color_range: ColorRange,
        info: FrameInfo,
    ) -> None:
        self.y = y
        self.uv = uv
        self.color_matrix = color_matrix
        self.color_range = color_range
        self.info = info
        self.nbytes = y.size + uv.size
