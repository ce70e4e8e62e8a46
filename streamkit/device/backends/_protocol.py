"""What a back end must provide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, final

import numpy as np

from streamkit.device._profile import Profile


@final
@dataclass(kw_only=True, slots=True)
class Launch:
    """One `queue.run` or `queue.launch`, as a back end receives it.

    Attributes:
        kernel: The launch's `kernel` name, or None if the stage gave none.
        fn: The stage's function for numpy arrays, which defines the right result.
        args: The arguments of `fn`. Each device array in them, also inside a batch or a container,
            has been replaced by what `Backend.view` gives for it.
        writes: The arrays in `args` that the launch writes.
        cores: How many of the device's cores the stage asked for.
        channel: The memory channel that the stage asked for, or None.
        result: What the stage gets when it awaits the launch. A kernel may set it.
    """

    kernel: str | None
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    writes: tuple[Any, ...]
    cores: int = 1
    channel: int | None = None
    result: Any = None


class Backend:
    """Drives one device. Subclass this, and give an instance to `Device`.

    A back end with its own memory sets `profile` and implements `allocate`, `view` and `copy`. The
    other calls have defaults, which suit a driver that finishes each call before it returns.

    Memory, arrays, queues and events may be objects of any type: streamkit only hands them back.
    It keeps the order of the work, counts the memory, and checks what stages do with it. Report a
    failure by raising the fitting `DeviceError`.

    `allocate`, `free`, `view`, `flush` and `invalidate` are called on any thread, which may be the
    event loop's, so they must not wait for the device. The other calls are made on worker threads
    and may block. Different queues are used at the same time, and each by one call at a time,
    unless a call is stuck and has been abandoned.

    Attributes:
        profile: The device's name, the size of its memory and its rules of alignment. If `memory`
            is None, the device works on the host's numpy arrays, and is never asked for memory.
        kernels: The device's own kernels, by the `kernel` name of the launches that they replace.
            Each is called as `launch` is.
        pins_queues: Give each queue a thread of its own, which makes all the calls on that queue
            from `open_queue` to `close_queue`. This is for contexts that are bound to a thread.
        copies_strided: `copy` can take arrays with any strides. Otherwise both of its arrays are
            always C-contiguous, and streamkit rearranges the others on the host.
    """

    profile: Profile
    kernels: Mapping[str, Callable[[Any, Launch], Any]] = MappingProxyType({})
    pins_queues: bool = False
    copies_strided: bool = False

    # Memory

    def allocate(self, nbytes: int) -> Any:
        """Return `nbytes` of device memory, which need not be cleared.

        Raises:
            DeviceMemoryError: The driver has no room. A plain `MemoryError` will do too.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement allocate")

    def free(self, memory: Any) -> None:
        """Give back what `allocate` returned. No work is using it, and none will.

        This is called once for each allocation, and may be called by the garbage collector, so a
        lock that it takes must be re-entrant. The default suits memory that frees itself.
        """

    def view(
        self,
        memory: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        offset: int,
        strides: tuple[int, ...],
    ) -> Any:
        """Return the back end's own kind of array over part of `memory`, without copying.

        `offset` is that of the first element. It and `strides` are in bytes, as in numpy. The
        array needs `shape`, `dtype` and `ndim`, so that batches can hold it. If it has DLPack, so
        have they. If the profile is `mapped`, `numpy.asarray` must give a writable view of it.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement view")

    def flush(self, memory: Any) -> None:
        """Make what the host wrote visible to the device. Only a `mapped` profile needs this."""

    def invalidate(self, memory: Any) -> None:
        """Make what the device wrote visible to the host. Only a `mapped` profile needs this."""

    # Queues and events

    def open_queue(self, name: str) -> Any:
        """Return a new queue that runs its work in order. This comes before a queue's first work.

        With `pins_queues`, this is the set-up call of the queue's thread.
        """
        return None

    def close_queue(self, queue: Any) -> None:
        """Destroy a queue. All its work has been waited for."""

    def copy(self, queue: Any, target: Any, source: Any) -> Any:
        """Start a copy on `queue`, and return its event, or None.

        The two arrays have the same shape and dtype, and are not empty. At least one is from
        `view`, and the other may be a numpy array. Both stay alive until `wait` has returned.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement copy")

    def launch(self, queue: Any, launch: Launch) -> Any:
        """Start a kernel on `queue` in place of `launch.fn`, and return its event, or None.

        Return `NotImplemented`, having started nothing, to have `launch.fn` run on the host. The
        default calls the entry of `kernels` for the launch's name, which may return that too.
        """
        kernel = None if launch.kernel is None else self.kernels.get(launch.kernel)
        return NotImplemented if kernel is None else kernel(queue, launch)

    def wait(self, queue: Any, event: Any) -> None:
        """Block until the work of `event` is done, or all the work on `queue` if `event` is None.

        Raise if that work failed. Release the interpreter's lock while waiting.
        """

    # What follows is private. It lets a back end look for bugs in stages, and imitate costs.

    # Completes "the device is ...", in messages.
    _description = "an accelerator"
    # The bytes that are left unused after each array of a `Device.empty`.
    _guard_bytes = 0
    # This is for a plan of the host: kernels share the thread budget, and may be fused.
    _stands_for_host = False
    # The host arrays of each `queue.copy` are watched, which takes a checksum of each source.
    _checks_host_arrays = False

    def _admit(self, work: Any) -> None:
        """Inspect or amend a `Work`, on the event loop, just before it is queued."""

    def _check_host_read(self, action: str, array: Any) -> None:
        """Inspect a `DeviceArray` in mapped memory that the host is about to read."""


def overrides(backend: Backend, *calls: str) -> bool:
    """Whether `backend` has its own version of any of these calls."""
    return any(
        getattr(getattr(backend, call), "__func__", None) is not getattr(Backend, call)
        for call in calls
    )
