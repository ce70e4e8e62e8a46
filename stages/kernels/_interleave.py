"""Turns separate U and V planes into the one chroma plane of NV12."""

from stages.kernels._checks import Plane


def interleave_chroma(u: Plane, v: Plane, uv: Plane) -> None:
    """Fill the dense plane `uv` with U, V, U, V."""
    # numpy has vector loops for whole 16-bit pairs, but none for writing every second byte.
    pairs = uv.view("<u2")
    pairs[...] = v
    pairs <<= 8
    pairs |= u
