"""What is known about a frame, whatever is done to its pixels."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, final, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamkit import ArgumentError

if TYPE_CHECKING:
    from stages.items._frame import Frame

Box = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Geometry:
    """Takes a point of the upright source frame to the current picture: `x * scale_x + offset_x`.

    Coordinates are continuous: (0, 0) is the top left corner of the first pixel. A negative scale
    is a flip.
    """

    scale_x: float = 1.0
    scale_y: float = 1.0
    offset_x: float = 0.0
    offset_y: float = 0.0

    def to_source(self, points: ArrayLike) -> NDArray[np.float64]:
        """Map points back to the source frame. The last axis is x, y, or x, y, x, y for boxes."""
        return self._mapped("to_source", points, lambda xy, scale, offset: (xy - offset) / scale)

    def from_source(self, points: ArrayLike) -> NDArray[np.float64]:
        """Map points or boxes of the source frame to the current picture. They may lie outside."""
        return self._mapped("from_source", points, lambda xy, scale, offset: xy * scale + offset)

    def _mapped(
        self, owner: str, points: ArrayLike, move: Callable[[Any, Any, Any], NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        given, scales = np.asarray(points, np.float64), (self.scale_x, self.scale_y)
        if not given.ndim or given.shape[-1] % 2:
            raise ArgumentError(f"{owner}: needs x, y pairs on the last axis, not {given.shape}")
        pairs = move(given.reshape(-1, 2), scales, (self.offset_x, self.offset_y))
        mapped = pairs.reshape(given.shape)
        if given.shape[-1] == 4:
            # A flip exchanges a box's sides, and the result is again left, top, right, bottom.
            for axis, scale in enumerate(scales):
                if scale < 0:
                    mapped[..., [axis, axis + 2]] = mapped[..., [axis + 2, axis]]
        return mapped

    def then(self, later: "Geometry") -> "Geometry":
        """Return this step followed by `later`."""
        return Geometry(
            self.scale_x * later.scale_x,
            self.scale_y * later.scale_y,
            self.offset_x * later.scale_x + later.offset_x,
            self.offset_y * later.scale_y + later.offset_y,
        )


_IDENTITY = Geometry()


class Values(Mapping[str, Any]):
    """A mapping that cannot be changed, since the branches of a `Fork` share a frame's info."""

    __slots__ = ("_members",)

    def __init__(self, members: Mapping[str, Any]) -> None:
        self._members = dict(members)

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __hash__(self) -> int:
        return hash(frozenset(self._members))

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (self._members,)

    def __repr__(self) -> str:
        return repr(self._members)


NO_VALUES = Values({})


@dataclass(frozen=True, slots=True, kw_only=True)
class FrameInfo:
    """Travels with a frame through every stage.

    A live frame's `wall_time` keeps the camera's own spacing, at the least delay that the network
    has shown. `sender_time` comes only by RTSP and RTP, can take ten seconds, and may be wrong.

    Attributes:
        source: The source's name.
        time: Seconds from the source's first frame, whatever the sampling.
        index: The frame's place in a full sequential read, or None if that is unknown.
        arrived: When the frame was decoded, on the device's clock, which all sources share. Small
            frames that were decoded together have the same.
        width: The upright source frame's width.
        height: The upright source frame's height.
        pixel_aspect: The width of the source frame's pixels over their height.
        interlaced: The source frame is two fields, woven together.
        color_transfer: The video's tag by FFmpeg's name, such as "bt709", or None. Only
            `tone_map` applies it. The same holds for `color_primaries`.
        region: For a crop or a tile, its left, top, right and bottom on the source frame.
        geometry: What has been done to the picture's size and place so far.
        frame: The source frame, if `Decode` was given `keep_frame`.
        others: After `Concat`, the infos of the frames that were joined to this one.
        wall_time: When a live source's frame was received, in Unix seconds on this machine's
            clock, with the network's jitter taken out. None for a stored video.
        sender_time: When it was taken, in Unix seconds on the camera's own clock. None until
            the camera has sent an RTCP report.
        connection: 0 at first, and one more each time that the source reconnects or loops.
        values: The user's own, by name. `Frame.with_values` adds to them.
        bottom_field_first: The frame is interlaced, and its bottom field is shown first.
    """

    source: str
    time: float = 0.0
    index: int | None = None
    arrived: float = 0.0
    width: int
    height: int
    pixel_aspect: float = 1.0
    interlaced: bool = False
    color_transfer: str | None = None
    color_primaries: str | None = None
    region: Box | None = None
    geometry: Geometry = _IDENTITY
    frame: "Frame | None" = field(default=None, repr=False, compare=False)
    others: "tuple[FrameInfo, ...]" = ()
    wall_time: float | None = None
    sender_time: float | None = None
    connection: int = 0
    values: Mapping[str, Any] = field(default=NO_VALUES, compare=False)
    bottom_field_first: bool = False

    @property
    def hdr(self) -> bool:
        """Whether the transfer is PQ or HLG. It is false once `tone_map` has made the frame SDR."""
        return self.color_transfer in ("smpte2084", "arib_std_b67")


def _unpickle(info: FrameInfo, state: list[Any]) -> None:
    """Fields are pickled in order, and an older release's pickle lacks the last ones."""
    for n, each in enumerate(_FIELDS):
        object.__setattr__(info, each.name, state[n] if n < len(state) else each.default)


_FIELDS = fields(FrameInfo)
# Early releases of Python 3.11 replace a method of this name in the class's body.
FrameInfo.__setstate__ = _unpickle  # type: ignore[attr-defined]


def with_values(info: FrameInfo, values: Mapping[str, Any]) -> FrameInfo:
    return replace(info, values=Values({**info.values, **values}))


def moved(info: FrameInfo, step: Geometry, region: Box | None = None) -> FrameInfo:
    """Return `info` with `step` added to its geometry, and to that of each of its `others`."""
    return changed(
        info,
        region=region or info.region,
        geometry=step if info.geometry is _IDENTITY else info.geometry.then(step),
        others=info.others and tuple(moved(other, step) for other in info.others),
    )


def changed(info: FrameInfo, **changes: object) -> FrameInfo:
    """This runs for every frame, and `dataclasses.replace` takes four times as long."""
    twin = object.__new__(FrameInfo)
    any(map(operator.call, _SETTERS.values(), itertools.repeat(twin), _ALL_FIELDS(info)))
    for name, value in changes.items():
        _SETTERS[name](twin, value)
    return twin


_SETTERS = {each.name: getattr(FrameInfo, each.name).__set__ for each in _FIELDS}
_ALL_FIELDS = operator.attrgetter(*_SETTERS)
_WHEN = operator.attrgetter("time", "index", "wall_time")
PLACEMENT = operator.attrgetter("geometry", "region", "width", "height", "pixel_aspect")
"""Gives all of an info that says where its picture lies."""


@final
class Infos(Sequence[FrameInfo]):
    """The infos of a batch. It acts as a tuple, but builds each info only when that is read.

    Args:
        rows: Each is an info, or a list of what it takes to build one: an info that is alike but
            for the rest, an index, a time and an arrival. The info is appended to that list, so
            all slices and joins give the same object for a frame.
        shared: The info that every row is alike to, if they are all such lists and that is known.
    """

    __slots__ = ("_rows", "_shared")

    def __init__(self, rows: tuple[Any, ...], shared: FrameInfo | None = None) -> None:
        self._rows, self._shared = rows, shared

    @classmethod
    def of(cls, infos: Iterable[FrameInfo]) -> "Infos":
        return infos if type(infos) is Infos else cls(tuple(infos))

    @classmethod
    def alike(
        cls, like: FrameInfo, indices: Iterable[int | None], times: Iterable[float], arrived: float
    ) -> "Infos":
        """`like` is as a source makes it, with no kept frame, no others and no values."""
        columns = itertools.repeat(like), indices, times, itertools.repeat(arrived)
        return cls(tuple(map(list, zip(*columns, strict=False))), like)

    @classmethod
    def joined(cls, parts: Sequence["Infos"]) -> "Infos":
        if len(parts) == 1:
            return parts[0]
        rows = tuple(itertools.chain.from_iterable([part._rows for part in parts]))
        shared = [part._shared for part in parts]
        return cls(rows, shared[0] if shared and shared.count(shared[0]) == len(shared) else None)

    @property
    def like(self) -> FrameInfo:
        """An info that equals the first in all but the index and the times. Nothing is built."""
        row = self._rows[0]
        like: FrameInfo = row[0] if type(row) is list else row
        return like

    @property
    def has_all_indices(self) -> bool:
        return None not in [row[1] if type(row) is list else row.index for row in self._rows]

    def when(self) -> Iterator[tuple[Any, ...]]:
        """Give the times, the indices and the wall times of all the frames. Nothing is built."""
        rows = [
            (row[2], row[1], row[0].wall_time) if type(row) is list else _WHEN(row)
            for row in self._rows
        ]
        return zip(*rows, strict=True)

    def placements(self) -> list[object]:
        if self._shared is not None:
            return [PLACEMENT(self._shared)] * len(self._rows)
        return [PLACEMENT(row[0] if type(row) is list else row) for row in self._rows]

    def moved(self, step: Geometry) -> "Infos":
        """Return the infos with `step` added to their geometry."""
        if self._shared is None:
            return Infos(tuple([moved(info, step) for info in self]))
        like = moved(self._shared, step)
        return Infos(tuple([[like, row[1], row[2], row[3]] for row in self._rows]), like)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, place: int) -> FrameInfo: ...
    @overload
    def __getitem__(self, place: slice) -> "Infos": ...
    def __getitem__(self, place: int | slice) -> "FrameInfo | Infos":
        found = self._rows[place]
        return Infos(found, self._shared) if type(place) is slice else _built(found)

    def __iter__(self) -> Iterator[FrameInfo]:
        return map(_built, self._rows)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, Infos | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: "Infos | tuple[FrameInfo, ...]") -> tuple[FrameInfo, ...]:
        return *self, *other

    def __radd__(self, other: tuple[FrameInfo, ...]) -> tuple[FrameInfo, ...]:
        return other + tuple(self)

    def __mul__(self, times: int) -> tuple[FrameInfo, ...]:
        return tuple(self) * times

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def __repr__(self) -> str:
        return repr(tuple(self))


def _built(row: Any) -> FrameInfo:
    if type(row) is list:
        if len(row) == 4:  # If two threads both append, the first wins.
            row.append(changed(row[0], index=row[1], time=row[2], arrived=row[3]))
        row = row[4]
    info: FrameInfo = row
    return info


def kept_bytes(infos: Sequence[FrameInfo]) -> int:
    """Return the size of the source frames that `infos` keep alive."""
    if type(infos) is Infos:
        if infos._shared is not None:
            return 0
        infos = infos._rows
    nbytes, last = 0, None
    for info in infos:
        if type(info) is not list and (info.frame is not None or info.others):
            if info.frame is not None and info.frame is not last:  # Crops share their frame.
                nbytes, last = nbytes + info.frame.nbytes, info.frame
            nbytes += kept_bytes(info.others)
    return nbytes
