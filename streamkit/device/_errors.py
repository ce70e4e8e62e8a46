"""The errors that a back end reports, and that the checks on a stage raise."""

import enum

from streamkit._errors import StreamkitError


class Status(enum.IntEnum):
    """A back end's answer to a request."""

    OK = 0
    OUT_OF_MEMORY = 1
    COPY_FAILED = 2
    LAUNCH_FAILED = 3
    LOST = 4
    UNSUPPORTED = 5


class DeviceError(StreamkitError):
    """The device did not do what was asked. A stage's error policy applies.

    Attributes:
        status: The back end's code.
    """

    status: int = Status.UNSUPPORTED


class DeviceMemoryError(DeviceError, MemoryError):
    """An allocation failed, can never fit, or waits for memory that nothing can free."""

    status = Status.OUT_OF_MEMORY


class DeviceCopyError(DeviceError):
    """A copy failed."""

    status = Status.COPY_FAILED


class DeviceLaunchError(DeviceError):
    """A kernel could not be launched."""

    status = Status.LAUNCH_FAILED


class DeviceLostError(DeviceError):
    """The device is gone. Every later request fails."""

    status = Status.LOST


class DeviceCheckError(StreamkitError):
    """A stage did something that would be a bug on a card. No error policy skips this error.

    Attributes:
        check: The name of the check that failed, such as "missing flush".
    """

    def __init__(self, check: str, details: str) -> None:
        super().__init__(check, details)
        self.check = check

    def __str__(self) -> str:
        return ": ".join(self.args)


_ERRORS: dict[Status, tuple[type[DeviceError], str]] = {
    Status.OUT_OF_MEMORY: (DeviceMemoryError, "the device could not allocate the memory"),
    Status.COPY_FAILED: (DeviceCopyError, "the device could not complete the copy"),
    Status.LAUNCH_FAILED: (DeviceLaunchError, "the device could not launch the kernel"),
    Status.LOST: (DeviceLostError, "the device has been lost"),
    Status.UNSUPPORTED: (DeviceError, "the device does not support it"),
}


def raise_for(status: Status, action: str) -> None:
    if status:
        kind, words = _ERRORS[status]
        raise kind(f"{action} failed: {words} (status {int(status)})")
