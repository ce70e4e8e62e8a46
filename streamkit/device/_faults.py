"""Failures that a device can be told to have."""

import random
from dataclasses import dataclass
from typing import Literal

from streamkit._arguments import positive
from streamkit._errors import ArgumentError
from streamkit.device._errors import Status

RequestKind = Literal["allocate", "copy", "launch"]
_STATUS = {
    "allocate": Status.OUT_OF_MEMORY,
    "copy": Status.COPY_FAILED,
    "launch": Status.LAUNCH_FAILED,
}


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The probability that each kind of request fails, and that one loses the device for good.

    Each stage has its own random sequence, so a seed fails the same requests whatever the timing.

    They arrive as `DeviceMemoryError`, `DeviceCopyError`, `DeviceLaunchError` and
    `DeviceLostError`, and end in the stage's error policy. A download follows the policy of the
    stage that it feeds, or at the end of a pipeline that of the last stage.
    """

    seed: int = 0
    allocate: float = 0.0
    copy: float = 0.0
    launch: float = 0.0
    lost: float = 0.0

    def __post_init__(self) -> None:
        for name in ("allocate", "copy", "launch", "lost"):
            if positive("Faults", name, chance := getattr(self, name), or_zero=True) > 1:
                raise ArgumentError(f"Faults: {name} must be from 0 to 1, not {chance!r}")


class FaultInjector:
    """Decides which requests fail."""

    def __init__(self, faults: Faults | None) -> None:
        self._faults = faults
        self._sequences: dict[str, random.Random] = {}
        self._lost = False

    def status(self, request: RequestKind, stage: str) -> Status:
        if (faults := self._faults) is None:
            return Status.OK
        if stage not in self._sequences:
            self._sequences[stage] = random.Random(f"{faults.seed} {stage}")
        draw = self._sequences[stage].random
        self._lost |= draw() < faults.lost
        if self._lost:
            return Status.LOST
        return _STATUS[request] if draw() < getattr(faults, request) else Status.OK
