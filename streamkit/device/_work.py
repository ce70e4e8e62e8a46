"""A launch or a copy on its way to a queue."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from streamkit.device._device_array import DeviceArray
from streamkit.device._executor import Resource
from streamkit.device._op import Op

# An array that an operation uses, and whether the operation writes it.
Use = tuple[DeviceArray, bool]
HostUse = tuple[NDArray[Any], bool]


@dataclass(kw_only=True, slots=True)
class Work:
    """A checked launch or copy. A back end may wrap its `call`, and set what it needs and takes.

    Attributes:
        call: Does the work and waits for it, on a worker thread.
        name: The kernel's name, or else the stage's.
        uses: Its arrays in device memory.
        host_uses: Its other arrays.
        nbytes: The size of a launch's arrays, or of a copy's sources.
        pairs: Each target of a copy with its source, as `call` will find them.
        needs: The resources that the work holds while it runs.
        seconds: The time that the work takes in a plan.
    """

    call: Callable[[], Any]
    op: Op
    is_copy: bool
    name: str
    uses: list[Use]
    host_uses: list[HostUse]
    nbytes: int
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    cores: int = 1
    channel: int | None = None
    needs: list[tuple[Resource, int]] = field(default_factory=list)
    seconds: float = 0.0
