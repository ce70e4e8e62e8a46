"""Runs one launch on a worker thread: by the back end's kernel, or by the stage's function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.device._arrays import arrays_in, frozen, map_arrays
from streamkit.device._device_array import DeviceArray, on_device
from streamkit.device._transfer import copy_arrays, wait_after_failure, writing
from streamkit.device._work import Use
from streamkit.device.backends._protocol import Backend, Launch


@dataclass(frozen=True, slots=True)
class LaunchSettings:
    """What `DeviceQueue.launch` is told about a kernel."""

    writes: object = ()
    kernel: str | None = None
    cores: int = 1
    channel: int | None = None
    reformats: bool = False
    native: bool = False


def run_launch(
    backend: Backend,
    queue: Any,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    how: LaunchSettings,
    uses: Sequence[Use],
    on_fallback: Callable[[], None],
) -> Any:
    """Carry out a launch, wait for it, and return its result."""
    written = [array for array, writes in uses if writes]
    natives = {id(array): _protected(array.native_view(), writes) for array, writes in uses}
    launch = Launch(
        kernel=how.kernel,
        fn=fn,
        args=_replaced(args, natives),
        writes=tuple(natives.get(id(array), array) for array in arrays_in(how.writes)),
        cores=how.cores,
        channel=how.channel,
    )
    with writing(backend, written):
        try:
            event = backend.launch(queue, launch)
            if event is NotImplemented and (how.native or not uses):
                launch.result, event = fn(*launch.args), None
            if event is not NotImplemented:
                backend.wait(queue, event)
                return _with_stand_ins(launch.result, uses, natives)
        except BaseException:
            wait_after_failure(backend, queue)
            raise
    on_fallback()
    if backend.profile.mapped:
        return _run_on_mapped_memory(backend, fn, args, uses)
    return _run_on_copies(backend, queue, fn, args, uses)


def _run_on_mapped_memory(
    backend: Backend, fn: Callable[..., Any], args: tuple[Any, ...], uses: Sequence[Use]
) -> Any:
    views = {id(a): _protected(np.asarray(a.native_view()), writes) for a, writes in uses}
    for allocation in {array.allocation for array, _ in uses}:
        backend.invalidate(allocation.memory)
    try:
        return _with_stand_ins(fn(*_replaced(args, views)), uses, views)
    finally:
        for allocation in {array.allocation for array, writes in uses if writes}:
            backend.flush(allocation.memory)


def _run_on_copies(
    backend: Backend, queue: Any, fn: Callable[..., Any], args: tuple[Any, ...], uses: Sequence[Use]
) -> Any:
    # The copies lie in the buffers' shadows, so arguments overlap as they do on the device. Those
    # that `fn` writes are fetched too, since it may read them or write only a part.
    copies = {id(array): array.view_of(array.allocation.shadow) for array, _ in uses}
    copy_arrays(backend, queue, [(copies[id(array)], array) for array, _ in uses])
    views = {id(array): _protected(copies[id(array)], writes) for array, writes in uses}
    result = fn(*_replaced(args, views))
    copy_arrays(backend, queue, [(array, copies[id(array)]) for array, writes in uses if writes])
    return _with_stand_ins(result, uses, views)


def _protected(array: Any, writes: bool) -> Any:
    return frozen(array) if isinstance(array, np.ndarray) and not writes else array


def _replaced(args: tuple[Any, ...], arrays: dict[int, Any]) -> Any:
    return map_arrays(args, lambda array: arrays.get(id(array), array)) if arrays else args


def _with_stand_ins(result: Any, uses: Sequence[Use], given: dict[int, Any]) -> Any:
    """Return `result` with a stand-in for each argument that it holds, and for views of those."""
    if result is None or not uses:
        return result
    pairs = [(array, given[id(array)]) for array, _ in uses]

    def stand_in(found: Any) -> Any:
        if on_device(found):
            return found
        for array, argument in pairs:
            if found is argument:
                return array
            if isinstance(argument, np.ndarray) and np.may_share_memory(found, argument):
                offset = array.offset() + found.ctypes.data - argument.ctypes.data
                shadow = array.allocation.shadow
                view = np.ndarray(found.shape, found.dtype, shadow, offset, found.strides)
                return DeviceArray(array.allocation, view)
        return found

    return map_arrays(result, stand_in, also=tuple({type(argument) for _, argument in pairs}))
