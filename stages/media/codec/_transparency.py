"""Lays a transparent picture over a colour."""

import av
import numpy as np

from stages._errors import DecodeError
from stages.items._picture import Picture
from stages.items._pixel_format import PixelFormat, rgb_format
from stages.kernels._checks import AnyPlane
from stages.media.demux._streams import StreamFacts

Background = tuple[int, int, int]
WHITE: Background = (255, 255, 255)

# FFmpeg's own decoders of these codecs pass over the alpha that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def alpha_decoder(shown: str, facts: StreamFacts, background: Background | None) -> str | None:
    """Return the name of the decoder that reads the video's alpha, or None for the usual one."""
    if background is None or not facts.has_side_alpha:
        return None
    if facts.codec not in ("vp8", "vp9", "av1"):  # Matroska also marks those with their own alpha.
        return None
    if (name := _ALPHA_DECODERS.get(facts.codec)) not in av.codecs_available:
        raise DecodeError(
            f"cannot decode {shown}: it is transparent, and this FFmpeg has no decoder that reads "
            f"the alpha of {facts.codec}; background=None gives the colours without it"
        )
    return name


def format_over_background(source: PixelFormat) -> PixelFormat:
    """The result is RGB, so that a transparent pixel is exactly the background."""
    return rgb_format(8 if source.bits == 8 else 16)


def over_background(picture: Picture, alpha: AnyPlane, background: Background) -> list[AnyPlane]:
    """Return the G, B and R planes of the mixture. The coded values are mixed, as browsers do.

    Args:
        alpha: Not premultiplied, and of the picture's own depth.
    """
    result, opaque = format_over_background(picture.format), 2**picture.format.bits - 1
    rgb = picture.tone_mapped().to_rgb(result.bits, planar=True)
    shown = alpha.astype(np.uint16 if result.bits == 8 else np.uint32).clip(0, opaque)
    hidden = opaque - shown
    for plane, level in zip(rgb, background, strict=True):
        sample = shown.dtype.type(level * (2**result.bits - 1) // 255)
        plane[:] = (plane * shown + hidden * sample + opaque // 2) // opaque
    return [rgb[1], rgb[2], rgb[0]]
