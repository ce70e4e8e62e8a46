"""Direct decoding: C code decodes pictures and calls a kernel on each, while all is as expected.

PyAV takes the interpreter's lock several times for each picture, so a decoder stands still whenever
another thread runs Python. This drives the same decoder, and takes the lock once for a run.
"""

import array
import ctypes
import errno
import functools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import av
import av._core
from av.error import err_check

from stages.kernels._library import PictureCall, library
from stages.media.demux._demuxer import Packet

# `decode.c` knows the AVFrame of these versions of libavutil.
_KNOWN_VERSIONS = (60, 61)
_KIND_FIELDS, _MOST_PLANES = 12, 3
_FUNCTIONS = (
    *("avcodec_send_packet", "avcodec_receive_frame"),
    *("av_frame_alloc", "av_frame_free", "av_frame_get_side_data"),
)
# PyAV's objects have a table of methods after Python's header, and then their pointer to FFmpeg's.
_POINTER_OFFSET = object.__basicsize__ + 8
_PACKET_SIZE, _FRAME_WIDTH, _FRAME_HEIGHT, _FRAME_FORMAT = 32, 104, 108, 116  # byte offsets
# No decoder holds back nearly as many pictures as this.
_MOST_FROM_A_PACKET = 128


class Progress(NamedTuple):
    """How many packets were decoded, how many pictures the kernel took, and why a packet failed."""

    sent: int
    taken: int
    error: av.FFmpegError | None


class DirectDecoding:
    """Any number of threads may use it, each with a decoder of its own."""

    def __init__(self, ours: ctypes.CDLL, ffmpeg: ctypes.CDLL) -> None:
        self._ours, self._ffmpeg = ours, ffmpeg
        ffmpeg.av_get_pix_fmt_name.restype = ctypes.c_char_p
        addresses = [ctypes.cast(ffmpeg[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        self._table = (ctypes.c_int64 * 8)(
            *addresses, -errno.EAGAIN, -errno.ENOMEM, _POINTER_OFFSET
        )

    def kind_of(self, picture: av.VideoFrame) -> bytes | None:
        """Return its size, format, strides, aspect ratio and colour tags, as `decode` takes them.

        Return None for one that is damaged or interlaced, or has a display matrix.
        """
        kind = (ctypes.c_int64 * _KIND_FIELDS)()
        is_ordinary = self._ours.sk_picture_kind(self._table, _pointer_of(picture), kind)
        return bytes(kind) if is_ordinary else None

    def decode(
        self,
        context: av.VideoCodecContext,
        packets: Sequence[Packet],
        kind: bytes,
        stamps: Sequence[int],
        call: PictureCall,
        others: deque[av.VideoFrame],
    ) -> Progress:
        """Give the kernel a picture of this `kind` for each pts in `stamps`, in that order.

        This ends with the packet that gives any other picture. That one, and the packet's later
        pictures, are added to `others`. `context` must be open.
        """
        ids, expected = array.array("q", map(id, packets)), array.array("q", stamps)
        fields, aside = array.array("q", kind), array.array("q", [0]) * _MOST_FROM_A_PACKET
        job = array.array("q", (0, 0, 0, 0, id(context), *ids.buffer_info()))
        job.extend((fields.buffer_info()[0], expected.buffer_info()[0]))
        job.extend((min(len(expected), call.pictures), *aside.buffer_info()))
        job.extend((call.kernel.address, call.table.buffer_info()[0]))
        job.extend((len(call.table) // call.pictures, call.jobs, len(call.places), *call.places))
        job.extend([0] * (_MOST_PLANES - len(call.places)))
        self._ours.sk_decode(self._table, ctypes.c_void_p(job.buffer_info()[0]))
        del context  # A traceback would otherwise keep its threads alive.
        sent, taken, aside_count, code = job[:4]
        frames = list(map(ctypes.c_void_p, aside[:aside_count]))
        try:
            others += map(self._as_picture, frames)
        finally:
            for frame in frames:
                self._ffmpeg.av_frame_free(ctypes.byref(frame))
        try:
            err_check(code)
        except av.FFmpegError as error:
            return Progress(sent, taken, error.with_traceback(None))
        return Progress(sent, taken, None)

    def _as_picture(self, frame: ctypes.c_void_p) -> av.VideoFrame:
        """Move what an AVFrame holds into a picture of PyAV's."""
        name = self._ffmpeg.av_get_pix_fmt_name(_int_at(frame, _FRAME_FORMAT)).decode()
        picture = av.VideoFrame(_int_at(frame, _FRAME_WIDTH), _int_at(frame, _FRAME_HEIGHT), name)
        self._ffmpeg.av_frame_unref(_pointer_of(picture))
        self._ffmpeg.av_frame_move_ref(_pointer_of(picture), frame)
        return picture


def direct_decoding() -> DirectDecoding | None:
    """Return None without our library, or with a PyAV or an FFmpeg that it does not know."""
    ours = library()
    return None if ours is None else _set_up(ours)


@functools.cache
def _set_up(ours: ctypes.CDLL) -> DirectDecoding | None:
    is_known = av.library_versions["libavutil"][0] in _KNOWN_VERSIONS
    if not is_known or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        # Except on Windows, a library's handle also finds the functions of those that it links to.
        ffmpeg = ctypes.CDLL(av._core.__file__)
        return DirectDecoding(ours, ffmpeg) if _has_known_objects(ffmpeg) else None
    except (OSError, AttributeError):
        return None


def _has_known_objects(ffmpeg: ctypes.CDLL) -> bool:
    """Whether PyAV's objects have their pointers where they are looked for."""
    ffmpeg.avcodec_get_class.restype = ctypes.c_void_p
    objects = av.CodecContext.create("rawvideo", "r"), av.Packet(77), av.VideoFrame(6, 4, "gray")
    context, packet, frame = map(_pointer_of, objects)
    return bool(
        context.value
        and packet.value
        and frame.value
        and ctypes.c_void_p.from_address(context.value).value == ffmpeg.avcodec_get_class()
        and (_int_at(packet, _PACKET_SIZE), _int_at(frame, _FRAME_WIDTH)) == (77, 6)
    )


def _pointer_of(wrapper: object) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(wrapper) + _POINTER_OFFSET)


def _int_at(structure: ctypes.c_void_p, offset: int) -> int:
    return ctypes.c_int.from_address((structure.value or 0) + offset).value
