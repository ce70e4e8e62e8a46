"""Copies arrays of any strides through a back end. All of this blocks, on a worker thread."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._device_array import DeviceArray, on_device
from streamkit.device.backends._protocol import Backend


def copy_arrays(backend: Backend, queue: Any, pairs: Iterable[tuple[Any, Any]]) -> None:
    """Copy each source to its target, and wait for the copies."""
    direct = []
    for target, source in pairs:
        if not source.size:
            continue
        if not (on_device(target) or on_device(source)):
            np.copyto(target, source)
        elif backend.copies_strided:
            direct.append((target, source))
        elif not target.flags.c_contiguous:
            _scatter(backend, queue, target, _on_host(backend, queue, source))
        elif not source.flags.c_contiguous:
            values = _on_host(backend, queue, source)
            if on_device(target):
                direct.append((target, np.ascontiguousarray(values)))
            else:
                np.copyto(target, values)
        else:
            direct.append((target, source))
    with writing(backend, [target for target, _ in direct if on_device(target)]):
        _copy_and_wait(backend, queue, [(_native(t), _native(s)) for t, s in direct])


@contextmanager
def writing(backend: Backend, arrays: Sequence[DeviceArray]) -> Iterator[None]:
    """Keep other queues from writing the buffers of `arrays`, if `_scatter` could undo that."""
    with ExitStack() as locks:
        if not backend.copies_strided:
            for allocation in sorted({array.allocation for array in arrays}, key=id):
                locks.enter_context(allocation.write_lock)
        yield


def wait_after_failure(backend: Backend, queue: Any) -> None:
    """Let the work that was started end, since its memory is about to be freed."""
    with suppress(Exception):  # The first error is the one to report.
        backend.wait(queue, None)


def _copy_and_wait(backend: Backend, queue: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
    events = []
    try:
        for target, source in pairs:
            events.append(backend.copy(queue, target, source))
        for event in events:
            backend.wait(queue, event)
    except BaseException:
        wait_after_failure(backend, queue)
        raise


def _native(array: Any) -> Any:
    return array.native_view() if on_device(array) else array


def _on_host(backend: Backend, queue: Any, array: Any) -> Any:
    return _fetch_span(backend, queue, array)[1] if on_device(array) else array


def _fetch_span(
    backend: Backend, queue: Any, array: DeviceArray
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Download the bytes from the lowest of `array` to its highest. Return them, and its values."""
    start, end = array.span()
    span = np.empty(end - start, np.uint8)
    _copy_and_wait(backend, queue, [(span, array.allocation.bytes_view(start, end))])
    return span, np.ndarray(array.shape, array.dtype, span, array.offset() - start, array.strides)


def _scatter(backend: Backend, queue: Any, target: Any, values: NDArray[Any]) -> None:
    """Write `values` to an array that has gaps, and put the bytes in the gaps back as they were."""
    if not on_device(target):
        np.copyto(target, values)
        return
    with writing(backend, [target]):
        span, view = _fetch_span(backend, queue, target)
        np.copyto(view, values)
        _copy_and_wait(backend, queue, [(target.allocation.bytes_view(*target.span()), span)])
