"""Checks each launch and copy, counts it, and turns it into work for a back end."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from streamkit._errors import ArgumentError
from streamkit.device._after_fork import reset_in_children
from streamkit.device._arrays import arrays_in, can_upload
from streamkit.device._device_array import check_alignment, on_device
from streamkit.device._errors import raise_for
from streamkit.device._faults import FaultInjector, Faults, RequestKind
from streamkit.device._host_arrays import HostArrayChecks, hand_over
from streamkit.device._launching import LaunchSettings, run_launch
from streamkit.device._op import Op
from streamkit.device._owner import OWNER, attributed
from streamkit.device._stream import Stream
from streamkit.device._transfer import copy_arrays
from streamkit.device._work import Work
from streamkit.device.backends._protocol import Backend, overrides

_log = logging.getLogger("streamkit")


def needs_driver(backend: Backend) -> bool:
    """Whether `backend` has any part in a launch. If it has none, queues just call the function."""
    return bool(
        backend.profile.memory is not None
        or backend.kernels
        or backend.pins_queues
        or overrides(backend, "open_queue", "launch", "wait", "_admit")
    )


class Driver:
    """Stands between a device's queues and its back end.

    Attributes:
        counts: The fields of `DeviceStats` that count requests.
    """

    def __init__(self, backend: Backend, faults: Faults | None) -> None:
        self.backend = backend
        self.counts: Counter[str] = Counter()
        self._injector = FaultInjector(faults)
        self._host_arrays = HostArrayChecks() if backend._checks_host_arrays else None
        self.logs_fallbacks = True
        self._warned: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()

    def inject_fault(self, request: RequestKind, action: str) -> None:
        """Raise a `DeviceError` if the injected faults fail this request."""
        raise_for(self._injector.status(request, OWNER.get().name), action)

    def launch(
        self,
        stream: Stream,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        how: LaunchSettings,
        queue: str,
        earlier: Sequence[Op | None],
    ) -> Work:
        """Check a launch of `fn(*args)`, and return the work that does it."""
        function = how.kernel or getattr(fn, "__name__", "a kernel")
        op = Op(attributed(f"the launch of {function} on queue {queue!r}", fn), earlier)
        given = arrays_in(args)
        written = {id(array) for array in arrays_in(how.writes)}
        if not written <= {id(array) for array in given}:
            raise ArgumentError(f"{op.label}: what it writes must be among its arguments")
        uses = [(array, id(array) in written) for array in given if on_device(array)]
        for array, writes in uses:
            check_alignment(op.label, array, channels_too=not (writes or how.reformats))
        on_fallback = partial(self._note_fallback, function, op.label)
        work = Work(
            call=partial(stream.call, self._run_launch, stream, fn, args, how, uses, on_fallback),
            op=op,
            is_copy=False,
            name=how.kernel or OWNER.get().name,
            uses=uses,
            host_uses=[(array, id(array) in written) for array in given if not on_device(array)],
            nbytes=sum(array.nbytes for array in given),
            cores=how.cores,
            channel=how.channel,
        )
        if not uses:
            hand_over(earlier)
            op.follows_host_call = True
        self._accept(work, False, launches=1)
        # The kernel "source" only stands for the cost of decoding, which is the host's work.
        if self.backend.profile.memory is not None and how.kernel != "source":
            self._warn_of_host_arrays(work)
        return work

    def copy(
        self,
        stream: Stream,
        pairs: Sequence[tuple[Any, Any]],
        queue: str,
        channel: int,
        earlier: Sequence[Op | None],
        is_awaited_at_once: bool,
    ) -> Work:
        """Check a copy of each (target, source) pair, and return the work that does it."""
        arrays = [use for target, source in pairs for use in ((target, True), (source, False))]
        pairs = list(pairs)
        work = Work(
            call=partial(stream.call, self._run_copy, stream, pairs),
            pairs=pairs,
            op=Op(attributed(f"the copy on queue {queue!r}"), earlier),
            is_copy=True,
            name=OWNER.get().name,
            uses=[use for use in arrays if on_device(use[0])],
            host_uses=[use for use in arrays if not on_device(use[0])],
            nbytes=sum(source.nbytes for _, source in pairs),
            channel=channel,
        )
        counts = {"copied_bytes": work.nbytes}
        if work.uses:
            counts[_copy_direction(*pairs[0])] = 1
        self._accept(work, is_awaited_at_once, **counts)
        return work

    def _accept(self, work: Work, is_awaited_at_once: bool, **counts: int) -> None:
        op = work.op
        for array, writes in work.uses:
            if array.allocation.backend is not self.backend:
                raise ArgumentError(
                    f"{op.label}: {array!r} is on another device; download it there first"
                )
            if writes and not array.flags.writeable:
                raise ArgumentError(f"{op.label}: it writes {array!r}, which is read-only")
            array.allocation.check_use(op.label, array.shadow, writes, op)
        checks = self._host_arrays
        watched = [] if checks is None else checks.check(work, is_awaited_at_once)
        self.inject_fault("copy" if work.is_copy else "launch", op.label)
        self.backend._admit(work)
        if checks is not None:
            checks.watch(op, watched)
        for array, writes in work.uses:
            array.allocation.record_use(op, array.shadow, writes)
        OWNER.get().uses_device_memory |= bool(work.uses)
        with self._lock:
            self.counts.update(counts)

    def _run_launch(self, stream: Stream, *details: Any) -> Any:
        return run_launch(self.backend, stream.native, *details)

    def _run_copy(self, stream: Stream, pairs: Sequence[tuple[Any, Any]]) -> None:
        copy_arrays(self.backend, stream.native, pairs)

    def _note_fallback(self, function: str, label: str) -> None:
        with self._lock:
            self.counts["fallbacks"] += 1
        if not self.logs_fallbacks:
            return
        profile = self.backend.profile
        self._warn_once(
            ("fallback", function),
            f"The {profile.name!r} device has no kernel for {label}, so the function runs on the "
            f"host, on {'mapped memory' if profile.mapped else 'copies of its arrays'}. To keep it "
            "on the device, add a kernel to the back end's kernels, and give its name in kernel=.",
        )

    def _warn_of_host_arrays(self, work: Work) -> None:
        if found := [array for array, _ in work.host_uses if can_upload(array)]:
            self._warn_once(
                ("host array", work.op.label),
                f"A {found[0].dtype} {found[0].shape} array in the host's memory was given to "
                f"{work.op.label}, but a kernel on the {self.backend.profile.name!r} device cannot "
                "reach it. Move it with queue.upload, or allocate it with Device.empty. If the "
                "call is the host's own work, make it on a device.queue(kernels=False).",
            )

    def _warn_once(self, key: tuple[str, ...], message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            _log.warning("%s", message)


def _copy_direction(target: object, source: object) -> str:
    if not on_device(source):
        return "host_to_device"
    return "device_to_device" if on_device(target) else "device_to_host"
