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
