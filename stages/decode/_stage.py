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

    `Demux` describes cameras, HTTP, certificates and passwords, and `DecodeError` damage.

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

    Sources:
        - A path or a file:// URL may be a video, an image, a GIF or a named pipe. Numbered images
          begin at the lowest number, and `options={"framerate": 10}` sets their rate. s3:// and
          gs:// are read by ranges, through pyarrow.
        - A binary file that seeks is read from its position, and is not closed. One that does not,
          or an async stream, serves one run and is read about 1 MB ahead. An error in it is raised
          as itself. It is first copied to disk if it is an MP4 with its index last, or for `count`
          or `loop`. Raw video has no signature, so as bytes it needs `format`.
        - An async stream is decoded on every core while its sender stays ahead, and from then on
          packet by packet, so that no frame waits for later bytes.
        - Of several video streams, one that moves comes before a still, and then the default one,
          or else the largest. Cover art is read only by its number. A photo with a gain map is one
          frame. A HEIF photo in tiles is refused, as is animated WebP with PyAV 18.
        - Local files and bytes can open nothing else, and a URL no local file, but by `allow`.
          `format` and `options` can lift those limits, so they must be trusted. An option that none
          of FFmpeg's formats, devices or protocols has is refused.

    Sampling:
        A short video may give fewer frames than were asked for. `count=1` is the middle one, and
        `count` takes a first pass, except on a whole MP4. Whole GOPs and the ends of GOPs that are
        not needed are not decoded. Nor are the frames that no other refers to, in H.264, HEVC, AV1
        and MPEG-2; VP8 and VP9 have none, since each leaves state for the next.

        - An MP4 with at most one edit is read only where needed, if the source seeks. So is
          Matroska, where that saves 30 s or more, except with `indices`; `info.index` is None from
          then on. In other containers all packets are read, and counted as filtered.
        - Everything is decoded in codecs other than H.264, HEVC, AV1, VP8, VP9, MPEG-1, 2 and 4 and
          the common intra-only ones. So it is for interlaced H.264 or HEVC, gradual refresh, and
          open GOPs with no display times, as in AVI. So it is after a GOP of over 32 MB or 4,096
          frames, disordered timestamps, or a splice of HEVC.

    Seeking:
        Before a seek in H.264 or HEVC, the keyframes on the way are checked for parameter sets that
        later ones do not repeat, and in MP4 for a splice of HEVC. If there is one, the packets are
        read after all. Over a network or through your own class of file, each check is a request,
        so it is made only if the first keyframe has parameter sets and the one sought has none.

        Only a full read finds parameter sets that are sent once in a packet that is no keyframe, or
        a timestamp that goes back. Where timestamps disagree with the pictures' order in a single
        place, a sample may be the neighbouring frame.

    Time:
        `info.time` never decreases, and edit lists are followed. A frame whose timestamp is missing
        or goes back comes one frame period after the last. So does one that leaps over 10 s ahead
        in MPEG-TS, MPEG-PS or a camera's stream; elsewhere that is a pause. `info.index` is None
        where earlier frames may be missing: at the end of a cut file, and from about where skipped
        damage has left a hole.

    Pixels:
        - Colour follows each frame's tags: BT.601, BT.709, BT.2020, SMPTE 240M, FCC or YCgCo.
          Constant-luminance BT.2020 is read as the usual kind, and ICtCp and the like are refused.
        - Display matrices, rotations in the bitstream and EXIF tags are applied, to the nearest
          quarter turn and with any mirroring. So is the container's crop.
        - Interlaced fields stay woven together, and pixels that are not square stay as they are.
          Size, format and tags may change from one frame to the next.
        - Tone mapping is that of Report ITU-R BT.2408, from a peak of 1,000 cd/m2 to the reference
          white of 203, and keeps each hue. Brighter light and colours outside BT.709 are clipped.
          No metadata is read, so Dolby Vision and HDR10+ are taken as their base layers. A video
          that states no primaries has BT.2020's. A resize that follows comes first, as that costs
          less.
        - A frame with transparent pixels comes out as RGB. That covers the alpha that WebM stores
          beside its frames.

    Slow consumers:
        Each link after a live decoder holds one item or batch. So a frame's age, from
        `info.arrived`, stays under links x the consumer's time for an item + (`backlog` + 1) frame
        periods. `Decode | Resize | Format` has three links, and a `Merge` adds one.

        A camera of up to 1080p is decoded on one core. If that is too slow, packets queue up
        unseen, before `arrived`; `DecodePackets` would drop them. On a camera, `keyframes=True`
        decodes nothing else, and leaves `info.index` None.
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
