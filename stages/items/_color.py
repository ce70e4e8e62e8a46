"""Colour matrices and ranges."""

from typing import Literal

ColorMatrix = Literal["bt601", "bt709", "bt2020", "smpte240m", "fcc", "ycgco"]
ColorRange = Literal["limited", "full"]

# The luma coefficients Kr and Kb, from ITU-T H.273.
_LUMA_COEFFICIENTS: dict[ColorMatrix, tuple[float, float]] = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
MATRICES: tuple[ColorMatrix, ...] = (*_LUMA_COEFFICIENTS, "ycgco")
BLACK: dict[ColorRange, int] = {"limited": 16, "full": 0}


def conversion(color: str, matrix: ColorMatrix, color_range: ColorRange) -> list[tuple[float, ...]]:
    """Return the black level and the gains of Y, U and V for each channel of `color`.

    They give values in 0..255.
    """
    luma, chroma = (255 / 219, 255 / 224) if color_range == "limited" else (1.0, 1.0)
    if matrix == "ycgco":
        gains = {"r": (-chroma, chroma), "g": (chroma, 0.0), "b": (-chroma, -chroma)}
    else:
        red, blue = _LUMA_COEFFICIENTS[matrix]
        green = 1 - red - blue
        u, v = 2 * (1 - blue) * chroma, 2 * (1 - red) * chroma
        gains = {"r": (0.0, v), "g": (-u * blue / green, -v * red / green), "b": (u, 0.0)}
    channels = [(0.0, 0.0)] if color == "gray" else [gains[letter] for letter in color]
    return [(BLACK[color_range], luma, *channel) for channel in channels]
