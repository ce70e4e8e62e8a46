"""A source's packets as a source."""

import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from typing import Literal, Never, final

from stages._arguments import integer, one_of, positive
from stages._errors import DecodeError
from stages.decode._connections import Connections
from stages.decode._idle import IdleSources
from stages.decode._reaching import reaching
from stages.decode._settings import LiveOptions
from stages.items._backlog import Backlog
from stages.items._packet import Packet
from stages.media._packet_read import PacketRead
from stages.media.codec._damage import DamagePolicy
from stages.media.demux._demuxer import Interrupted, PacketSource
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource, VideoSource
from streamkit import ArgumentError, Producer, StageContext

_log = logging.getLogger("streamkit")

_SECONDS_BETWEEN_WARNINGS = 10.0


@final
class Demux(Producer[Packet]):
    """Emits the packets of a video or a camera as they are stored, with no decoding.

    One connection serves both a recording and `DecodePackets`. A camera's first packet is a
    keyframe. The statistics count each packet as a frame. The arguments that are not listed here
    are those of `Decode`.

    Args:
        audio: Emit the packets of the main audio stream too.
        backlog_seconds: How much a live source keeps for a slow pipeline. Beyond that it drops its
            oldest GOPs, each as a whole.
        on_damage: Whether a stored video that is cut short is an error, or only an event.

    Cameras:
        A source that declares a duration is a stored video, so an endless MPEG-TS or FLV over HTTP
        needs `live=True`. Live HLS is played out at its own pace. Outside Linux a capture device
        needs its kind, as in `Decode("0", format="avfoundation")`. RTMP, SRT, RTP and UDP addresses
        are cameras too. Of those only rtmps is tested, and real capture hardware is not.

        A raw stream that is pushed with `format` and `live=True` is timed as it arrives. Each frame
        comes out by the time that two more have been sent.

        Each connection starts at a keyframe, and may have another size. Across a reconnection,
        `time` runs on by the wall clock. The events are "connected", "disconnected" with the cause
        and the wait, and "damaged", at most once a second. At most 64 MB of packets wait, and a
        loss of GOPs is a warning and the event "packets_dropped".

        Live HLS has a segment's time more than `read_timeout`, and capture devices may ignore
        timeouts. A read from a silent camera cannot be interrupted: closing then takes 0.75 s, and
        leaves its thread to end at the timeout.

    Certificates:
        For https, rtsps and rtmps, the certificate must name the URL's host or IP address. That
        holds after a redirect too, and for each playlist, key and segment of HLS. SSL_CERT_FILE and
        SSL_CERT_DIR move Python's store, and `verify` may also be a folder of hashed names. With
        `verify=False`, anyone on the network path can pose as the camera and take its password.

        Of `options`, "verifyhost" is the name to expect, and "cert_file" and "key_file" are a
        client certificate. "tls_verify" and "ca_file" overrule `verify`.

        `verify` does not reach the files that an ffconcat or DASH playlist names. With PyAV 18 they
        may use https only if `verify=False`. With PyAV 19, FFmpeg checks them against its own
        store.

    HTTP:
        Python makes the requests, with httpx2.

        - A whole read is one request. Sampling and the reader fetch ranges, which start at 128 KiB
          after a seek and grow; after 8 MiB in a row, one takes the rest. A server that ignores
          ranges is read in order, or downloaded first if the read must seek.
        - A download that breaks off or comes short resumes. A server that is busy (408, 429, 500,
          502, 503 or 504) or goes away gets five more tries, after 0, 0.25, 1, 2 and 4 s or its
          Retry-After. Those waits add up to the timeout at most. A timeout is not tried again, nor
          a server that cannot be reached at the opening.
        - A file that changes is a `DecodeError`, if its size, ETag, date or last bytes show it.
          With ranges, one that only grows is read to its first size. For a URL that serves only
          once, or mirrors with different ETags, give `options={"seekable": 0}`.
        - An HLS segment or variant that cannot be opened is damage. A certificate or a timeout is
          never skipped.
        - A login in the URL answers basic and digest challenges, from that server alone.
        - These `options` apply: headers, user_agent, referer, cookies, auth_type, method,
          post_data, content_type, offset, end_offset and http_proxy. The variables http_proxy,
          https_proxy, all_proxy and no_proxy apply as in curl.
        - Headers, and cookies that name no domain, go to the URL's own host and port alone. The
          exceptions are Accept, Accept-Language, Origin, Referer and User-Agent.

    Passwords:
        A source's name has `***` for the values of password, pwd, token, key, signature, jwt and
        the like. So it has for a JSON Web Token and for a login that is only a token, also in a URL
        inside the URL. A secret elsewhere in the path stays in the name that errors show.
    """

    def __init__(
        self,
        source: VideoSource,
        *,
        name: str | None = None,
        audio: bool = True,
        stream: int | None = None,
        on_damage: Literal["raise", "skip"] | None = None,
        allow: Collection[Literal["files", "network"]] = (),
        live: bool | None = None,
        loop: bool = False,
        backlog_seconds: float = 10.0,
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
        self._source = GivenSource("Demux", source)
        super().__init__(name=None if name is None else self._source.named(name))
        if loop and not live:
            raise ArgumentError("Demux: loop needs live=True")
        self._stream = None if stream is None else integer("Demux", "stream", stream, least=0)
        self._backlog_seconds = positive("Demux", "backlog_seconds", backlog_seconds)
        self._live = LiveOptions.checked("Demux", loop, reconnect, backoff)
        self._opening = OpenOptions.checked(
            "Demux",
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
            rereads=loop,
            reads_all=True,
            sound=one_of("Demux", "audio", audio, (True, False)),
        )

    def default_name(self) -> str:
        return self._source.name

    async def work(self, context: StageContext[Never, Packet]) -> None:
        async with reaching(self._source, self._opening, context) as access:
            await _DemuxRun(self, access, context).run()


class _DemuxRun:
    """One run of a `Demux`."""

    def __init__(self, stage: Demux, access: Access, context: StageContext[Never, Packet]) -> None:
        self._stage = stage
        self._access = access
        self._context = context
        self._read: PacketRead | None = None
        self._next_warning = -math.inf

    async def run(self) -> None:
        context = self._context
        context.queue.defer(self._close)
        connections = Connections(self._access, self._stage._live, context, self._open)
        read, failure = await connections.open_first()
        if context.stopping:
            return
        if read is not None and not read.is_live:
            await context.emit_from(self._recorded(read))
            return

        def live(read: PacketRead) -> Iterator[Packet]:
            latest = -math.inf

            def arrive(packet_time: float, is_video: bool) -> float:
                nonlocal latest
                # A B-frame is stored after a frame that is shown later, so it is never late.
                if is_video and packet_time > latest:
                    latest = packet_time
                    connections.arrive(packet_time)
                return connections.clock.wall_time(packet_time)

            return self._packets(read, connections.number, arrive)

        try:
            await self._emit_live(connections.play(read, failure, live))
        finally:
            connections.halt.set()

    async def _emit_live(self, packets: Iterator[Packet]) -> None:
        """The stage's own queue reads. Another waits for it, so the loop never holds it up."""
        context = self._context
        backlog = Backlog[Packet](self._drop, seconds=self._stage._backlog_seconds)
        if (idle := context.take_offer(IdleSources)) is None:
            idle = IdleSources()

        def fill() -> None:
            try:
                for packet in packets:
                    backlog.put(packet, quietly=packet.source in idle)
            finally:
                backlog.close()

        async def taken() -> AsyncIterator[Packet]:
            while len(backlog) or await waiting.run(backlog.wait):
                if (packet := backlog.take()) is not None:
                    yield packet
            await filling

        async with context.device.queue(context.name, kernels=False) as waiting:
            try:
                filling = await context.queue.launch(fill)
                await context.emit_from(taken())
            finally:
                backlog.close()
                while (packet := backlog.take()) is not None:
                    if context.draining:
                        context.emit_nowait(packet)
                    else:
                        context.count("discarded")

    def _drop(self, packets: int) -> None:
        context = self._context
        context.count("dropped", packets)
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            message = (
                f"{self._access.shown} is losing packets, since the stages that take them are over "
                f"{self._stage._backlog_seconds:g} s behind"
            )
            _log.warning("%s", message)
            context.report("packets_dropped", message)

    def _recorded(self, read: PacketRead) -> Iterator[Packet]:
        opened = time.time()
        try:
            yield from self._packets(read, 0, lambda packet_time, _: opened + packet_time)
        except (Interrupted, DecodeError):
            if not self._context.stopping:  # A stop cuts an upload short, which looks damaged.
                raise

    def _packets(
        self, read: PacketRead, connection: int, arrive: Callable[[float, bool], float]
    ) -> Iterator[Packet]:
        context = self._context
        yield from read.packets(context.source, connection, arrive)
        policy = DamagePolicy(
            self._access.shown,
            lambda packets: context.count("failed", packets),
            lambda message: context.report("damaged", message),
            raises=self._access.options.raises_at_damage(is_camera=read.demuxer.is_camera),
        )
        read.check_end(policy)

    def _open(self, timeline_for: Callable[[PacketSource], Timeline]) -> PacketRead:
        context = self._context
        self._read = PacketRead(
            self._access,
            self._stage._stream,
            lambda: context.stopping,
            lambda packets: context.count("filtered", packets),
            timeline_for,
        )
        return self._read

    def _close(self) -> None:
        if self._read is not None:
            self._read.close()
