"""The back end that runs everything on the CPU, as it is."""

from streamkit.device._profile import Profile
from streamkit.device.backends._protocol import Backend


class HostBackend(Backend):
    """Has no memory, queues or kernels of its own, so each launch is a plain call of its `fn`."""

    _description = "the host"

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
