"""The compiled kernels of one OpenCL device."""

import threading
from typing import Any

from stages.opencl._grid import SLOTS, Grid, kernel_source
from streamkit.tensor import align_up

# Some drivers compile a kernel again for each size of work-group, so all launches use one.
_GROUP_WIDTH, _GROUP_HEIGHT = 32, 4


class Program:
    """Compiles `kernels.cl`, and launches its kernels from any thread.

    Attributes:
        divides_exactly: Whether the device rounds a float32 quotient as the CPU does.
    """

    def __init__(self, cl: Any, context: Any) -> None:
        self._cl = cl
        self._context = context
        self._device = context.devices[0]
        exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.divides_exactly = bool(self._device.single_fp_config & exact)
        self._kernels = self._compile()
        # A kernel object holds its arguments, so only one thread at a time may launch it.
        self._lock = threading.Lock()

    def enqueue(self, queue: Any, grid: Grid, after: Any = None) -> Any:
        """Put the launch on a command queue, and return its event. It fails if `after` does."""
        cl = self._cl
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        tables = cl.Buffer(self._context, flags, hostbuf=grid.tables)
        arguments = tables, *grid.buffers, *[tables] * (SLOTS - len(grid.buffers))
        with self._lock:
            kernel, group = self._kernels[grid.kernel]
            for n, argument in enumerate(arguments):
                kernel.set_arg(n, argument)
            size = tuple(map(align_up, grid.size, group))
            return cl.enqueue_nd_range_kernel(
                queue, kernel, size, group, wait_for=after and [after]
            )

    def _compile(self) -> dict[str, tuple[Any, tuple[int, int, int]]]:
        cl, kernels = self._cl, {}
        options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if self.divides_exactly else []
        for kernel in cl.Program(self._context, kernel_source()).build(options).all_kernels():
            most = kernel.get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
            )
            most_x, most_y, _ = self._device.max_work_item_sizes
            width = min(_GROUP_WIDTH, most, most_x)
            group = width, min(_GROUP_HEIGHT, most // width, most_y), 1
            kernels[kernel.function_name] = kernel, group
        return kernels
