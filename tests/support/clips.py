"""Moving clips in many codings, and what a plain PyAV loop makes of them."""

import functools
import io
import zlib
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np

from tests.support.media import ffmpeg

X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0"
B_FRAMES = {"g": "12", "bf": "2", "qmax": "8"}
H264 = "keyint=12:scenecut=0:bframes=3:b-adapt=0"

# By file name: the encoder and its options.
CODINGS = {
    "h264.mp4": ("libx264", {"x264-params": H264}),
    "h264.mkv": ("libx264", {"x264-params": H264}),
    "h264.ts": ("libx264", {"x264-params": H264}),
    "h264.avi": ("libx264", {"x264-params": H264}),
    "h264.flv": ("libx264", {"x264-params": H264}),
    "raw.h264": ("libx264", {"x264-params": H264}),
    "no-b.mp4": ("libx264", {"x264-params": "keyint=12:bframes=0"}),
    "one-gop.mp4": ("libx264", {"x264-params": "keyint=9999:scenecut=0"}),
    "open.mp4": ("libx264", {"x264-params": f"{H264}:open-gop=1"}),
    "open.ts": ("libx264", {"x264-params": f"{H264}:open-gop=1"}),
    "open.avi": ("libx264", {"x264-params": f"{H264}:open-gop=1"}),
    "open.h264": ("libx264", {"x264-params": f"{H264}:open-gop=1"}),
    "refresh.mp4": ("libx264", {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}),
    "interlaced.ts": ("libx264", {"x264-params": f"{H264}:tff=1"}),
    "hevc.mp4": ("libx265", {"x265-params": f"{X265}:open-gop=0"}),
    "hevc-open.mkv": ("libx265", {"x265-params": f"{X265}:open-gop=1:b-adapt=0"}),
    "hevc-open.ts": ("libx265", {"x265-params": f"{X265}:open-gop=1:b-adapt=0"}),
    "hevc-radl.mp4": ("libx265", {"x265-params": f"{X265}:open-gop=0:radl=2"}),
    "mpeg2.ts": ("mpeg2video", B_FRAMES),
    "mpeg2.mpg": ("mpeg2video", B_FRAMES),
    "mpeg2-no-b.mkv": ("mpeg2video", {"g": "12"}),
    "mpeg4.mp4": ("mpeg4", B_FRAMES),
    "mpeg4.avi": ("mpeg4", B_FRAMES),
    "mpeg4-no-b.avi": ("mpeg4", {"g": "12"}),
    "vp8.webm": ("libvpx", {"g": "12", "cpu-used": "8", "threads": "1"}),  # its threads spin
    "vp9.webm": ("libvpx-vp9", {"g": "12", "cpu-used": "8", "auto-alt-ref": "1"}),
    "av1.mp4": ("libaom-av1", {"g": "12", "cpu-used": "8", "usage": "realtime"}),
    "mjpeg.avi": ("mjpeg", {"strict": "-1"}),
    "ffv1.mkv": ("ffv1", {}),
    "wmv.asf": ("wmv2", {"g": "12"}),
}


def moving_picture(n, width, height):
    """Two textures that slide apart, so that every frame differs and refers to its neighbours."""
    texture = _texture()
    planes = texture[n % 97 :][: height * 3 // 2, 2 * n % 89 :][:, :width].copy()
    planes[: height // 2, : width // 2] = texture[200 - n % 101 :][: height // 2, : width // 2]
    return av.VideoFrame.from_ndarray(planes, format="yuv420p")


@functools.cache
def _texture():
    return (
        np.random.default_rng(0).integers(40, 216, (200, 250), np.uint8).repeat(6, 0).repeat(6, 1)
    )


def write_moving(
    path, frames=100, size=(96, 64), rate=25, coding=None, times=None, options=None, **muxer
):
    """Write a clip in the coding that its name has in CODINGS. `times` are in milliseconds."""
    codec, usual = CODINGS[coding or path.name]
    recipe = frames, size, rate, codec, times, options or usual, muxer
    key = repr((path.suffix, recipe))
    if key in _ENCODED:
        path.write_bytes(_ENCODED[key])
        return path
    _encode_moving(path, *recipe)
    if not muxer and times is None and path.suffix != ".m3u8":
        _ENCODED[key] = path.read_bytes()
    return path


_ENCODED = {}  # Many tests ask for the same clip, and encoding it takes longer than they do.


def _encode_moving(path, frames, size, rate, codec, times, options, muxer):
    # PyAV's own AV1 encoder gives the caller real-time priority if it may, and so starves all else.
    if codec == "libaom-av1":
        source = write_moving(path.with_suffix(".nut"), frames, size, rate, "ffv1.mkv", times)
        flags = [part for name, value in options.items() for part in (f"-{name}", value)]
        ffmpeg("-i", source, "-c:v", codec, *flags, path)
        return
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *size, "yuv420p"
        if times is not None:
            encoder.time_base = Fraction(1, 1000)
        for n in range(frames if times is None else len(times)):
            picture = moving_picture(n, *size)
            picture.pts = n if times is None else times[n]
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def remux(source, target, change=lambda n, packet: True, **muxer):
    """Copy the packets for which `change(n, packet)`, which may alter them, is true."""
    with av.open(str(source)) as old, av.open(str(target), "w", container_options=muxer) as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for n, packet in enumerate(old.demux(video=0)):
            if packet.size and change(n, packet):
                packet.stream = stream
                new.mux(packet)
    return target


@dataclass(frozen=True)
class Shown:
    index: int
    time: Fraction
    is_key: bool
    digest: int


def digest(frame):
    return zlib.crc32(np.ascontiguousarray(frame.uv), zlib.crc32(np.ascontiguousarray(frame.y)))


def read_plainly(path, rate=None):
    """Decode everything in order on one thread. Times follow `rate`, or else the timestamps."""
    shown, origin = [], None
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for index, picture in enumerate(container.decode(stream)):
            y, u, v = (
                np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width]
                for p in picture.planes
            )
            pixels = zlib.crc32(np.stack([u, v], axis=2).tobytes(), zlib.crc32(y.tobytes()))
            tick = stream.time_base
            time = (
                Fraction(index, rate)
                if rate
                else Fraction(picture.pts * tick.numerator, tick.denominator)
            )
            origin = time if origin is None else origin
            shown.append(Shown(index, time - origin, bool(picture.key_frame), pixels))
    return shown


def select(
    shown,
    start=0,
    end=1e9,
    keyframes=False,
    fps=None,
    every=1,
    count=None,
    times=None,
    indices=None,
):
    """Return the frames of `shown` that `Decode` should give for these arguments."""
    start, end = Fraction(str(start)), Fraction(str(end))
    frames = [f for f in shown if start <= f.time < end and (f.is_key or not keyframes)]
    if indices is not None:
        return [f for f in frames if f.index in indices]
    if fps is not None:
        ticks = range(int((shown[-1].time + 1) * fps) + 1)
        times = [start + Fraction(tick) / Fraction(str(fps)) for tick in ticks]
    if times is not None:
        times = [time for time in map(Fraction, map(str, times)) if time >= start]
        firsts = {next((f for f in frames if f.time >= time), None) for time in times}
        return [f for f in frames if f in firsts]
    if count is not None and count < len(frames):
        if count == 1:
            return [frames[(len(frames) - 1) // 2]]
        step = Fraction(len(frames) - 1, count - 1)
        return [frames[int(n * step + Fraction(1, 2))] for n in range(count)]
    return frames[::every]


class Unseekable(io.BytesIO):
    def seekable(self):
        return False


def packet_places(path):
    """Return the offset and size of each packet, in the order that they are stored."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
