"""Makes `Frame`s, with their infos, of a decoder's pictures."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import av
from av.video.reformatter import ColorPrimaries, ColorTrc

from stages._errors import DecodeError
from stages.decode._codec import Codec
from stages.decode._demuxer import Demuxer
from stages.decode._planes import Look, PlaneReader
from stages.decode._settings import Settings
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.resize._operator import ResizeOperator
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform

_TRANSFERS, _PRIMARIES = (
    {tag.value: tag.name.lower() for tag in tags if tag.name != "UNSPECIFIED"}
    for tags in (ColorTrc, ColorPrimaries)
)


class FrameMaker:
    """Serves one decoder.

    Args:
        arrive: Is given a frame's time, and returns its `arrived`. It may wait until that is due.
        resize: That of the next stage, if its work is to be done here.
    """

    _look: Look

    def __init__(
        self,
        demuxer: Demuxer,
        codec: Codec,
        settings: Settings,
        source: str,
        arrive: Callable[[float], float],
        resize: ResizeOperator | None,
    ) -> None:
        self._demuxer = demuxer
        self._codec = codec
        self._settings = settings
        self._source = source
        self._arrive = arrive
        self._planes = PlaneReader()
        self._renderer = None if resize is None else Renderer(Transform(resize.spec, None))
        self._traits: tuple[object, ...] = ()
        self._facts: dict[str, Any] = {}

    def look_again(self) -> None:
        """Mirroring and the pixels' shape are dear to read, and change only at keyframes."""
        self._traits = ()

    def make(self, picture: av.VideoFrame, index: int | None, time: float) -> Frame:
        traits = (
            picture.format.name,
            picture.width,
            picture.height,
            picture.colorspace,
            picture.color_range,
            picture.rotation,
            picture.interlaced_frame,
        )
        try:
            if traits != self._traits:
                self._study(picture)
                self._traits = traits
            look = self._look
            planes = self._planes.read(picture, look)
        except (ValueError, av.FFmpegError) as error:
            reason = error if type(error) is ValueError else f"FFmpeg cannot convert {traits[0]}"
            raise DecodeError(f"cannot decode {self._demuxer.shown}: {reason}") from None
        info = FrameInfo(time=time, index=index, arrived=self._arrive(time), **self._facts)
        if self._settings.keep_frame:  # a twin, since a frame in its own info would be a cycle
            info = replace(info, frame=Frame._from_planes(planes, look.matrix, look.levels, info))
        frame = Frame._from_planes(planes, look.matrix, look.levels, info)
        if self._renderer is None:
            return frame
        # The decoders only pass the result on, and the `Resize` after them takes either kind.
        return cast(Frame, self._renderer.resize(frame))

    def _study(self, picture: av.VideoFrame) -> None:
        settings = self._settings
        look = Look.of(picture, settings.color_matrix, settings.color_range)
        ratio = self._codec.context.sample_aspect_ratio
        aspect = self._demuxer.pixel_aspect or (
            ratio.numerator / ratio.denominator if ratio else 1.0
        )
        width, height = picture.width, picture.height
        if look.transpose:
            width, height, aspect = height, width, 1 / aspect
        self._look = look
        self._facts = {
            "source": self._source,
            "width": width,
            "height": height,
            "pixel_aspect": aspect,
            "interlaced": picture.interlaced_frame,
            "color_transfer": _TRANSFERS.get(picture.color_trc),
            "color_primaries": _PRIMARIES.get(picture.color_primaries),
        }
