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

    Checks:
        - "host access": the host uses values in memory that is not mapped.
        - "missing flush": the device uses mapped memory that the host wrote and did not flush.
        - "missing invalidate": the host reads mapped memory that the device wrote, without
          invalidating.
        - "race": two queues, or a queue and the host, touch the same bytes, one writes, and nothing
          orders them. Also when a stage writes an array that it has passed on.
        - "use after free" and "double free", also for a `free` that did not wait for work.
        - "out of bounds": a kernel changes the 64 guard bytes beside a buffer, or between two
          arrays of one `Device.empty`.
        - "unwritten read": an input covers an aligned 8-byte word that nothing wrote. Smaller gaps,
          and arguments in `writes`, are not seen.
        - "alignment": a view's offset, a plane's row stride or a 4-D input's last axis breaks the
          profile's rule. `reformats=True` waives the last.
        - "leak": a stage's buffer is still held when the run closes without an error.

        A host array that is given to a kernel on a card, and a failed launch or copy that nobody
        awaited, are only logged as warnings.

    The host side of a copy:
        numpy cannot report the use of a plain array. So a change to the source or the target is
        found by a checksum, at any later wait on that queue, and is missed if the same values are
        written again. Passing the target on is found by its address. Reading it early raises
        nothing, but it holds poison until then: NaN, or bytes of 0xA5.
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
