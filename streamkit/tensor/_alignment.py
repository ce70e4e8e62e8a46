"""Rounding sizes up to what hardware wants."""

from streamkit._arguments import whole


def align_up(value: int, alignment: int) -> int:
    """Return the smallest multiple of `alignment` that is at least `value`."""
    value = whole("align_up", "value", value, least=0)
    alignment = whole("align_up", "alignment", alignment)
    return -(-value // alignment) * alignment


def fpga_channels(channels: int) -> int:
    """Return the channel count that paddle-mobile's FPGA stores `channels` in.

    That is 16, 32 or 64, and from there the next multiple of 128: 48 becomes 64, not 48.
    """
    channels = whole("fpga_channels", "channels", channels)
    return next((lanes for lanes in (16, 32, 64) if channels <= lanes), align_up(channels, 128))


def nv12_size(
    width: int, height: int, *, width_stride: int | None = None, height_stride: int | None = None
) -> int:
    """Return the bytes of one NV12 picture. Chroma is rounded up, so 5x5 takes 43 and not 37.

    Args:
        width_stride: The bytes from one row to the next, in both planes.
        height_stride: The rows that luma takes up. Chroma follows, with half as many.
    """
    width, height = whole("nv12_size", "width", width), whole("nv12_size", "height", height)
    luma_row, chroma_row = width, align_up(width, 2)
    if width_stride is not None:
        luma_row = chroma_row = whole("nv12_size", "width_stride", width_stride, least=chroma_row)
    if height_stride is not None:
        height = whole("nv12_size", "height_stride", height_stride, least=height)
    return luma_row * height + chroma_row * ((height + 1) // 2)
