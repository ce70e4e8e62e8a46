"""One picture, which is NV12 to its users."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stages._advice import advising
from stages._arguments import one_of
from stages.items import _showing
from stages.items._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages.items._copying import for_pickling, frozen
from stages.items._info import FrameInfo, Geometry, moved, with_values
from stages.items._picture import Picture, interleaved
from stages.items._pixel_format import YUV420, PixelFormat
from stages.kernels._checks import AnyPlane, Plane, check_plane, chroma_shape, describe
from streamkit import ArgumentError, InputError

if TYPE_CHECKING:
    import av

_RTP_TICKS = 90_000  # in a second, as RTP and MPEG count for video


@final
@advising(
    {
        "shape dtype astype copy to_ndarray": "to_rgb() gives it as an array of (H, W, 3)",
        "time pts pts_seconds index": "its place in the video is in info.time and info.index",
    }
)
class Frame:
    """One picture. Its planes are read-only, and their rows may be padded.

    `y` and `uv` are always NV12. A frame from RGB, 4:4:4, 10 bits and so on keeps what its source
    holds in `planes`, and makes `y` and `uv` of those when they are first read.

    `numpy.asarray(frame)` is `frame.to_rgb()`.

    Args:
        y: Luma, uint8 of shape (H, W). It is not copied.
        uv: Interleaved chroma, uint8 of shape (ceil(H/2), 2 * ceil(W/2)). It is not copied.

    Attributes:
        color_matrix, color_range: How the planes' values become RGB, as the source is tagged.
        nbytes: The size of the planes that the frame was made with, without row padding.
    """

    # `_y`, `_uv` and `_tone_mapped` are caches, which may be None until they are needed.
    __slots__ = (
        "_format",
        "_planes",
        "_tone_mapped",
        "_uv",
        "_y",
        "color_matrix",
        "color_range",
        "info",
        "nbytes",
    )
    _made_by = "Decode, DecodePackets after Demux, Unbatch after Resize, or Frame.from_rgb"

    def __init__(
        self,
        y: Plane,
        uv: Plane,
        *,
        color_matrix: ColorMatrix = "bt601",
        color_range: ColorRange = "limited",
        info: FrameInfo | None = None,
    ) -> None:
        if not isinstance(y, np.ndarray) or y.ndim != 2 or not y.size:
            raise InputError(f"Frame: y must be a 2-D uint8 array, not {describe(y)}")
        height, width = y.shape
        check_plane("Frame: y", y, (height, width))
        check_plane("Frame: uv", uv, chroma_shape(height, width))
        self.nbytes: int = y.size + uv.size
        self._planes: tuple[AnyPlane, ...] = frozen(y), frozen(uv)
        self._format = YUV420
        self._y: Plane | None = self._planes[0]
        self._uv: Plane | None = self._planes[1]
        self._tone_mapped: Picture | None = None
        self.color_matrix = one_of("Frame", "color_matrix", color_matrix, MATRICES)
        self.color_range = one_of("Frame", "color_range", color_range, BLACK)
        self.info = info or FrameInfo(source="Frame", width=width, height=height)

    @classmethod
    def from_rgb(cls, rgb: ArrayLike, *, info: FrameInfo | None = None) -> "Frame":
        """Return a frame that holds a copy of (H, W, 3) RGB or of (H, W) gray, in uint8 or uint16.

        Nothing is lost. Its `y` and `uv` are full-range BT.601. `info` gives it a source and a
        time; frames that have none make a video of 25 frames a second.
        """
        array = np.asarray(rgb)
        is_picture = array.ndim >= 2 and array.shape[2:] in ((), (3,)) and array.size
        if not is_picture or array.dtype.kind != "u" or array.itemsize > 2:
            raise InputError(
                "Frame.from_rgb: needs uint8 or uint16 of shape (H, W, 3) or (H, W), "
                f"not {describe(array)}"
            )
        if not isinstance(info, FrameInfo | None):
            raise ArgumentError(f"Frame.from_rgb: info must be a FrameInfo, not {info!r:.80}")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if array.ndim == 3:
            picture = Picture.of_rgb(array, "bt601", "full")
        else:
            gray = PixelFormat("gray", 8 * array.itemsize)
            picture = Picture((frozen(array.copy()),), gray, "bt601", "full")
        height, width = array.shape[:2]
        return cls._of(picture, info or FrameInfo(source="Frame", width=width, height=height))

    @classmethod
    def from_av(
        cls,
        picture: "av.VideoFrame",
        *,
        source: str = "Frame",
        info: FrameInfo | None = None,
        tone_map: bool = True,
    ) -> "Frame":
        """Return PyAV's frame as `Decode` would give it. Planar pixels are shared, and not copied.

        Args:
            source: The name for its info, whose time is the picture's own.
            info: In place of that info.
            tone_map: As in `Decode`.
        """
        from stages.media.codec._av_frames import frame_of

        return frame_of(picture, info, source, tone_map)

    def to_av(self) -> "av.VideoFrame":
        """Return a copy as PyAV's frame, with the same samples, colour tags and time."""
        from stages.media.codec._av_frames import picture_of

        return picture_of(self, _RTP_TICKS)

    @classmethod
    def _from_planes(
        cls,
        planes: Sequence[AnyPlane],
        matrix: ColorMatrix,
        color_range: ColorRange,
        info: FrameInfo,
        pixel_format: PixelFormat = YUV420,
    ) -> "Frame":
        """Wrap read-only planes, with no checks. Chroma may be one plane or two."""
        frame = cls.__new__(cls)
        frame._planes, frame._format = tuple(planes), pixel_format
        frame._y = planes[0] if pixel_format == YUV420 else None
        frame._uv = frame._tone_mapped = None
        samples = math.prod(planes[0].shape) + math.prod(planes[-1].shape) * (len(planes) - 1)
        frame.nbytes = samples * planes[0].dtype.itemsize  # A back end's array may have no nbytes.
        frame.color_matrix, frame.color_range, frame.info = matrix, color_range, info
        return frame

    @classmethod
    def _of(cls, picture: Picture, info: FrameInfo) -> "Frame":
        planes, pixel_format, matrix, color_range = picture
        return cls._from_planes(planes, matrix, color_range, info, pixel_format)

    @property
    def y(self) -> Plane:
        """Luma, (H, W). `y.strides[0]` is the distance between its rows."""
        if (y := self._y) is None:
            y = self._y = self._picture(keep=True).luma(YUV420)
        return y

    @property
    def uv(self) -> Plane:
        """Chroma as U, V, U, V, of shape (ceil(H/2), 2 * ceil(W/2))."""
        if (uv := self._uv) is None:
            if self._format != YUV420:
                uv = self._picture(keep=True).chroma(YUV420)
            else:
                uv = planes[1] if len(planes := self._planes) == 2 else interleaved(*planes[1:])
            self._uv = uv
        return uv

    @property
    def pixel_format(self) -> str:
        """FFmpeg's name for what `planes` holds, such as "yuv420p", "yuv444p10le" or "gbrp"."""
        picture = self._picture(keep=True)
        is_nv12 = len(picture.planes) == 2 and picture.format == YUV420
        return "nv12" if is_nv12 else picture.format.name

    @property
    def planes(self) -> tuple[NDArray[Any], ...]:
        """The samples at their own depth and resolution, as uint8 or uint16, in FFmpeg's order.

        That is Y, U and V; or G, B and R; or one plane of gray; or for "nv12", `y` and `uv`.
        """
        picture = self._picture(keep=True)
        return picture.planes if picture.format == YUV420 else picture.separate_planes

    @property
    def width(self) -> int:
        return int(self._planes[0].shape[1])

    @property
    def height(self) -> int:
        return int(self._planes[0].shape[0])

    def to_rgb(self) -> Plane:
        """Return a new (H, W, 3) uint8 array. This and `with_rgb` block, so use them in a `Map`."""
        return self._picture().to_rgb()

    def with_rgb(self, rgb: ArrayLike) -> "Frame":
        """Return a frame with this one's info, colour tags and size, and another picture.

        The result is NV12 if this frame is YUV 4:2:0, and otherwise keeps the RGB as it is.
        """
        array, shape = np.asarray(rgb), (self.height, self.width, 3)
        if array.dtype != np.uint8 or array.shape != shape:
            raise InputError(f"with_rgb: needs uint8 of shape {shape}, not {describe(array)}")
        picture = Picture.of_rgb(array, self.color_matrix, self.color_range)
        is_420 = self._format.model == "yuv" and self._format.is_420
        return Frame._of(picture.as_yuv(YUV420) if is_420 else picture, self.info)

    def with_values(self, /, **values: Any) -> "Frame":
        """Return the same picture with `values` added to `info.values`, which every stage keeps."""
        twin = self.__copy__()
        twin.info = with_values(self.info, values)
        return twin

    def crop(self, box: ArrayLike) -> "Frame":
        """Return a view of (left, top, right, bottom), whose info maps back to the source frame.

        The box is clipped to the frame, and grown to even edges, since chroma can only be cut
        there. `info.region` of the result says what was taken.
        """
        given = np.asarray(box, np.float64)
        if given.shape != (4,) or not all(map(math.isfinite, edges := given.tolist())):
            raise ArgumentError(f"crop: box must be (left, top, right, bottom), not {box!r}")
        left, top = (max(0, math.floor(edge / 2) * 2) for edge in edges[:2])
        # A detector may give a box of no width, which then gets the pixels that it lies on.
        right, bottom = (
            min(side, 2 * max(math.ceil(high / 2), math.floor(low / 2) + 1))
            for side, low, high in zip((self.width, self.height), edges[:2], edges[2:], strict=True)
        )
        if left >= right or top >= bottom or edges[2] < edges[0] or edges[3] < edges[1]:
            raise ArgumentError(
                f"crop: {edges} holds no pixel of a {self.width}x{self.height} frame"
            )
        planes = self._format.cut(self._planes, left, top, right - left, bottom - top)
        step = self.info.geometry
        x0, x1 = sorted([(x - step.offset_x) / step.scale_x for x in (left, right)])
        y0, y1 = sorted([(y - step.offset_y) / step.scale_y for y in (top, bottom)])
        info = moved(self.info, Geometry(offset_x=-left, offset_y=-top), (x0, y0, x1, y1))
        return Frame._from_planes(planes, self.color_matrix, self.color_range, info, self._format)

    def map_arrays(self, fn: Callable[[Plane], Plane]) -> "Frame":
        """Return a copy that holds `fn` of each plane. A run moves frames to a device by this.

        For 8-bit 4:2:0 those are `y` and `uv`. Any other frame keeps its own planes.
        """
        own = (self.y, self.uv) if self._format == YUV420 else self._planes
        tags = self.color_matrix, self.color_range
        return Frame._from_planes([fn(plane) for plane in own], *tags, self.info, self._format)

    def _picture(self, *, keep: bool = False) -> Picture:
        """Return the pixels as users see them. With `keep`, a tone mapping is done only once."""
        picture = self._tone_mapped
        if picture is None:
            picture = Picture(self._planes, self._format, self.color_matrix, self.color_range)
            if self._format.tone_mapping is not None:
                picture = picture.tone_mapped()
                self._tone_mapped = picture if keep else None
        return picture

    def _read_only_twin(self) -> "Frame | None":
        """Return a twin for a `Fork`, if `map_arrays` would have to interleave U and V."""
        return self.__copy__() if len(self._planes) == 3 and self._format == YUV420 else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Frame holds planes, so it cannot become RGB without a copy")
        return np.asarray(self.to_rgb(), dtype)

    def __copy__(self) -> "Frame":
        tags = self.color_matrix, self.color_range
        twin = Frame._from_planes(self._planes, *tags, self.info, self._format)
        twin._y, twin._uv, twin._tone_mapped = self._y, self._uv, self._tone_mapped
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        tags = self.color_matrix, self.color_range
        return Frame._from_planes, (for_pickling(self._planes), *tags, self.info, self._format)

    def __repr__(self) -> str:
        return (
            f"<Frame {self.width}x{self.height} {self.color_matrix} {self.color_range}, "
            f"{self.info.source!r} at {self.info.time:.3f} s>"
        )

    if not TYPE_CHECKING:  # Type checkers must go on refusing this.

        def _is_no_array(self, *_):
            raise TypeError(
                "a Frame is not an array; to_rgb() gives one, and with_rgb(array) takes it back"
            )

        __getitem__ = __setitem__ = _is_no_array

    def _repr_html_(self) -> str | None:
        if _showing.is_on_device(self._planes[0]):
            return None
        is_whole = self.info.geometry.scale_x == self.info.geometry.scale_y == 1
        aspect = self.info.pixel_aspect if is_whole else 1.0
        return _showing.figure(_showing.picture(self.to_rgb(), _showing.LARGE, aspect), repr(self))
