"""Checks that make a back end's calls directly. Each blocks, and its docstring is its rule."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit.device.backends._protocol import Backend

_DLPACK_CPU = 1


def require(holds: bool, found: str) -> None:
    if not holds:
        raise AssertionError(found)


def require_equal(
    what: str, found: NDArray[Any], wanted: NDArray[Any], tolerance: float = 0.0
) -> None:
    kind, wanted_kind = (f"{array.dtype} {array.shape}" for array in (found, wanted))
    require(kind == wanted_kind, f"{what} is {kind}, not {wanted_kind}")
    if wanted.dtype.kind in "fc":
        is_right = np.isclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True)
    else:
        is_right = np.asarray(found == wanted)
    if not is_right.all():
        at = tuple(map(int, np.unravel_index(is_right.argmin(), is_right.shape)))
        raise AssertionError(f"{what} has {found[at]} at {at}, not {wanted[at]}")


def noise(shape: tuple[int, ...], dtype: DTypeLike = np.uint8, seed: int = 0) -> NDArray[Any]:
    """Return values that any numeric type can hold exactly, none of which is zero."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


class _Bench:
    """One queue of a back end, with memory that is freed when the check ends."""

    def __init__(self, backend: Backend, queue: Any, stack: ExitStack) -> None:
        self.backend, self.queue, self._stack = backend, queue, stack

    def allocate(self, nbytes: int) -> Any:
        memory = self.backend.allocate(nbytes)
        self._stack.callback(self.backend.free, memory)
        return memory

    def view(self, memory: Any, like: NDArray[Any], offset: int = 0) -> Any:
        return self.backend.view(memory, like.shape, like.dtype, offset, like.strides)

    def empty(self, like: NDArray[Any]) -> Any:
        return self.view(self.allocate(like.nbytes), like)

    def copy(self, target: Any, source: Any) -> Any:
        self.backend.wait(self.queue, self.backend.copy(self.queue, target, source))
        return target

    def read(self, array: Any) -> NDArray[Any]:
        values: NDArray[Any] = self.copy(np.zeros(array.shape, array.dtype), array)
        return values


@contextmanager
def _bench(backend: Backend) -> Iterator[_Bench]:
    with ExitStack() as memory:
        queue = backend.open_queue("conformance")
        try:
            yield _Bench(backend, queue, memory)
        finally:
            backend.wait(queue, None)
            backend.close_queue(queue)


def views(backend: Backend) -> None:
    """An array from `view` must have the shape, dtype and ndim that were asked for."""
    with _bench(backend) as bench:
        memory, whole = bench.allocate(480), noise((4, 5, 6), "f4")
        for like in (whole, whole.T, whole[:, ::2, :3], whole[0, 0, 0, ...]):
            array = bench.view(memory, like)
            found = tuple(array.shape), np.dtype(array.dtype), array.ndim
            require(found == (like.shape, like.dtype, like.ndim), f"{found} for {like.shape}")


def round_trips(backend: Backend) -> None:
    """What is copied to the device must be there to copy back, once `wait` has returned."""
    with _bench(backend) as bench:
        for seed, dtype in enumerate(("u1", "i1", "u2", "i4", "i8", "f2", "f4", "f8", "?")):
            for shape in ((1,), (3, 7, 5), (20_011,)) if seed < 2 else ((2, 3, 5, 7),):
                values = noise(shape, dtype, seed)
                values.flags.writeable = False
                array = bench.copy(bench.empty(values), values)
                require_equal(f"a copy of {values.dtype} {shape}", bench.read(array), values)


def offsets(backend: Backend) -> None:
    """A view must start at its offset, and a copy must touch only the view's bytes."""
    with _bench(backend) as bench:
        expected = noise((512,))
        memory = bench.allocate(expected.nbytes)
        whole = bench.copy(bench.view(memory, expected), expected.copy())
        for offset, part in ((3, noise((5,), "u1", 1)), (132, noise((3, 5), "f4", 2))):
            view = bench.copy(bench.view(memory, part, offset), part)
            expected[offset : offset + part.nbytes] = part.reshape(-1).view(np.uint8)
            require_equal(
                f"the buffer after a copy to offset {offset}", bench.read(whole), expected
            )
            require_equal(f"a copy from offset {offset}", bench.read(view), part)


def separate_memory(backend: Backend) -> None:
    """Allocations that are alive together must not overlap."""
    with _bench(backend) as bench:
        parts = [noise((size,), seed=seed) for seed, size in enumerate((100, 100, 1, 4097, 100))]
        arrays = [bench.copy(bench.empty(values), values) for values in parts]
        for number, (array, values) in enumerate(zip(arrays, parts, strict=True)):
            require_equal(f"allocation {number}", bench.read(array), values)


def copies_on_the_device(backend: Backend) -> None:
    """`copy` must work between two device arrays, also in one allocation."""
    with _bench(backend) as bench:
        values = noise((6, 7), "i4")
        memory = bench.allocate(1024)
        first = bench.copy(bench.view(memory, values, 8), values)
        second = bench.copy(bench.view(memory, values, 512), first)
        require_equal("the copy", bench.read(bench.copy(bench.empty(values), second)), values)


def order(backend: Backend) -> None:
    """A queue must run its work in order, and `wait` with no event must wait for all of it."""
    with _bench(backend) as bench:
        for seed, waits_for_all in enumerate((False, True)):
            values = noise((50_000,), seed=seed)
            chain = [values, bench.empty(values), bench.empty(values), np.zeros_like(values)]
            events = [backend.copy(bench.queue, chain[n + 1], chain[n]) for n in range(3)]
            backend.wait(bench.queue, None if waits_for_all else events[-1])
            require_equal("the end of three copies", chain[-1], values)


def threads(backend: Backend) -> None:
    """Memory must be usable from any thread, and so must a queue unless `pins_queues` is set."""
    with _bench(backend) as bench, ThreadPoolExecutor(1) as other:
        values = noise((64,))
        memory = other.submit(backend.allocate, values.nbytes).result()
        try:
            array = other.submit(bench.view, memory, values).result()
            if backend.pins_queues:
                bench.copy(array, values)
            else:
                other.submit(bench.copy, array, values).result()
            require_equal("the copy", bench.read(array), values)
        finally:
            other.submit(backend.free, memory).result()


def mapping(backend: Backend) -> None:
    """With a `mapped` profile, `numpy.asarray` must give a view that flush and invalidate serve."""
    if not backend.profile.mapped:
        return
    with _bench(backend) as bench:
        first, second = noise((9, 4), "f4", 1), noise((9, 4), "f4", 2)
        array = bench.view(memory := bench.allocate(256), first, 64)
        np.asarray(array)[...] = first
        backend.flush(memory)
        require_equal("what the host wrote", bench.read(array), first)
        bench.copy(array, second)
        backend.invalidate(memory)
        require_equal("what the device wrote", np.asarray(array), second)


def dlpack(backend: Backend) -> None:
    """An array with DLPack must name its device, and export its own values."""
    with _bench(backend) as bench:
        values = noise((3, 5), "f4")
        array = bench.copy(bench.view(bench.allocate(128), values, 64), values)
        if hasattr(array, "__dlpack__"):
            kind, _ = array.__dlpack_device__()
            if kind == _DLPACK_CPU:
                require_equal("the export", np.from_dlpack(array).copy(), values)
            else:
                require(type(array.__dlpack__()).__name__ == "PyCapsule", "no capsule")


def exhaustion(backend: Backend) -> None:
    """An allocation that cannot be served must raise `DeviceMemoryError`, or `MemoryError`."""
    try:
        memory = backend.allocate(1 << 60)
    except MemoryError:
        return
    backend.free(memory)
    require(False, "an exabyte was allocated")


CALL_CHECKS: tuple[Callable[[Backend], None], ...] = (
    views,
    round_trips,
    offsets,
    separate_memory,
    copies_on_the_device,
    order,
    threads,
    mapping,
    dlpack,
    exhaustion,
)
