"""FFmpeg's decoders."""

import contextlib
import io
import itertools
import threading
from collections import deque
from typing import cast

import av

from stages.kernels._library import PictureCall
from stages.media.codec._direct import Progress, direct_decoding
from stages.media.demux._demuxer import Packet
from stages.media.demux._refusals import SIZE_LIMIT

_FROM_CONTAINER = "width", "height", "color_range", "colorspace", "color_primaries", "color_trc"


class CodecTemplate:
    """Makes decoders for one stream, on any thread, while its container is being read.

    Args:
        decoder: The name of one to use in place of FFmpeg's first choice.
    """

    def __init__(
        self, stream: av.VideoStream, *, deblock: bool, decoder: str | None = None
    ) -> None:
        self._decoder = decoder
        # Only a stream's template copies all that the container knows, such as the display matrix.
        self._holder = av.open(io.BytesIO(), "w", format="null")
        self._stream = self._holder.add_stream_from_template(stream, opaque=True)
        self._tag = stream.codec_context.codec_tag
        self._options = SIZE_LIMIT | ({} if deblock else {"skip_loop_filter": "all"})
        self._lock = threading.Lock()

    def new_context(self, threads: int) -> av.VideoCodecContext:
        with self._lock, av.open(io.BytesIO(), "w", format="null") as holder:
            context = holder.add_stream_from_template(self._stream, opaque=True).codec_context
        if self._decoder is not None:
            usual = context
            context = cast(av.VideoCodecContext, av.CodecContext.create(self._decoder, "r"))
            for name in _FROM_CONTAINER:
                setattr(context, name, getattr(usual, name))
        context.codec_tag, context.options = self._tag, dict(self._options)
        context.thread_count, context.thread_type = threads, "AUTO"
        return context

    def count_pictures(self, packets: list[Packet]) -> int:
        """Return how many pictures a new decoder gives for `packets`."""
        context, count = self.new_context(1), 0
        for packet in (*packets, None):
            with contextlib.suppress(av.FFmpegError):
                count += len(context.decode(packet))
        return count

    def close(self) -> None:
        with self._lock:
            self._holder.close()


class Codec:
    """One decoder, which serves task after task, on one thread at a time.

    FFmpeg's threads live as long as anything refers to `context`, so no local variable may: a
    traceback would keep it alive.

    Attributes:
        error: The latest that `decode` or `flush` met.
    """

    context: av.VideoCodecContext

    def __init__(self, template: CodecTemplate) -> None:
        self.error: av.FFmpegError | None = None
        self._template = template
        self._threads = 0

    def restart(self, threads: int, first_packet: Packet | None) -> None:
        """Forget all frames. A decoder that has to be made reads the headers in `first_packet`."""
        if threads != self._threads:
            self.close()
            self.context, self._threads = self._template.new_context(threads), threads
            if first_packet is not None:
                self.context.skip_frame = "ALL"
                with contextlib.suppress(av.FFmpegError):
                    self.context.decode(first_packet)
        self.context.flush_buffers()
        self.context.skip_frame = "DEFAULT"

    def decode(self, packet: Packet, label: int) -> list[av.VideoFrame] | None:
        """Return the pictures that are ready, or None after an error.

        The packet's own picture, whenever it comes, has `label` as its pts.
        """
        if packet.is_trusted:  # It holds a pointer to a capture device's picture, and has no copy.
            pts, packet.pts = packet.pts, label
            try:
                return self._send(packet)
            finally:
                packet.pts = pts
        return self._send(labelled(packet, label))

    def decode_into(self, ready: deque[av.VideoFrame], packets: list[Packet]) -> int:
        """Decode `packets` as they are. Return how many came before one that failed, or else all.

        Decoding a picture drives the interpreter out of the processor's caches, and Python then
        runs at a third of its speed. So no Python runs between these.
        """
        unsent = iter(packets)
        try:
            ready += itertools.chain.from_iterable(map(self.context.decode, unsent))
        except av.FFmpegError as error:
            self.error = error.with_traceback(None)
            return len(packets) - len(list(unsent)) - 1
        return len(packets)

    def decode_directly(
        self,
        ready: deque[av.VideoFrame],
        packets: list[Packet],
        kind: bytes,
        stamps: list[int],
        call: PictureCall,
    ) -> Progress:
        """See `DirectDecoding.decode`. Only that can have given the `kind`."""
        direct = direct_decoding()
        assert direct is not None
        try:
            self.context.open(strict=False)
        except av.FFmpegError:
            return Progress(0, 0, None)  # The next packet meets it again.
        progress = direct.decode(self.context, packets, kind, stamps, call, ready)
        self.error = progress.error or self.error
        return progress

    def flush(self) -> list[av.VideoFrame] | None:
        """Return the pictures that the decoder still holds, or None after an error."""
        return self._send(None)

    def close(self) -> None:
        if self._threads:
            self._threads = 0
            del self.context

    def _send(self, packet: Packet | None) -> list[av.VideoFrame] | None:
        try:
            return self.context.decode(packet)
        except av.FFmpegError as error:  # This includes a lack of memory: dav1d calls damage that.
            self.error = error.with_traceback(None)
            return None


def labelled(packet: Packet, label: int) -> Packet:
    """Return a copy with `label` as its pts. No decoder withholds its picture for an edit list."""
    copy: Packet = av.Packet(packet.size)
    copy.update(packet)  # type: ignore[arg-type, unused-ignore]
    copy.pts, copy.is_keyframe = label, packet.is_keyframe
    if packet.is_corrupt:
        copy.is_corrupt = True
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data, True)
    return copy
