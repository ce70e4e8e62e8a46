"""Live output."""

import copy
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Never, final

import anyio
import av

from stages._arguments import integer, is_number, positive
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, frames_of
from stages.items._info import changed
from stages.items._packet import Packet
from stages.media.io._options import OpenOptions
from stages.media.io._passwords import URL
from stages.media.io._tls import Trust
from stages.media.write._containers import HLS, RTSP, Container
from stages.media.write._encoding import Encoding
from stages.media.write._partial_file import checked_path
from stages.media.write._timing import has_time
from stages.sinks._hls import HlsOutput
from stages.sinks._outbox import Outbox, ticking
from stages.sinks._rtsp import RtspOutput
from stages.sinks._sender import Sender
from stages.sinks._stream_output import StreamOutput
from streamkit import ArgumentError, InputError, Sink, StageContext

Item = Frame | FrameBatch | Packet

_BACKLOG_FRAMES, _BACKLOG_PACKETS = 32, 512
_LONGEST_WAIT = 3600  # seconds


@final
class StreamSink(Sink[Item]):
    """Sends one source's frames or packets to an RTSP server, or writes them as live HLS.

    Packets go as they are, with their sound, and a track that the target cannot carry is converted.
    Frames are encoded at the first one's size, and those with no times are timed as they arrive.
    The sink never makes the pipeline wait, and a failure to send never ends the run: it connects
    again, and counts what it could not send as dropped. Nothing is paced, so play a file with
    `live=True`.

    A failure, even a wrong password, is logged and is a "stream_disconnected" event. After
    "stream_connected" it goes on from the newest keyframe. Encoded frames have no B-frames, and a
    keyframe each second. A cancel ends it at once. H.264 and HEVC are copied if they are upright.

    Args:
        target: An rtsp:// or rtsps:// URL to publish to, or the path of an .m3u8 playlist.
        codec: For video that is encoded, FFmpeg's name for an encoder of H.264 or HEVC.
        quality: For such video, from 0 to 100, as in `VideoWriter`.
        options: The encoder's own options, such as {"crf": 28}.
        backlog: How many may wait to be sent: by default 32 frames or 512 packets, and never more
            than 64 MiB. Beyond that the oldest frame or GOP is dropped.
        backoff: The first and the longest wait before connecting again, in seconds.
        timeout: The seconds to wait for the server, and for the backlog at the stream's end.
        verify: For rtsps, whether to check the certificate, or the path of its authority's.

    RTSP:
        It publishes over TCP, from a child process of `sys.executable`, so that a silent server
        cannot freeze the program. When the size or the coding changes it publishes anew, and
        viewers must reconnect. It copies AAC, MP2, MP3, G.711, G.722 and 16-bit big-endian PCM, and
        Opus with up to two channels and packets that fit RTP.

    HLS:
        The playlist has the last six segments of about 2 s, in MPEG-TS, or for HEVC in fragments of
        MP4. It copies AAC and MP3. A change of size or coding, or an outage, is a discontinuity.
        The target duration is the first segment's length, up to 10 s, and a longer GOP is divided.
        A later run continues the playlist, and one that is not the sink's own is an
        `OutputExistsError`.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        codec: str = "libx264",
        quality: float | None = None,
        options: Mapping[str, object] | None = None,
        backlog: int | None = None,
        backoff: tuple[float, float] = (0.25, 8.0),
        timeout: float = 10.0,
        verify: bool | str | os.PathLike[str] = True,
    ) -> None:
        self._backlog = None if backlog is None else integer("StreamSink", "backlog", backlog)
        is_pair = isinstance(backoff, tuple | list) and len(backoff) == 2
        if not (is_pair and all(map(is_number, backoff)) and 0 < backoff[0] <= backoff[1]):
            raise ArgumentError(
                f"StreamSink: backoff must be the first and the longest wait, not {backoff!r}"
            )
        self._backoff = min(backoff[0], _LONGEST_WAIT), min(backoff[1], _LONGEST_WAIT)
        self._timeout = min(positive("StreamSink", "timeout", timeout), _LONGEST_WAIT)
        trust = Trust.of(OpenOptions.checked("StreamSink", verify=verify))
        container, self._new_output = _output_for(target, trust, self._timeout)
        encoding = Encoding.checked(
            "StreamSink", container, codec=codec, quality=quality, options=options
        )
        if av.Codec(codec, "w").canonical_name not in container.video_codecs:
            raise ArgumentError(f"StreamSink: codec must encode H.264 or HEVC, not {codec!r}")
        self._encoding = replace(encoding, pixel_format="yuv420p")  # Every viewer can show that.

    async def work(self, context: StageContext[Item, Never]) -> None:
        output = self._new_output(outbox := Outbox(context))
        threads = min(4, context.device.threads)
        sender = Sender(output, outbox, self._encoding, threads, self._backoff)
        first: tuple[str, str] | None = None
        timed = _ArrivalClock().timed

        async def take(item: Item) -> None:
            nonlocal first
            is_packet = isinstance(item, Packet)
            each = [item] if isinstance(item, Packet) else list(frames_of("StreamSink", item))
            for sendable in each:
                first = _checked(sendable, first)
            outbox.hold()
            most = self._backlog or (_BACKLOG_PACKETS if is_packet else _BACKLOG_FRAMES)
            sender.backlog.most_items = most
            for sendable in each:
                sender.backlog.put(sendable if isinstance(sendable, Packet) else timed(sendable))
            outbox.publish()

        async def look_at_sender() -> None:
            outbox.publish()
            if sending.done:
                await sending  # Only an error ends it early.

        context.queue.defer(output.finish)
        try:
            await context.queue.run(output.prepare)
            sending = await context.queue.launch(sender.run)
            async with ticking(look_at_sender):
                await context.each(take)
            sender.backlog.close()
            with anyio.move_on_after(self._timeout):
                await sending
            sender.backlog.keep_newest(0)
        finally:
            sender.interrupt()
            outbox.close()


def _output_for(
    target: str | os.PathLike[str], trust: Trust, timeout: float
) -> tuple[Container, Callable[[Outbox], StreamOutput]]:
    rule = "StreamSink: target must be an rtsp:// or rtsps:// URL, or the path of an .m3u8 file"
    if isinstance(target, str) and (url := URL.match(target)):
        if (scheme := url[1].lower()) not in ("rtsp", "rtsps"):
            raise ArgumentError(f"{rule}, not {scheme}://...")
        return RTSP, partial(RtspOutput, scheme + target[len(scheme) :], trust, timeout)
    path = checked_path("StreamSink", target)
    if path.suffix.lower() != ".m3u8":
        raise ArgumentError(rule)  # It may be a URL with a mistake, and with a password.
    return HLS, partial(HlsOutput, path.absolute())


class _ArrivalClock:
    """Gives frames that have no times those at which they come, from 0."""

    def __init__(self) -> None:
        self._start: float | None = None

    def timed(self, frame: Frame) -> Frame:
        now = time.monotonic()
        if has_time(frame.info) or self._start is None:
            self._start = None if has_time(frame.info) else now
            return frame
        twin = copy.copy(frame)
        twin.info = changed(frame.info, time=now - self._start, arrived=now)
        return twin


def _checked(item: Frame | Packet, first: tuple[str, str] | None) -> tuple[str, str]:
    """Return what `item` is and its source, which must be as for the `first` item."""
    this = ("packets", item.source) if isinstance(item, Packet) else ("frames", item.info.source)
    if first not in (None, this):
        assert first is not None
        raise InputError(
            f"StreamSink takes one source, but got {this[0]} of {this[1]!r} after {first[0]} of "
            f"{first[1]!r}; PerSource gives each a sink of its own"
        )
    return this
