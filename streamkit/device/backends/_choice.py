"""Chooses the back end for what `Device` was given."""

import pkgutil
from dataclasses import replace

from streamkit._errors import ArgumentError
from streamkit.device._cores import usable_cores
from streamkit.device._host_pool import HostPool
from streamkit.device._profile import _BUILT_IN, HOST, Profile
from streamkit.device.backends._protocol import Backend
from streamkit.device.backends._simulator import SimulatedBackend

_ENTRY_POINTS = "streamkit.backends"

# These come in the same distribution as the runtime, so they must be found without its metadata.
_BUNDLED = {"opencl": "stages.opencl:OpenCLBackend"}


class HostBackend(Backend):
    """Has no memory, queues or kernels of its own, so each launch is a plain call of its `fn`."""

    _description = "the host"

    def __init__(self, profile: Profile) -> None:
        self.profile = profile


def choose_backend(
    given: str | Profile | Backend, threads: int | None, has_faults: bool, pool: HostPool
) -> tuple[Backend, int]:
    """Return the back end and the thread budget."""
    if not isinstance(given, Profile | Backend):
        given = _find(given)
    if isinstance(given, Backend):
        if not isinstance(getattr(given, "profile", None), Profile):
            raise ArgumentError(f"Device: {type(given).__name__}.profile must be a Profile")
        return given, threads or usable_cores()
    # A host device's own profile differs from the built-in one only in its cores.
    if replace(given, cores=HOST.cores) != HOST:
        return SimulatedBackend(given, pool), threads or usable_cores()
    threads = threads or (usable_cores() if given == HOST else given.cores)
    profile = replace(given, cores=threads)
    return SimulatedBackend(profile, pool) if has_faults else HostBackend(profile), threads


def _find(name: object) -> Profile | Backend:
    """Return the built-in profile of this name, or else import its back end and make one."""
    if isinstance(name, str) and name in _BUILT_IN:
        return Profile.named(name)
    from importlib.metadata import entry_points  # This is slow to import, and seldom needed.

    paths = _BUNDLED | {
        point.name: point.value
        for point in entry_points(group=_ENTRY_POINTS)
        if point.name not in _BUNDLED
    }
    if not isinstance(name, str) or name not in paths:
        raise ArgumentError(
            f"Device: profile must be one of {[*_BUILT_IN, *paths]}, a Profile or a Backend, "
            f"not {name!r}"
        )
    backend = pkgutil.resolve_name(paths[name])()
    if not isinstance(backend, Backend):
        raise ArgumentError(f"Device: {paths[name]} must make a Backend, not {backend!r}")
    return backend
