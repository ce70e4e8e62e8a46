"""Pure rules about tensor sizes. Nothing here touches a device or an event loop."""

from streamkit.tensor._alignment import align_up, fpga_channels

__all__ = ["align_up", "fpga_channels"]
