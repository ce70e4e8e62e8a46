"""The decoder as a source."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Never, final

from stages._advice import advising
from stages._arguments import integer
from stages.decode._budget import decoding_on
from stages.decode._connections import Connections
from stages.decode._driver import DecodeDriver
from stages.decode._reaching import reaching
from stages.decode._session import Session
from stages.decode._settings import LiveOptions, Settings
from stages.decode._sharing_sound import SoundSharing
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.media._forward import ForwardRead
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.demux._clocks import sender_time
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource, VideoSource
from stages.media.plan._cores import live_cores
from stages.media.plan._sampling import Sampling
from streamkit import ArgumentError, Producer, StageContext


@final
@advising(
    {"read grab isOpened release": "loop over `with Decode(...).open_blocking() as frames`"},
    "Decode takes start= and end= in seconds; a size and a batch_size go to a Resize after it",
)
class Decode(Producer[Frame]):
    """Decodes a video or a camera to upright NV12 frames.

    Give at most one of `fps`, `every`, `count`, `times` and `indices`. They choose among the frames
    that `start`, `end` and `keyframes` leave, keep the video's order, and repeat none. A frame
    within 2 ms of a time, or a quarter of a frame period if that is less, counts as being at it.

    Args:
        source: A path, a pattern such as "shot_%04d.png", a URL, a capture device, the video's
            bytes, a binary file, or an async stream of bytes.
        name: The source's name; by default the path, or the URL without its password.
        fps: Take the first frame at or after each tick of this rate, counted from `start`.
        start: Take no frame before this many seconds from the first.
        end: Take no frame from this time on.
        every: Take the first frame and every n-th after it.
        count: Take this many frames, spread evenly from the first to the last.
        times: Take the first frame at or after each of these seconds.
        indices: Take the frames with these indices, as a whole read counts them.
        keyframes: Take only keyframes.
        keep_frame: Keep each frame in `info.frame`, for drawing and cropping later.
        color_matrix: Use this in place of the video's tag. Untagged video is "bt601".
        color_range: Use this in place of the video's tag. Untagged video is "limited".
        deblock: If false, H.264 and HEVC are decoded without their loop filter. That is faster,
            and not exact.
        tone_map: Turn HLG and PQ into BT.709 SDR. If false, they keep their stored values.
        background: Lay transparent pictures over this (red, green, blue), each from 0 to 255. With
            None, alpha is dropped, which shows whatever is stored under it.
        stream: Which of the video streams, from 0. By default the one that ffmpeg would take.
        on_damage: "raise" ends the source with a `DecodeError`. "skip" counts damaged frames as
            failed, and reports them as events. The default is to skip only on cameras.
        allow: What a playlist may open: "files", "network" or both. A URL may always open others.
        live: Drop the oldest frames when the pipeline is slow. By default only cameras are live.
            A live file is played at its own pace.
        loop: Play a live file again and again.
        backlog: The frames that a live source keeps for a slow pipeline.
        reconnect: Whether a live source tries again after a failure. By default it does once it
            has given a frame, so that a wrong address or password is an error.
        backoff: The first and the longest wait between tries, in seconds. Each is twice the last.
        open_timeout: The seconds to wait for a server, and as many again for its first packets.
        read_timeout: The seconds to wait for each later packet.
        transport: What RTSP uses: "tcp" or "udp".
        verify: Whether a server's TLS certificate is checked against Python's trust store. Give
            the path of a PEM file to trust the authorities in it instead.
        format: FFmpeg's name for the container or the kind of device, if it cannot tell.
        options: FFmpeg's own options for those, such as {"video_size": "1280x720"}.
        spool_bytes: The most that a stream may take on disk, where it has to be copied there. By
            default that is 8 GiB, or half of the temporary folder's free space if that is less.
    """

    def __init__(
        self,
        source: VideoSource,
        *,
        name: str | None = None,
        fps: float | None = None,
        start: float | None = None,
        end: float | None = None,
        every: int | None = None,
        count: int | None = None,
        times: Iterable[float] | None = None,
        indices: Iterable[int] | None = None,
        keyframes: bool = False,
        keep_frame: bool = False,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
        deblock: bool = True,
        tone_map: bool = True,
        background: Background | None = WHITE,
        stream: int | None = None,
        on_damage: Literal["raise", "skip"] | None = None,
        allow: Collection[Literal["files", "network"]] = (),
        live: bool | None = None,
        loop: bool = False,
        backlog: int = 4,
        reconnect: bool | None = None,
        backoff: tuple[float, float] = (0.25, 8.0),
        open_timeout: float = 10.0,
        read_timeout: float = 10.0,
        transport: Literal["tcp", "udp"] = "tcp",
        verify: bool | str | os.PathLike[str] = True,
        format: str | None = None,
        options: Mapping[str, object] | None = None,
        spool_bytes: int | None = None,
    ) -> None:
        self._source = GivenSource("Decode", source)
        super().__init__(name=None if name is None else self._source.named(name))
        if loop and (not live or count is not None):
            raise ArgumentError("Decode: loop needs live=True, and does not go with count")
        ways = {"fps": fps, "every": every, "count": count, "times": times, "indices": indices}
        sampling = Sampling.checked(start, end, keyframes, **ways)
        self._settings = Settings(
            sampling=sampling,
            keep_frame=keep_frame,
            on_damage=on_damage,
            pixels=PixelOptions.checked(
                "Decode", color_matrix, color_range, deblock, tone_map, background
            ),
            stream=None if stream is None else integer("Decode", "stream", stream, least=0),
            live=LiveOptions.checked("Decode", loop, reconnect, backoff),
            backlog=integer("Decode", "backlog", backlog),
            opening=OpenOptions.checked(
                "Decode",
                allow=allow,
                live=live,
                on_damage=on_damage,
                open_timeout=open_timeout,
                read_timeout=read_timeout,
                transport=transport,
                verify=verify,
                format=format,
                options=options,
                spool_bytes=spool_bytes,
                rereads=count is not None or loop,
                reads_all=sampling == Sampling(),
            ),
        )

    def default_name(self) -> str:
        return self._source.name

    async def work(self, context: StageContext[Never, Frame]) -> None:
        settings, is_live = self._settings, self._settings.opening.live
        async with reaching(self._source, settings.opening, context) as access:
            stopping = partial(getattr, context, "stopping")
            session = Session(settings, context, context.count, stopping)
            context.queue.defer(session.close)
            sound = SoundSharing(self._source, access, settings.stream, context)
            opener = partial(
                session.open, context.source, access, settings.stream, on_open=sound.on_open
            )
            connections = Connections(access, settings.live, context, opener)
            with decoding_on(context.device):
                read, failure = await connections.open_first()
                if context.stopping:
                    return
                session.fuse()
                if read is not None and not (read.coding.is_camera if is_live is None else is_live):
                    await DecodeDriver(session, read).run()
                    return
            frames_of = partial(_live_frames, session, connections)
            frames = connections.play(read, failure, frames_of, lambda: session.sampler.is_done)
            try:
                await context.emit_from(frames, backlog=settings.backlog)
            finally:
                connections.halt.set()


def _live_frames(
    session: Session, connections: Connections[ForwardRead], read: ForwardRead
) -> Iterator[Any]:
    """Give the frames of one connection, on the thread that reads it."""

    def stamp(frame_time: float) -> dict[str, Any]:
        connections.arrive(frame_time)
        return {
            "wall_time": connections.clock.wall_time(frame_time),
            "sender_time": sender_time(read.demuxer, read.timeline, frame_time),
            "connection": connections.number,
        }

    return session.decode_in_order(
        read, stamp, live_cores(session.context.device.threads, read.coding.facts.pixels)
    )
