"""Gathers a decoder's pictures into runs of frames, with their infos."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

import av

from stages._errors import DecodeError
from stages.items._frame_run import FrameRun, RunKind, SeparatePlanes, Stack
from stages.items._info import FrameInfo, Infos, changed
from stages.media.codec._av_frames import PRIMARIES, TRANSFERS
from stages.media.codec._codec import Codec
from stages.media.codec._direct import direct_decoding
from stages.media.codec._field_order import FieldOrder
from stages.media.codec._pictures import (
    UPRIGHT,
    PictureSpec,
    PixelOptions,
    PlaneReader,
    orientation_of,
)
from stages.media.codec._storage import has_alpha
from stages.media.demux._streams import StreamFacts, ratio

_FORMAT_OF = operator.attrgetter(
    "format.name", "width", "height", "colorspace", "color_range", "rotation", "interlaced_frame"
)
_PLANES_OF, _STRIDE_OF = operator.attrgetter("planes"), operator.attrgetter("line_size")

# A run's pictures must still be in the processor's cache when they are rendered. Each also takes a
# buffer from the decoder, and a short video has too few frames to pay for many new ones.
_RUN_FRAMES, _RUN_BYTES = 32, 2_600_000


@dataclass(frozen=True, kw_only=True)
class FrameOptions:
    """What the frames of one read have in common.

    Attributes:
        source: The name for `info.source`.
        clock: Gives `info.arrived`.
        stamp: Is given a live frame's time, and returns more fields for its info. It may wait.
            Each frame is then a run of one.
        keep_frame: Put each frame into its own `info.frame`.
    """

    source: str
    pixels: PixelOptions
    clock: Callable[[], float] = monotonic
    stamp: Callable[[float], dict[str, Any]] | None = None
    keep_frame: bool = False


class _PictureKind(NamedTuple):
    """All that the pictures of a run share. `like` is their info, but for the index and times."""

    spec: PictureSpec
    like: FrameInfo
    most_frames: int


class RunMaker:
    """Serves one decoder.

    The display matrix and the aspect ratio are slow to read, so they are read only at a keyframe,
    or when the pictures' format changes.

    Attributes:
        runs: Those that are complete. The caller takes them.
    """

    _kind: _PictureKind

    def __init__(self, shown: str, facts: StreamFacts, codec: Codec, options: FrameOptions) -> None:
        self.runs: deque[FrameRun] = deque()
        self._indices: list[int | None] = []
        self._shown = shown
        self._facts = facts
        self._codec = codec
        self._options = options
        self._as_opaque = replace(options.pixels, background=None)
        self._planes = PlaneReader()
        self._field_order = FieldOrder()
        self._key_orientation = UPRIGHT
        self._format: object = None  # While pictures have this, nothing else need be looked at.
        self._studied: tuple[object, ...] | None = None
        self._pictures: list[av.VideoFrame] = []
        self._times: list[float] = []
        self._direct = None if options.stamp or options.keep_frame else direct_decoding()
        self._usual: tuple[bytes, RunKind] | None = None

    @property
    def usual(self) -> tuple[bytes, RunKind] | None:
        """The kind of picture that needs no look from Python now, and that of its runs."""
        return self._usual if self._key_orientation == UPRIGHT else None

    @property
    def room(self) -> int:
        """How many more pictures the run can take, if they have the codec's latest size."""
        if self._studied is None:
            return 1
        pixels = self._codec.context.width * self._codec.context.height
        return min(self._kind.most_frames - len(self._times), _RUN_BYTES // max(1, pixels))

    def restart(self) -> None:
        self._key_orientation, self._format = UPRIGHT, None
        self._pictures, self._indices, self._times = [], [], []
        self.runs.clear()

    def note_keyframe(self, picture: av.VideoFrame) -> None:
        """Call this for every keyframe, wanted or not.

        A rotation in the bitstream is attached to the keyframe alone, and holds for its GOP.
        """
        self._key_orientation, self._format = orientation_of(picture), None

    def add(self, picture: av.VideoFrame, index: int | None, time: float) -> None:
        if _FORMAT_OF(picture) != self._format:
            self.describe(picture)
        self._pictures.append(picture)
        self._indices.append(index)
        self._times.append(time)
        if len(self._times) >= self._kind.most_frames:
            self.finish()

    def finish(self) -> None:
        """End the run that is being gathered, if there is one."""
        pictures, indices, times = self._pictures, self._indices, self._times
        if not pictures:
            return
        self._pictures, self._indices, self._times = [], [], []
        if (stack := self._where_they_lie(pictures)) is not None:
            self._add_run(stack, indices, times)
            return
        for picture, index, time in zip(pictures, indices, times, strict=True):
            try:
                planes = self._planes.read(picture, spec := self._kind.spec)
            except av.FFmpegError:
                raise self._refusal(f"FFmpeg cannot convert {picture.format.name}") from None
            self._add_run(Stack([plane[None] for plane in planes], spec.format, 1), [index], [time])

    def describe(self, picture: av.VideoFrame) -> FrameInfo:
        """Return the info that the picture's format decides. If that is new, the run ends."""
        picture_format, pixels = _FORMAT_OF(picture), self._options.pixels
        may_be_transparent = pixels.background is not None and has_alpha(picture.format.name)
        if not may_be_transparent or self._planes.is_opaque(picture):
            pixels = self._as_opaque
        own = orientation_of(picture)
        orientation = self._key_orientation if own == UPRIGHT else own
        is_bottom_first = self._field_order.is_bottom_first(picture)
        coded_aspect = self._codec.context.sample_aspect_ratio
        tags = picture.color_trc, picture.color_primaries
        studied = picture_format, pixels, orientation, is_bottom_first, coded_aspect, tags
        if studied != self._studied:
            self.finish()
            try:
                spec = PictureSpec.of(picture, pixels, self._facts.crop, orientation)
            except ValueError as error:
                raise self._refusal(str(error)) from None
            aspect = self._facts.pixel_aspect or float(ratio(coded_aspect)) or 1.0
            self._kind = self._kind_of(picture, spec, aspect, is_bottom_first)
            self._studied, self._usual = studied, None
        # Only a look at each picture tells whether it is opaque, and which field comes first.
        self._format = None if may_be_transparent or picture.interlaced_frame else picture_format
        self._note_usual(picture)
        return self._kind.like

    def note_taken(self, indices: Sequence[int | None], times: Sequence[float]) -> Infos:
        """Go on as if pictures of the `usual` kind had been added, and return their infos."""
        if times and self._studied is not None:
            self._format = self._studied[0]
        return Infos.alike(self._kind.like, indices, times, self._options.clock())

    def _note_usual(self, picture: av.VideoFrame) -> None:
        spec, like, _ = self._kind
        may_be = self._format is not None and spec.is_as_decoded
        if not may_be or self._direct is None or (kind := self._direct.kind_of(picture)) is None:
            self._usual = None
        elif self._usual is None or kind != self._usual[0]:
            stack = self._where_they_lie([picture])
            self._usual = stack and (
                kind,
                RunKind(stack.locate()[0], spec.matrix, spec.levels, like),
            )

    def _kind_of(
        self, picture: av.VideoFrame, spec: PictureSpec, aspect: float, is_bottom_first: bool
    ) -> _PictureKind:
        width, height = spec.upright_size(picture)
        is_sdr = spec.is_tone_mapped
        like = FrameInfo(
            source=self._options.source,
            width=width,
            height=height,
            pixel_aspect=1 / aspect if spec.transpose else aspect,
            interlaced=picture.interlaced_frame,
            bottom_field_first=is_bottom_first,
            color_transfer="bt709" if is_sdr else TRANSFERS.get(picture.color_trc),
            color_primaries="bt709" if is_sdr else PRIMARIES.get(picture.color_primaries),
        )
        nbytes = sum([plane.buffer_size for plane in picture.planes])
        may_wait = spec.is_as_decoded and self._options.stamp is None
        most = max(1, min(_RUN_FRAMES, _RUN_BYTES // nbytes)) if may_wait else 1
        return _PictureKind(spec, like, most)

    def _where_they_lie(self, pictures: list[av.VideoFrame]) -> Stack | None:
        """Return the decoder's own planes, unless they need rearranging or differ in stride."""
        spec, planes = self._kind.spec, list[SeparatePlanes]()
        if not spec.is_as_decoded:
            return None
        by_plane = list(zip(*map(_PLANES_OF, pictures), strict=True))[:3]
        dtype = spec.format.dtype
        for buffers in by_plane:
            first = buffers[0]
            if (stride := first.line_size) < 0 or set(map(_STRIDE_OF, buffers)) != {stride}:
                return None
            shape = first.height, first.width * (2 if planes and len(by_plane) == 2 else 1)
            planes.append(SeparatePlanes(buffers, (shape, (stride, dtype.itemsize), dtype)))
        return Stack(planes, spec.format, len(pictures))

    def _add_run(self, stack: Stack, indices: list[int | None], times: list[float]) -> None:
        (spec, like, _), options = self._kind, self._options
        if options.stamp is not None:
            like = changed(like, **options.stamp(times[0]))
        infos = Infos.alike(like, indices, times, options.clock())
        run = FrameRun(stack, spec.matrix, spec.levels, infos)
        if options.keep_frame:
            run.keep_frames()
        self.runs.append(run)

    def _refusal(self, reason: str) -> DecodeError:
        return DecodeError(f"cannot decode {self._shown}: {reason}")
