"""Turns separate U and V planes into the one chroma plane of NV12."""

from stages.kernels._checks import AnyPlane


def interleave_chroma(u: AnyPlane, v: AnyPlane, uv: AnyPlane) -> None:
    """Fill the dense plane `uv` with U, V, U, V. All three are uint8, or all are uint16."""
    # numpy has vector loops for whole pairs, but none for writing every second sample.
    pairs = uv.view("<u2" if uv.itemsize == 1 else "<u4")
    pairs[...] = v
    pairs <<= 8 * uv.itemsize
    pairs |= u
