"""Makes `Frame`s, with their infos, of a decoder's pictures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import av
from av.video.reformatter import ColorPrimaries, ColorTrc

from stages._errors import DecodeError, InputError
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.items._resized_frame import ResizedFrame
from stages.media.codec._codec import Codec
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
from stages.transform._fusion import Fusion
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform

_TRANSFERS, _PRIMARIES = (
    {tag.value: tag.name.lower() for tag in tags if tag.name != "UNSPECIFIED"}
    for tags in (ColorTrc, ColorPrimaries)
)

# Decoding a picture drives the interpreter out of the processor's caches, and Python then runs at a
# third of its speed. So small pictures are decoded, described and resized in runs. The bytes of a
# run are those of its pictures and of their resized frames.
_RUN_FRAMES, _RUN_BYTES = 8, 4_600_000


@dataclass(frozen=True, kw_only=True)
class FrameOptions:
    """What the frames of one read have in common.

    Attributes:
        source: The name for `info.source`.
        arrive: Is given a frame's time, and returns its `info.arrived`. It may wait first.
        stamp: Is given a live frame's time, after `arrive`, and returns more fields for its info.
        keep_frame: Put each frame into its own `info.frame`.
        fusion: Make a `ResizedFrame` of each picture at once, while it is still in the cache.
        in_runs: With `fusion`, a task's small frames come several at a time, as a list.
    """

    source: str
    pixels: PixelOptions
    arrive: Callable[[float], float]
    stamp: Callable[[float], dict[str, Any]] | None = None
    keep_frame: bool = False
    fusion: Fusion | None = None
    in_runs: bool = False


class FrameMaker:
    """Serves one decoder.

    The display matrix and the aspect ratio are slow to read, so they are cached until the next
    keyframe, or until the pictures' format changes.

    Attributes:
        run_length: How many pictures it pays to decode before any of them is made into a frame.
    """

    _spec: PictureSpec

    def __init__(self, shown: str, facts: StreamFacts, codec: Codec, options: FrameOptions) -> None:
        self._shown = shown
        self._facts = facts
        self._codec = codec
        self._options = options
        self._as_opaque = replace(options.pixels, background=None)
        self._planes = PlaneReader()
        self._field_order = FieldOrder()
        self._key_orientation = UPRIGHT
        self._format: tuple[object, ...] = ()
        self._kind: object = None
        self._fields: dict[str, Any] = {}
        fusion = options.fusion
        self._renderer: Renderer | None = None
        if fusion is not None:
            self._renderer = Renderer(Transform(fusion.resize, None), fusion.pool)
        self._resized_fields: dict[str, Any] | None = None  # set while pictures are like the last
        self.run_length = 1
        if options.in_runs and fusion is not None and not options.keep_frame and facts.pixels:
            frame_bytes = facts.pixels * 3 // 2 + fusion.resize.frame_bytes
            self.run_length = max(1, min(_RUN_FRAMES, _RUN_BYTES // frame_bytes))

    def note_keyframe(self, picture: av.VideoFrame | None) -> None:
        """Call this for every keyframe, wanted or not, and with None when the decoder restarts.

        A rotation in the bitstream is attached to the keyframe alone, and holds for its GOP.
        """
        self._key_orientation = UPRIGHT if picture is None else orientation_of(picture)
        self._format = ()

    def make(self, picture: av.VideoFrame, index: int | None, time: float) -> Frame | ResizedFrame:
        frame = self.begin(picture, index, time)
        self.finish()
        return frame

    def finish(self) -> None:
        if self._renderer is not None:
            self._renderer.finish()

    def begin(self, picture: av.VideoFrame, index: int | None, time: float) -> Frame | ResizedFrame:
        """Like `make`, but the frame may have no pixels until `finish` is called."""
        fields, renderer = self.describe(picture), self._renderer
        arrived = self._options.arrive(time)
        stamps = {} if (stamp := self._options.stamp) is None else stamp(time)
        if renderer is not None and (resized_fields := self._resized_fields) is not None:
            info = FrameInfo(time=time, index=index, arrived=arrived, **resized_fields, **stamps)
            if (resized := renderer.resize_alike(picture.planes, info)) is not None:
                return resized
        info = FrameInfo(time=time, index=index, arrived=arrived, **fields, **stamps)
        frame = self._whole(picture, info)
        if renderer is None:
            return frame
        self._resized_fields = None
        try:
            resized = renderer.resize(frame)
        except (InputError, MemoryError):
            return frame  # The `Resize` then meets the error itself, under its own policy.
        is_as_decoded = self._spec.is_as_decoded and not self._options.keep_frame
        geometry = {"geometry": resized.info.geometry}
        self._resized_fields = fields | geometry if is_as_decoded else None
        return resized

    def describe(self, picture: av.VideoFrame) -> dict[str, Any]:
        """Return the fields of `FrameInfo` that the picture's format decides."""
        name, pixels = picture.format.name, self._options.pixels
        may_be_transparent = pixels.background is not None and has_alpha(name)
        picture_format = (
            may_be_transparent and not self._planes.is_opaque(picture),
            name,
            picture.width,
            picture.height,
            picture.colorspace,
            picture.color_range,
            picture.rotation,
            (interlaced := picture.interlaced_frame),
            interlaced and self._field_order.is_bottom_first(picture),
        )
        if picture_format != self._format:
            before = self._kind
            self._study(picture, pixels if picture_format[0] else self._as_opaque)
            self._format, self._kind = picture_format, (picture_format, self._spec, self._fields)
            if self._kind != before:
                self._resized_fields = None
        return self._fields

    def _whole(self, picture: av.VideoFrame, info: FrameInfo) -> Frame:
        spec = self._spec
        try:
            planes = self._planes.read(picture, spec)
        except av.FFmpegError:
            raise self._refusal(f"FFmpeg cannot convert {picture.format.name}") from None
        if self._options.keep_frame:  # It keeps a twin, since a frame in its own info is a cycle.
            twin = Frame._from_planes(planes, spec.matrix, spec.levels, info, spec.format)
            info = replace(info, frame=twin)
        return Frame._from_planes(planes, spec.matrix, spec.levels, info, spec.format)

    def _study(self, picture: av.VideoFrame, pixels: PixelOptions) -> None:
        own = orientation_of(picture)
        orientation = self._key_orientation if own == UPRIGHT else own
        try:
            spec = PictureSpec.of(picture, pixels, self._facts.crop, orientation)
        except ValueError as error:
            raise self._refusal(str(error)) from None
        coded_aspect = float(ratio(self._codec.context.sample_aspect_ratio))
        aspect = self._facts.pixel_aspect or coded_aspect or 1.0
        width, height = spec.upright_size(picture)
        self._spec = spec
        self._fields = {
            "source": self._options.source,
            "width": width,
            "height": height,
            "pixel_aspect": 1 / aspect if spec.transpose else aspect,
            "interlaced": picture.interlaced_frame,
            "bottom_field_first": self._field_order.is_bottom_first(picture),
            "color_transfer": _TRANSFERS.get(picture.color_trc),
            "color_primaries": _PRIMARIES.get(picture.color_primaries),
        }
        if spec.is_tone_mapped:
            self._fields |= {"color_transfer": "bt709", "color_primaries": "bt709"}

    def _refusal(self, reason: str) -> DecodeError:
        return DecodeError(f"cannot decode {self._shown}: {reason}")
