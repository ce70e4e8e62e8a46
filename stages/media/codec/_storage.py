"""Which planar pixel format holds all that each of FFmpeg's formats does."""

import functools
from typing import Literal, NamedTuple

import av
from av.video.format import names

from stages.items._pixel_format import PixelFormat

_DEPTHS = (8, 9, 10, 12, 14, 16)


class Storage(NamedTuple):
    """How to get at the samples of one of FFmpeg's formats.

    Attributes:
        convert_to: The format to ask libswscale for, or None if the planes serve as they are.
        growth: The factors, down and across, by which chroma must grow to reach `format`. Only
            4:1:1 and 4:1:0 need that: a crop could not cut their chroma at every even place.
        has_alpha: The last plane is alpha, and it is wanted.
    """

    format: PixelFormat
    convert_to: str | None
    growth: tuple[int, int]
    has_alpha: bool


@functools.cache
def storage_of(name: str, *, wants_alpha: bool) -> Storage:
    form = av.VideoFormat(name)
    alpha = wants_alpha and has_alpha(name)
    model: Literal["yuv", "rgb", "gray"] = "yuv"
    pitches = 4 // form.chroma_height(4), 4 // form.chroma_width(4)
    if form.is_rgb or form.has_palette or name.startswith("xyz") or (is_gray(name) and alpha):
        model, pitches = "rgb", (1, 1)  # FFmpeg has no planar format of gray and alpha.
    elif is_gray(name):
        model, pitches = "gray", (2, 2)
    bits = form.bits_per_pixel if form.is_bayer else max(part.bits for part in form.components)
    down, across = (min(pitch, 2) for pitch in pitches)
    growth = pitches[0] // down, pitches[1] // across
    candidates = (PixelFormat(model, each, across, down) for each in _DEPTHS if each >= bits)
    planar = next(
        (each for each in candidates if _name_of(each, alpha) in names),
        PixelFormat(model, 16, across, down),
    )
    is_planar = name.replace("yuvj", "yuv") in (planar.name, _name_of(planar, True))
    serves = is_planar or name in ("nv12", "yuv410p", "yuv411p", "yuvj411p")
    return Storage(planar, None if serves else _name_of(planar, alpha), growth, alpha)


@functools.cache
def has_alpha(name: str) -> bool:
    form = av.VideoFormat(name)
    return form.has_palette or any(part.is_alpha for part in form.components)


def is_gray(name: str) -> bool:
    return name.startswith(("gray", "ya", "mono"))


def _name_of(planar: PixelFormat, with_alpha: bool) -> str:
    name = planar.name
    return name.replace("yuv", "yuva").replace("gbr", "gbra") if with_alpha else name
