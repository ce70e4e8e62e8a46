"""The back-end protocol on pyopencl."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer
from stages.opencl._driver import choose_device, load, name_of, refuse_after_fork, reporting
from stages.opencl._grid import SLOTS, Grid, kernel_source
from stages.opencl._jobs import KERNEL_NAMES, grids_for
from streamkit import (
    Backend,
    DeviceCopyError,
    DeviceError,
    DeviceLaunchError,
    DeviceMemoryError,
    Launch,
    Profile,
)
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


@dataclass(slots=True)
class _BufferHolder:
    """Holds a buffer until it is freed.

    A buffer is dropped and never released by force, since an array that a model has kept would
    then crash the process.
    """

    buffer: Any


@final
class OpenCLBackend(Backend):
    """Drives one OpenCL device. Its arrays are `pyopencl.array.Array`s.

    Making one blocks while the driver loads and compiles the kernels.

    Each stage has a command queue, and resize, format and concat are one launch for a batch.
    Integers equal the CPU's bit for bit, and so do floats where the driver rounds a division
    correctly. Tone mapping, the resize of gray frames and a resize that makes YUV of RGB run on the
    host, with copies both ways; each kind is logged once.

    The arrays have no DLPack. A process that was forked after the driver was loaded cannot use it.
    The kernels' source also compiles as CUDA.

    Args:
        device: Part of the name of the device or its platform, or a `pyopencl.Device`. The default
            is the first GPU, or else the first device of any kind.
        memory: The most bytes to hold at once. The default is all that the device has.

    Attributes:
        context: The `pyopencl.Context`, for compiling kernels of your own.
        kernels: Those of "Resize", "Format" and "Concat", in a dict that you may add to.

    Raises:
        ImportError: pyopencl is not installed.
        DeviceError: There is no driver or no such device, or it cannot compile the kernels.
    """

    kernels: dict[str, Any]

    def __init__(self, device: Any = None, *, memory: int | None = None) -> None:
        cl = self._cl = load()
        chosen = choose_device(cl, device)
        total = chosen.global_mem_size
        memory = total if memory is None else integer("OpenCLBackend", "memory", memory, most=total)
        self.profile = Profile(name="opencl", memory=memory, cores=chosen.max_compute_units)
        self._name = name_of(chosen)
        self._largest_buffer = chosen.max_mem_alloc_size
        with reporting(cl, DeviceError, f"set up {self._name!r}"):
            self.context: Any = cl.Context([chosen])
            # The operators of a pyopencl array need a queue, and a view belongs to no stage.
            self._array_queue = cl.CommandQueue(self.context)
            program = Program(cl, self.context)
        self.kernels = dict.fromkeys(KERNEL_NAMES, partial(_launch_built_in, program))

    def __repr__(self) -> str:
        return f"<OpenCLBackend on {self._name!r}>"

    def allocate(self, nbytes: int) -> Any:
        refuse_after_fork()
        if nbytes > self._largest_buffer:
            raise DeviceMemoryError(
                f"{nbytes:,} bytes can never fit: a buffer on {self._name!r} may have at most "
                f"{self._largest_buffer:,}. Use smaller batches"
            )
        with reporting(self._cl, DeviceMemoryError, f"allocate {nbytes:,} bytes"):
            return _BufferHolder(self._new_buffer(nbytes))

    def free(self, memory: Any) -> None:
        memory.buffer = None

    def view(
        self,
        memory: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        offset: int,
        strides: tuple[int, ...],
    ) -> Any:
        return self._cl.array.Array(
            self._array_queue, shape, dtype, data=memory.buffer, offset=offset, strides=strides
        )

    def open_queue(self, name: str) -> Any:
        refuse_after_fork()
        with reporting(self._cl, DeviceError, f"make the queue {name!r}"):
            return self._cl.CommandQueue(self.context)

    def close_queue(self, queue: Any) -> None:
        """pyopencl releases a queue when the last reference to it is dropped."""

    def copy(self, queue: Any, target: Any, source: Any) -> Any:
        start = partial(self._cl.enqueue_copy, queue)
        with reporting(self._cl, DeviceCopyError, f"copy {source.nbytes:,} bytes"):
            if isinstance(source, np.ndarray):
                buffer, at = _locate(target)
                return start(buffer, _bytes_of(source), dst_offset=at, is_blocking=False)
            buffer, at = _locate(source)
            if isinstance(target, np.ndarray):
                return start(_bytes_of(target), buffer, src_offset=at, is_blocking=False)
            size = source.nbytes
            if buffer is target.base_data and abs(at - target.offset) < size:
                # OpenCL refuses a copy between ranges that overlap.
                spare = self._new_buffer(size)
                start(spare, buffer, byte_count=size, src_offset=at)
                buffer, at = spare, 0
            return start(
                target.base_data, buffer, byte_count=size, src_offset=at, dst_offset=target.offset
            )

    def launch(self, queue: Any, launch: Launch) -> Any:
        with reporting(self._cl, DeviceLaunchError, f"launch {launch.kernel}"):
            return super().launch(queue, launch)

    def wait(self, queue: Any, event: Any) -> None:
        cl, commands = self._cl, self._cl.command_type
        copies = commands.READ_BUFFER, commands.WRITE_BUFFER, commands.COPY_BUFFER
        if event is not None and event.command_type in copies:
            with reporting(cl, DeviceCopyError, "finish a copy"):
                event.wait()
            return
        with reporting(cl, DeviceLaunchError, "finish a launch"):
            if event is not None:
                event.wait()
            else:
                queue.finish()
                self._array_queue.finish()

    def _new_buffer(self, nbytes: int) -> Any:
        return self._cl.Buffer(self.context, self._cl.mem_flags.READ_WRITE, nbytes)


def _launch_built_in(program: Program, queue: Any, launch: Launch) -> Any:
    grids = grids_for(launch, _locate, divides_exactly=program.divides_exactly)
    if grids is None:
        return NotImplemented
    event = None
    for grid in grids:
        event = program.enqueue(queue, grid, after=event)
    return event


def _locate(array: Any) -> tuple[Hashable, int]:
    return array.base_data, array.offset


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Some types, such as dates, do not offer their memory to other libraries."""
    return array.reshape(-1).view(np.uint8)
