"""Each way from a video to normalised float32 NCHW batches of eight.

A peer is a generator of RGB pictures at the target's size, with settings to try. `wanted` is None
for all frames, or their indices, which the peers are given for nothing.
"""

import bisect
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
BATCH = 8


def pyav(clip, size, wanted, threads, planar, seek=False):
    import av
    from av.video.reformatter import VideoReformatter

    scale = functools.partial(VideoReformatter().reformat, width=size[0], height=size[1], threads=1)
    with av.open(clip["path"]) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        frames = container.decode(stream)
        if wanted is not None:
            frames = _pyav_sample(container, stream, clip, wanted, seek)
        for frame in frames:
            if planar:
                g, b, r = (
                    np.frombuffer(plane, np.uint8).reshape(size[1], -1)[:, : size[0]]
                    for plane in scale(frame, format="gbrp").planes
                )
                yield r, g, b
            else:
                yield scale(frame, format="rgb24").to_ndarray().transpose(2, 0, 1)


def _pyav_sample(container, stream, clip, wanted, seek):
    frames, at = container.decode(stream), 0
    for index in wanted:
        key = clip["keys"][bisect.bisect_right(clip["keys"], index) - 1]
        if seek and key > at:
            container.seek(clip["stamps"][key], stream=stream)
            frames = container.decode(stream)
        yield next(frame for frame in frames if frame.pts >= clip["stamps"][index])
        at = index + 1


def opencv(clip, size, wanted, threads, seek=False):
    """INTER_LINEAR is its fastest. It does not antialias, as the others do."""
    import cv2

    cv2.setNumThreads(threads or -1)
    capture = cv2.VideoCapture(clip["path"], cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    at, picture = 0, None
    for index in range(len(clip["stamps"])) if wanted is None else wanted:
        if seek and index - at > 16:
            capture.set(cv2.CAP_PROP_POS_FRAMES, at := index)
        for _ in range(index - at):
            capture.grab()
        at, (_, picture) = index + 1, capture.read(picture)
        yield cv2.split(cv2.resize(picture, size, interpolation=cv2.INTER_LINEAR))[::-1]
    capture.release()


def decord(clip, size, wanted, threads):
    import decord

    reader = decord.VideoReader(clip["path"], width=size[0], height=size[1], num_threads=threads)
    if wanted is None:
        for _ in range(len(reader)):
            yield reader.next().asnumpy().transpose(2, 0, 1)
    else:
        yield from reader.get_batch(wanted).asnumpy().transpose(0, 3, 1, 2)


def torchcodec(clip, size, wanted, threads):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(
        clip["path"],
        num_ffmpeg_threads=threads,
        seek_mode="approximate",
        transforms=[Resize(size[::-1])],
    )
    if wanted is None:
        for start in range(0, len(decoder), BATCH):
            yield from decoder[start : start + BATCH].numpy()
    else:
        yield from decoder.get_frames_at(wanted).data.numpy()


def nelux(clip, size, wanted, threads, **settings):
    import torch  # noqa: F401, I001  It must be loaded first.
    import nelux

    seek_mode = "approximate" if wanted is None else "exact"  # The first fails on some indices.
    settings |= {"resize": size, "seek_mode": seek_mode, "force_8bit": True}
    reader = nelux.VideoReader(clip["path"], threads, **settings)
    for picture in reader if wanted is None else reader.get_batch(wanted):
        yield picture.numpy().transpose(2, 0, 1)


def spdl(clip, size, wanted, threads):
    import spdl.io as io

    how = {
        "filter_desc": f"scale={size[0]}:{size[1]}:flags=bilinear,format=rgb24",
        "decode_config": io.decode_config(decoder_options={"threads": str(threads)}),
    }

    def pictures(frames):
        return io.to_numpy(io.convert_frames(frames)).transpose(0, 3, 1, 2)

    if wanted is not None:
        yield from pictures(io.sample_decode_video(io.demux_video(clip["path"]), wanted, **how))
        return
    with io.Demuxer(clip["path"]) as demuxer:
        decoder = io.Decoder(demuxer.video_codec, **how)
        for packets in demuxer.streaming_demux(demuxer.video_stream_index, num_packets=BATCH):
            for frames in decoder.streaming_decode_packets(packets):
                yield from pictures(frames)
        for frames in decoder.flush():
            yield from pictures(frames)


def ffmpeg(clip, size, wanted, threads, planar):
    import fcntl

    filters = f"scale={size[0]}:{size[1]}:flags=bilinear"
    command = [Path(sys.executable).with_name("ffmpeg"), "-v", "error", "-nostdin"]
    command += ["-threads", str(threads), "-filter_threads", "1", "-i", clip["path"], "-an"]
    if wanted is not None:
        filters = f"select='{'+'.join(f'eq(n,{n})' for n in wanted[:90])}',{filters}"
        if len(wanted) > 90:  # its parser takes no longer sum, and such lists are regular
            filters = f"select='not(mod(n,{wanted[1]}))',{filters.rpartition(',')[2]}"
        command += ["-frames:v", str(len(wanted))]
    command += ["-vf", filters, "-fps_mode", "passthrough", "-f", "rawvideo", "-threads", "1"]
    command += ["-pix_fmt", "gbrp" if planar else "rgb24", "-"]
    picture = np.empty((3, *size[::-1]) if planar else (*size[::-1], 3), np.uint8)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
        while process.stdout.readinto(picture):
            yield (picture[2], picture[0], picture[1]) if planar else picture.transpose(2, 0, 1)


PEERS = {
    "PyAV": (pyav, [{"planar": False}, {"planar": True}]),
    "OpenCV": (opencv, [{}]),
    "decord": (decord, [{}]),
    "torchcodec": (torchcodec, [{}]),
    "nelux": (nelux, [{}, {"convert_workers": 0}, {"prefetch": True}]),
    "SPDL": (spdl, [{}]),
    "ffmpeg": (ffmpeg, [{"planar": False}, {"planar": True}]),
}


def peer_batches(name, clip, side, wanted, settings):
    """Normalise into one reused batch, whose letterbox is filled in only once."""
    width, height = side, side if side == 224 else round(side * clip["height"] / clip["width"])
    scale, bias = (values.astype(np.float32) for values in (1 / (255 * STD), -MEAN / STD))
    batch = _buffers.pop() if _buffers else None
    if batch is None or batch.shape[2] != side:
        batch = np.empty((BATCH, 3, side, side), np.float32)
        batch[:] = bias[:, None, None]
    inside, count = batch[:, :, (side - height) // 2 :][:, :, :height], 0
    for picture in PEERS[name][0](clip, (width, height), wanted, **settings):
        for plane, out, times, plus in zip(picture, inside[count], scale, bias, strict=True):
            np.multiply(plane, times, out=out)
            out += plus
        if (count := (count + 1) % BATCH) == 0:
            yield batch
    if count:
        yield batch[:count]
    _buffers.append(batch)


_buffers = []


def decode_only(clip, threads=0):
    import av

    with av.open(clip["path"]) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        return sum(1 for _ in container.decode(stream))


async def streamkit(clips, side, sampling, take):
    from stages import Decode, Format, Resize
    from streamkit import Merge

    sources = [Decode(clip["path"], **sampling) for clip in clips]
    prepare = Resize(side, side, batch_size=BATCH, fit="stretch" if side == 224 else "letterbox")
    prepare |= Format(layout="nchw", mean=MEAN, std=STD)
    async with ((Merge(*sources) if len(clips) > 1 else sources[0]) | prepare).open() as run:
        async for batch in run:
            take(batch.array)
            del batch
