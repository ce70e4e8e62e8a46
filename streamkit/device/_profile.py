"""What a card is like, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from streamkit._arguments import positive, whole
from streamkit._errors import ArgumentError
from streamkit.device._errors import DeviceError
from streamkit.tensor import align_up, fpga_channels


@dataclass(frozen=True)
class Cost:
    """The time for one piece of work: `seconds`, plus `per_byte` for each byte that it touches.

    Attributes:
        threads: In a plan, how many of the host's cores a blocking function keeps busy meanwhile.
            A call that takes more of the thread budget than this counts as that much.
    """

    seconds: float = 0.0
    per_byte: float = 0.0
    threads: float = 0.0

    def __post_init__(self) -> None:
        positive("Cost", "seconds", self.seconds, or_zero=True)
        positive("Cost", "per_byte", self.per_byte, or_zero=True)
        positive("Cost", "threads", self.threads, or_zero=True)

    def _of(self, nbytes: int) -> float:
        """Return the seconds for `nbytes`."""
        return self.seconds + self.per_byte * nbytes


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A device's memory, rules and costs. Start from `named`, and use `dataclasses.replace`.

    A launch holds its `cores`, and takes `launch` plus its kernel's cost divided among them. A copy
    holds a memory channel, and so does a launch that is pinned to one. In a real run, work that
    ends early waits out its cost. The Ascend's lower limit of 4096 on outputs is not modelled.

    Attributes:
        version: (major, minor, patch); compare it with a tuple.
        features: Names for stages to query. streamkit gives them no meaning.
        memory: The bytes of the device's own memory. None means that it has the host's: then
            nothing is copied or checked.
        mapped: The host may read and write device memory, through a cache that needs flushing.
        alignment: Buffers start at, and take up, a multiple of this. So do views' offsets.
        row_alignment: The rows of a plane, which is a uint8 array of two or three axes, must be
            a multiple of this apart.
        height_alignment: A plane takes up a multiple of this many rows.
        channel_alignment: The last axis of a 4-D tensor that a kernel reads must be a multiple of
            this, or follow the FPGA's rule.
        min_picture: The least (width, height) that a resize takes or gives.
        max_picture: The greatest.
        even_pictures: A resize takes and gives only even sizes.
        scale_range: The least and the greatest factor of a resize.
        cores: Kernels compete for these.
        memory_channels: Each serves one copy, or one kernel pinned to it, at a time.
        launch: The seconds that each launch adds.
        transfer: The cost of a copy.
        kernel: The cost, on one core, of a kernel that is not in `kernels`.
        kernels: Costs by a launch's `kernel` name, or else by its stage's name.
    """

    name: str
    version: tuple[int, int, int] = (1, 0, 0)
    features: frozenset[str] = frozenset()
    memory: int | None = None
    mapped: bool = False
    alignment: int = 64
    row_alignment: int = 1
    height_alignment: int = 1
    channel_alignment: int | Literal["fpga"] = 1
    min_picture: tuple[int, int] = (1, 1)
    max_picture: tuple[int, int] | None = None
    even_pictures: bool = False
    scale_range: tuple[float, float] | None = None
    cores: int = 1
    memory_channels: int = 1
    launch: float = 0.0
    transfer: Cost = Cost()
    kernel: Cost = Cost()
    kernels: Mapping[str, Cost] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        counts = ["alignment", "row_alignment", "height_alignment", "cores", "memory_channels"]
        counts += ["memory"] * (self.memory is not None)
        counts += ["channel_alignment"] * (self.channel_alignment != "fpga")
        for name in counts:
            whole("Profile", name, getattr(self, name))
        if self.alignment % 8:
            raise ArgumentError(f"Profile: alignment must be a multiple of 8, not {self.alignment}")
        positive("Profile", "launch", self.launch, or_zero=True)
        for cost in (self.transfer, self.kernel, *self.kernels.values()):
            if not isinstance(cost, Cost):
                raise ArgumentError(f"Profile: each cost must be a Cost, not {cost!r}")

    @staticmethod
    def named(name: str) -> "Profile":
        """Return a built-in profile: "host", "mlu", "ascend", "fpga" or "npu"."""
        if not isinstance(name, str) or name not in _BUILT_IN:
            raise ArgumentError(f"Device: profile must be one of {[*_BUILT_IN]}, not {name!r}")
        return _BUILT_IN[name]

    def aligned_channels(self, channels: int) -> int:
        """Return the channel count that this device stores `channels` in."""
        if self.channel_alignment == "fpga":
            return fpga_channels(channels)
        return align_up(channels, self.channel_alignment)

    def check_resize(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        """Raise `DeviceError` unless this device can resize between these (width, height)."""
        rule = None
        for width, height in (source, target):
            if width < self.min_picture[0] or height < self.min_picture[1]:
                rule = "pictures must be at least {}x{}".format(*self.min_picture)
            elif self.max_picture and (width > self.max_picture[0] or height > self.max_picture[1]):
                rule = "pictures must be at most {}x{}".format(*self.max_picture)
            elif self.even_pictures and (width % 2 or height % 2):
                rule = "sizes must be even"
        if rule is None and self.scale_range is not None:
            low, high = self.scale_range
            if not all(low <= to / of <= high for of, to in zip(source, target, strict=True)):
                rule = f"the factor must be from {low} to {high}"
        if rule is not None:
            sizes = "{}x{} to {}x{}".format(*source, *target)
            raise DeviceError(f"the {self.name!r} device cannot resize {sizes}: {rule}")


HOST = Profile(name="host")

# docs/accelerators/simulator.md says which figures are documented, and which are placeholders.
_GIB = 1 << 30
_PCIE = Cost(10e-6, 1 / 8e9)
_BUILT_IN = {
    profile.name: profile
    for profile in (
        HOST,
        Profile(
            name="mlu",
            features=frozenset({"float16", "int8", "int16"}),
            memory=4 * _GIB,
            row_alignment=64,
            max_picture=(8191, 8191),
            cores=16,
            memory_channels=4,
            launch=20e-6,
            transfer=_PCIE,
            kernel=Cost(per_byte=1 / 4e9),
        ),
        Profile(
            name="ascend",
            features=frozenset({"float16", "int8"}),
            memory=4 * _GIB,
            row_alignment=16,
            height_alignment=2,
            min_picture=(10, 6),
            max_picture=(8192, 8192),
            even_pictures=True,
            scale_range=(1 / 32, 16),
            cores=2,
            memory_channels=2,
            launch=50e-6,
            transfer=_PCIE,
            kernel=Cost(per_byte=1 / 4e9),
        ),
        Profile(
            name="fpga",
            features=frozenset({"float16"}),
            memory=_GIB // 2,
            mapped=True,
            alignment=4096,
            channel_alignment="fpga",
            launch=100e-6,
            transfer=Cost(5e-6, 1 / 2e9),
            kernel=Cost(per_byte=1 / 2e9),
        ),
        Profile(
            name="npu",
            features=frozenset({"float16", "int4", "int8", "int16"}),
            memory=_GIB // 4,
            mapped=True,
            launch=100e-6,
            transfer=Cost(5e-6, 1 / 2e9),
            kernel=Cost(per_byte=1 / 2e9),
        ),
    )
}
