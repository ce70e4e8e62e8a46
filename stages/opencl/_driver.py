"""Loads pyopencl, chooses a device, and turns the driver's errors into streamkit's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from streamkit import ArgumentError, DeviceError, DeviceMemoryError

_loaded_in: int | None = None  # The process that first loaded the driver.


def load() -> Any:
    """Return the module `pyopencl`."""
    global _loaded_in
    try:
        import pyopencl
        import pyopencl.array
    except ImportError as error:
        raise ImportError(
            "OpenCLBackend needs pyopencl: install streamkit-video's extra 'opencl'"
        ) from error
    _loaded_in = _loaded_in or os.getpid()
    refuse_after_fork()
    return pyopencl


def refuse_after_fork() -> None:
    """A forked child has none of the driver's threads, so its work would never finish."""
    if _loaded_in != os.getpid():
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after the driver was loaded; "
            "start the process with multiprocessing's 'spawn', or use OpenCL only in the children"
        )


def choose_device(cl: Any, wanted: object) -> Any:
    if isinstance(wanted, cl.Device):
        return wanted
    if not (wanted is None or isinstance(wanted, str)):
        raise ArgumentError(
            f"OpenCLBackend: device must be part of a name, or a pyopencl.Device, not {wanted!r}"
        )
    devices = _all_devices(cl)
    named = [each for each in devices if (wanted or "").lower() in name_of(each).lower()]
    if not named:
        raise DeviceError(
            f"no OpenCL device has {wanted!r} in its name; there are {[*map(name_of, devices)]}"
        )
    return next((each for each in named if each.type & cl.device_type.GPU), named[0])


def name_of(device: Any) -> str:
    return f"{device.platform.name}: {device.name}"


@contextmanager
def reporting(cl: Any, kind: type[DeviceError], action: str) -> Iterator[None]:
    """Raise the driver's errors as `kind`, or as `DeviceMemoryError` if that is their cause.

    Most drivers find room for a buffer only when it is first used, so any call may run out.
    """
    try:
        yield
    except cl.Error as error:
        codes = cl.status_code
        if error.code in (codes.MEM_OBJECT_ALLOCATION_FAILURE, codes.OUT_OF_HOST_MEMORY):
            raise DeviceMemoryError(
                f"the OpenCL driver has no memory to {action}: {error}. If other programs use the "
                "device too, give OpenCLBackend a lower limit with memory="
            ) from error
        raise kind(f"the OpenCL driver could not {action}: {error}") from error


def _all_devices(cl: Any) -> list[Any]:
    devices = []
    # Having no platform is an error to OpenCL, and so is a platform whose hardware is absent.
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    if not devices:
        raise DeviceError(
            "no OpenCL driver with a device was found; install the one from your GPU's maker, or "
            "PoCL for the CPU (Debian's pocl-opencl-icd, or conda-forge's pocl)"
        )
    return devices
