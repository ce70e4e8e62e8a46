"""The tone mapping that an HDR frame carries until its pixels are needed."""

from dataclasses import dataclass

import numpy as np

from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import frozen
from stages.items._picture import Picture
from stages.items._pixel_format import PixelFormat
from stages.transform._tone_map import BT2020, HdrTransfer, tone_map

SDR_MATRIX: ColorMatrix = "bt709"
SDR_RANGE: ColorRange = "limited"


@dataclass(frozen=True)
class ToSdr:
    """Holds the tags of the HDR planes, since their frame has those of the result."""

    transfer: HdrTransfer
    matrix: ColorMatrix
    color_range: ColorRange
    primaries: int = BT2020

    def __call__(self, picture: Picture) -> Picture:
        hdr = picture._replace(matrix=self.matrix, color_range=self.color_range)
        if hdr.format.model == "rgb" or (hdr.format.model == "yuv" and hdr.matrix != "bt2020"):
            rgb = Picture.of_rgb(hdr.to_rgb(16), "bt2020", "full")
            hdr = rgb.as_yuv(PixelFormat("yuv", 16, 1, 1))
        y, uv, full_chroma = hdr.for_kernels()
        pitch = 1 if full_chroma else 2
        result = PixelFormat("yuv", sdr_bits(picture.format), pitch, pitch)
        targets = np.empty(y.shape, result.dtype), np.empty(uv.shape, result.dtype)
        tone_map(
            y,
            [uv],
            *targets,
            transfer=self.transfer,
            depth=hdr.format.bits,
            color_range=hdr.color_range,
            full_chroma=full_chroma,
            primaries=self.primaries,
        )
        return Picture(tuple(map(frozen, targets)), result, SDR_MATRIX, SDR_RANGE)


def sdr_bits(hdr: PixelFormat) -> int:
    return 8 if hdr.bits == 8 else 16
