"""Pure rules about tensors. Nothing here touches a device or an event loop.

Axes are in numpy's order, slowest first, everywhere.
"""

from streamkit.tensor._alignment import align_up, fpga_channels, nv12_size
from streamkit.tensor._packing import pack4, unpack4
from streamkit.tensor._quant import Quant
from streamkit.tensor._spec import TensorSpec
from streamkit.tensor._windows import needs_broadcast, output_size, same_padding

__all__ = [
    "Quant",
    "TensorSpec",
    "align_up",
    "fpga_channels",
    "needs_broadcast",
    "nv12_size",
    "output_size",
    "pack4",
    "same_padding",
    "unpack4",
]
