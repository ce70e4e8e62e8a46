"""Turns pictures into packets, for files and for live streams. Everything here blocks."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.codec.context import Flags
from av.filter import Graph
from av.video.frame import PictureType
from av.video.plane import VideoPlane
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from stages._errors import InputError
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.items._packet import StreamInfo
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420, PixelFormat, rgb_format
from stages.media._payload import Payload
from stages.media.codec._storage import storage_of
from stages.media.write._encoding import Encoding

# FFmpeg's number for each matrix, and libswscale's name. That has none for YCgCo.
_MATRICES: dict[ColorMatrix, tuple[int, str | None]] = {
    "bt709": (1, "ITU709"),
    "fcc": (4, "FCC"),
    "bt601": (6, "ITU601"),
    "smpte240m": (7, "SMPTE240M"),
    "ycgco": (8, None),
    "bt2020": (9, "BT2020"),
}
_RANGES: dict[ColorRange, int] = {"limited": 1, "full": 2}
_UNEVEN_TICK = Fraction(1, 60_000)  # MPEG-4 takes no finer one.
_LOW_DELAY = {"preset": "veryfast", "tune": "zerolatency", "forced-idr": "1"}


class Still(NamedTuple):
    """A picture to encode.

    Attributes:
        pixels: The planes may be views of the user's array.
        info: None for a bare array.
        is_tone_mapped: The picture is deep only because it was HDR, so 8 bits are enough.
    """

    pixels: Picture
    info: FrameInfo | None
    is_tone_mapped: bool = False

    @classmethod
    def of_frame(cls, frame: Frame) -> "Still":
        return cls(frame._picture(), frame.info, frame._format.tone_mapping is not None)

    @classmethod
    def of_array(cls, array: NDArray[Any], info: FrameInfo | None) -> "Still":
        """Take (H, W, 3) RGB or (H, W, 1) gray, of uint8 or uint16, with no copy."""
        bits = 8 * array.itemsize
        if array.shape[2] == 1:
            return cls(Picture((array[:, :, 0],), PixelFormat("gray", bits), "bt601", "full"), info)
        planes = tuple(array[:, :, channel] for channel in (1, 2, 0))
        is_hdr = info is not None and info.hdr
        matrix: ColorMatrix = "bt2020" if is_hdr else "bt601"
        return cls(Picture(planes, rgb_format(bits), matrix, "full"), info)


class VideoEncoder:
    """The `first` picture sets the size and the colours, and later ones are converted to those.

    Args:
        rate: Guides the encoder. Each picture has its own time, unless they are `even` at this.
        live: Give each packet at once, and make a keyframe each second.
        size: In place of the first picture's.

    Attributes:
        stream: Describes the packets.
    """

    def __init__(
        self,
        encoding: Encoding,
        first: Still,
        rate: Fraction,
        threads: int,
        *,
        even: bool = False,
        live: bool = False,
        size: tuple[int, int] | None = None,
    ) -> None:
        own, info = first.pixels.format, first.info
        name, pixel_format = encoding.choose(own._replace(bits=8) if first.is_tone_mapped else own)
        encoder: Any = av.CodecContext.create(name, "w")
        self._encoder, self._live = encoder, live
        self._pictures = _Pictures(encoding, encoder, pixel_format, first, size)
        tick = 1 / rate if even and rate.numerator < 1 << 16 else _UNEVEN_TICK
        self._tick, self._ticks_a_second = tick, float(1 / tick)
        self._times: dict[int, tuple[float, float]] = {}
        self._pts, self._next_keyframe = -1, 0.0
        encoder.time_base, encoder.framerate = self._tick, rate
        encoder.flags |= Flags.global_header
        options = encoding.options_for(name)
        if live:
            options = (_LOW_DELAY if name in ("libx264", "libx265") else {}) | options
            encoder.max_b_frames, encoder.thread_count = 0, threads
        else:
            # Frame threads often wait for each other, so there are more of them than cores.
            encoder.thread_type, encoder.thread_count = "AUTO", min(threads * 3 // 2, 32)
            if name == "libx264" and info is not None and info.wall_time is not None:
                options = {"rc-lookahead": "8"} | options  # A kill loses what the encoder holds.
        encoder.options = options
        try:
            encoder.open()
        except (av.FFmpegError, ValueError) as error:
            raise InputError(
                f"{encoding.owner} cannot start {name} for {encoder.width}x{encoder.height} "
                f"{pixel_format}: {error}"
            ) from error
        self.stream = StreamInfo(
            kind="video",
            codec=encoder.codec.canonical_name,
            time_base=Fraction(1, 1_000_000),
            rate=rate,
            extradata=encoder.extradata or b"",
            format=pixel_format,
            width=encoder.width,
            height=encoder.height,
            pixel_aspect=self._pictures.aspect,
            # libx265 does not tell FFmpeg of its B-frames.
            reorder_depth=2 if name == "libx265" and not live else encoder.reorder_depth,
            color=self._pictures.tags,
        )

    def encode(self, still: Still, time: float, seconds: float) -> Iterator[Payload]:
        """Give the packets that are ready after a picture, which is shown for `seconds`."""
        picture = self._pictures.of(still)
        pts = self._pts = max(self._pts + 1, round(time * self._ticks_a_second))
        picture.time_base, picture.pts = self._tick, pts
        self._times[pts] = time, seconds
        if self._live and time >= self._next_keyframe - 1e-6:
            picture.pict_type, self._next_keyframe = PictureType.I, time + 1
        return self._packets(picture)

    def flush(self) -> Iterator[Payload]:
        """Give the packets of all the pictures that the encoder still holds."""
        return self._packets(None)

    def start_gop(self) -> None:
        """Make the next picture of a live stream a keyframe."""
        self._next_keyframe = -np.inf

    def _packets(self, picture: av.VideoFrame | None) -> Iterator[Payload]:
        for packet in self._encoder.encode_lazy(picture):
            time, seconds = self._times.pop(packet.pts, (packet.pts / self._ticks_a_second, 0))
            yield Payload(self.stream, bytes(packet), time, seconds, packet.is_keyframe)


class _Pictures:
    """Tells `encoder` what its pictures will be, and converts each still to that.

    Attributes:
        tags: FFmpeg's numbers for the range, the matrix, the primaries and the transfer.
    """

    def __init__(
        self,
        encoding: Encoding,
        encoder: Any,
        pixel_format: str,
        first: Still,
        size: tuple[int, int] | None,
    ) -> None:
        pixels, info = first.pixels, first.info
        self._owner = encoding.owner
        self._exact = _shape_of(pixels) if encoding.lossless else None
        self._name = "rgb24" if pixel_format == "pal8" else pixel_format
        target = self._target = storage_of(self._name, wants_alpha=False).format
        self._pitch = (target.pitch_x, target.pitch_y) if target.model == "yuv" else (1, 1)
        self._reformatter = VideoReformatter()
        self._picture: av.VideoFrame | None = None
        self._planes: list[NDArray[Any]] = []
        self._kind: object = None
        self._address = 0

        width, height = size or pixels.planes[0].shape[::-1]
        is_unscaled = info is not None and (info.geometry.scale_x, info.geometry.scale_y) == (1, 1)
        aspect = info.pixel_aspect if info is not None and is_unscaled else 1
        if not encoding.container.keeps_aspect(encoder.codec.canonical_name):
            width, aspect = width if encoding.lossless else max(1, round(width * aspect)), 1
        self._size = width + width % self._pitch[0], height + height % self._pitch[1]
        self.aspect = Fraction(aspect).limit_denominator(9999)
        self._palette = _palette_filter(*self._size) if pixel_format == "pal8" else None

        self._matrix: ColorMatrix = "bt601" if pixel_format.startswith("yuvj") else pixels.matrix
        self._range: ColorRange = pixels.color_range if pixels.format.model == "yuv" else "limited"
        if target.model == "rgb" or pixel_format.startswith("yuvj"):
            self._range = "full"
        elif target.model == "gray":
            self._range = pixels.color_range
        # A bare array is what a screen shows. Players guess otherwise for BT.601 with no more tags.
        transfer = "bt709" if info is None else info.color_transfer or "unspecified"
        primaries = "bt709" if info is None else info.color_primaries or "unspecified"
        self.tags = (
            _RANGES[self._range],
            0 if target.model == "rgb" else _MATRICES[self._matrix][0],
            int(ColorPrimaries[primaries.upper()]),
            int(ColorTrc[transfer.upper()]),
        )
        encoder.width, encoder.height = self._size
        encoder.pix_fmt, encoder.sample_aspect_ratio = pixel_format, self.aspect
        encoder.color_range, encoder.colorspace = self.tags[:2]
        encoder.color_primaries, encoder.color_trc = self.tags[2:]

    def of(self, still: Still) -> av.VideoFrame:
        pixels = still.pixels
        if self._exact is not None and self._exact != (shape := _shape_of(pixels)):
            raise InputError(
                f"{self._owner}: a lossless video that began with {self._exact} cannot hold {shape}"
            )
        pixels = self._with_our_matrix(pixels)
        height, width = pixels.planes[0].shape
        size = width + width % self._pitch[0], height + height % self._pitch[1]
        if self._name == "yuv420p" and pixels.suits_to_yuv420:
            pixels = pixels._replace(matrix=self._matrix, color_range=self._range)
            picture, planes = self._canvas(YUV420, *size)
            pixels.to_yuv420(planes)
            own, levels = YUV420, self._range
        else:
            own, levels = (
                pixels.format,
                "full" if pixels.format.model == "rgb" else pixels.color_range,
            )
            picture, planes = self._canvas(own, *size)
            for plane, source in zip(planes, pixels.separate_planes, strict=True):
                _copy_padded(source, plane)
        if (own.name, size, levels) != (self._name, self._size, self._range):
            matrix = _MATRICES[pixels.matrix if self._target.model == "rgb" else self._matrix][1]
            picture = self._reformatter.reformat(
                picture,
                *self._size,
                self._name,
                src_colorspace=matrix,
                dst_colorspace=matrix,
                src_color_range=_RANGES[levels],
                dst_color_range=self.tags[0],
                threads=1,
            )
        if self._palette is None:
            return picture
        picture.pts = 0
        self._palette.vpush(picture)
        return self._palette.vpull()

    def _canvas(
        self, format: PixelFormat, width: int, height: int
    ) -> tuple[av.VideoFrame, list[NDArray[Any]]]:
        """Return a picture and its planes. The last serves again, unless the encoder holds it."""
        if self._picture is None or self._kind != (format, width, height):
            self._picture = av.VideoFrame(width, height, format.name)
            self._picture.color_range, self._picture.colorspace = self.tags[:2]
            self._kind, self._address = (format, width, height), 0
        picture: Any = self._picture
        picture.make_writable()
        picture.pict_type = PictureType.NONE
        if self._address != (address := VideoPlane(picture, 0).buffer_ptr):
            dtype, self._address = format.dtype, address
            self._planes = [
                np.ndarray((p.height, p.width), dtype, p, 0, (p.line_size, dtype.itemsize))
                for p in picture.planes
            ]
        return picture, self._planes

    def _with_our_matrix(self, pixels: Picture) -> Picture:
        """libswscale changes no YUV to another matrix, and has no YCgCo, so those go by our RGB."""
        if pixels.format.model == "yuv":
            is_kept = self._target.model != "rgb" and pixels.matrix == self._matrix
            if is_kept or (self._target.model == "rgb" and _MATRICES[pixels.matrix][1]):
                return pixels
            rgb = pixels.to_rgb(8 if pixels.format.bits == 8 else 16)
            pixels = Picture.of_rgb(rgb, "bt601", "full")
        if self._target.model == "yuv" and _MATRICES[self._matrix][1] is None:
            pixels = pixels._replace(matrix=self._matrix, color_range=self._range)
            return pixels.as_yuv(PixelFormat("yuv", self._target.bits, 1, 1))
        return pixels


def _shape_of(pixels: Picture) -> str:
    height, width = pixels.planes[0].shape
    colours = f" {pixels.matrix} {pixels.color_range}" * (pixels.format.model == "yuv")
    return f"{width}x{height} {pixels.format.name}{colours}"


def _copy_padded(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Where the target is larger, the last row or column is repeated."""
    rows, columns = source.shape
    target[:rows, :columns] = source
    if target.shape != source.shape:
        target[:rows, columns:] = source[:, -1:]
        target[rows:] = target[rows - 1]


def _palette_filter(width: int, height: int) -> Graph:
    """Return a graph that gives each picture of a GIF the 256 colours that suit it best."""
    graph = Graph()
    graph.threads = 1
    add: Callable[..., Any] = graph.add
    source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=Fraction(1))
    split, use = add("split"), add("paletteuse", "new=1")
    find = add("palettegen", "stats_mode=single")
    source.link_to(split)
    split.link_to(use, 0, 0)
    split.link_to(find, 1, 0)
    find.link_to(use, 0, 1)
    use.link_to(add("buffersink"))
    graph.configure()
    return graph
