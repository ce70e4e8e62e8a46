"""One read of a source from its start, which gives its packets as plain values."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

from stages.items._packet import Packet, StreamInfo
from stages.media._describing import VideoDescriber, describe_sound
from stages.media._open_video import OpenVideo
from stages.media._opening import Opening
from stages.media.codec._damage import Damage, DamagePolicy, no_frame_error
from stages.media.codec._pictures import PixelOptions
from stages.media.demux import _demuxer
from stages.media.demux._clocks import sender_time
from stages.media.demux._demuxer import Demuxer, PacketSource, is_hidden
from stages.media.demux._gop import REORDERING
from stages.media.demux._timeline import LONGEST_GAP, Timeline
from stages.media.io._access import Access

# Sound may go on long after the video, so no more packets than this are read ahead.
_MOST_AHEAD = 1024
# These serve only the container that the packet came in.
_CONTAINERS_OWN = ("prft", "rtcp_sr", "mpegts_stream_id")


class PacketRead:
    """Opens the source, and gives each packet its time with no decoding. Every call blocks.

    Args:
        on_unwanted: Is told how many packets a camera sent before its first keyframe, or before
            its sound had a timestamp.
        timeline_for: As for `ForwardRead`.
    """

    def __init__(
        self,
        access: Access,
        stream: int | None,
        stopping: Callable[[], bool],
        on_unwanted: Callable[[int], None],
        timeline_for: Callable[[PacketSource], Timeline] | None = None,
    ) -> None:
        self._on_unwanted = on_unwanted
        demuxer = self.demuxer = Demuxer(access, stream, stopping)
        self._video = OpenVideo(demuxer, PixelOptions(deblock=False), timeline_for, on_unwanted)
        self.timeline = self._video.scanner.timeline
        live = access.options.live
        self.is_live = demuxer.is_camera if live is None else live
        self._waiting: deque[_demuxer.Packet] = deque()
        self._videos_waiting = 0
        self._highest_pts: int | None = None
        self._packets_behind = 0  # how many have come since the one with that timestamp
        self._is_first = True
        self._sound_end: int | None = None
        self._sound_time: float | None = None

    def packets(
        self, source: str, connection: int, arrive: Callable[[float, bool], float]
    ) -> Iterator[Packet]:
        """Give the packets in the order that they are stored.

        Args:
            arrive: Is given a packet's time and whether it is video, and returns its wall time.
                It may wait first.
        """
        demuxer, waiting = self.demuxer, self._waiting
        demuxer.tap = self._hold
        self._find_origin()
        if not self._videos_waiting:
            return
        index = demuxer.stream.index
        describer = VideoDescriber(
            demuxer,
            self._video.template,
            [packet for packet in waiting if packet.stream_index == index],
        )
        sound = () if demuxer.sound is None else (describe_sound(demuxer.sound),)
        streams, numbers = (describer.info, *sound), [0, 0]
        opening = Opening(
            shown=demuxer.shown,
            facts=describer.facts,
            quirks=demuxer.quirks,
            start=self.timeline.start,
            is_camera=demuxer.is_camera,
            is_live=self.is_live,
            decoder=describer.decoder,
            settings=describer.settings,
        )
        # A stored video is read one frame ahead, so that its last packet can say how it ends.
        while waiting or demuxer.read(or_sound=True) is not None:
            if not opening.is_camera:
                self._read_until(2)
            packet, ending = waiting.popleft(), None
            pts, dts, duration = packet.pts, packet.dts, packet.duration or 0
            if is_video := packet.stream_index == index:
                self._videos_waiting -= 1
                time, data = self._video_time(packet), describer.bytes_of(packet)
                if packet.is_keyframe and describer.has_changed_at(packet):
                    streams = (describer.info, *sound)
                if demuxer.ended and not (self._videos_waiting or opening.is_camera):
                    ending = self._ending()
            else:
                duration = duration or _usual_duration(streams[1])
                if pts is None:  # RTP times only the first of the packets that it sends together.
                    pts = dts = self._sound_end
                if pts is None and opening.is_camera:
                    self._on_unwanted(1)
                    continue
                self._sound_end = None if pts is None else pts + duration
                time, data = self._time_of_sound(pts, duration, streams[1]), bytes(packet)
            number, numbers[not is_video] = numbers[not is_video], numbers[not is_video] + 1
            yield Packet(
                source=source,
                stream=streams[not is_video],
                streams=streams,
                data=data,
                pts=pts,
                dts=dts,
                duration=duration,
                is_keyframe=packet.is_keyframe or (is_video and describer.is_intra_only),
                time=time,
                wall_time=arrive(time, is_video),
                sender_time=sender_time(demuxer, self.timeline, time),
                connection=connection,
                number=number,
                is_corrupt=packet.is_corrupt,
                is_discard=is_hidden(packet),
                side_data=_side_data(packet),
                _opening=opening,
                _ending=ending,
            )

    def check_end(self, policy: DamagePolicy) -> None:
        """After the last packet, raise or report whatever ended the source badly."""
        demuxer = self.demuxer
        cut = demuxer.check_end()
        if frames := demuxer.frames_in_holes():
            policy.apply(Damage("missing", frames=frames))
        try:
            if self.timeline.time is None:
                raise cut or no_frame_error(demuxer.shown, None)
            if cut is not None:
                policy.apply_to_end(cut)
        finally:
            del cut  # The traceback would otherwise tie the error into a cycle.

    def close(self) -> None:
        self._waiting.clear()
        self._video.close()

    def _hold(self, packet: _demuxer.Packet) -> None:
        self._waiting.append(packet)
        self._videos_waiting += packet.stream_index == self.demuxer.stream.index

    def _read_until(self, videos: int) -> bool:
        """Read until this many video packets are waiting. Return False if they are not in reach."""
        while self._videos_waiting < videos:
            if len(self._waiting) > _MOST_AHEAD or self.demuxer.read(or_sound=True) is None:
                return False
        return True

    def _find_origin(self) -> None:
        """Start the timeline at the frame that a decoder will show first."""
        demuxer, timeline = self.demuxer, self.timeline
        if not demuxer.is_camera:
            self._video.find_start()
            first = self._video.scanner.peek_first_pts()
            self._video.scanner.tail()  # The scanner lets go of the packets that it has read.
        elif self._read_until(1):
            first = demuxer.timestamp(self._waiting[0])
            if first is None and demuxer.stream.codec_context.codec.reorder:
                # FFmpeg gives the first packet of RTSP no timestamp, so the next frame sets them.
                first = self._next_shown_pts()
                if first is not None:
                    timeline.place(None)
        else:
            return
        if first is not None:
            timeline.place(first)
            self._highest_pts = first

    def _next_shown_pts(self) -> int | None:
        """Return the timestamp of the frame that is shown after the first keyframe.

        The timestamps fall until its packet, and rise after it. No header need declare B-frames.
        """
        lowest = None
        for count in range(2, REORDERING + 2):
            if not self._read_until(count):
                break
            if is_hidden(packet := self._waiting[-1]):
                continue
            if (pts := packet.pts) is None or (lowest is not None and pts > lowest):
                break
            lowest = pts
        return lowest

    def _video_time(self, packet: _demuxer.Packet) -> float:
        """The timeline needs display order, so it sees only the packets that are latest so far."""
        timeline, facts, highest = self.timeline, self.demuxer.facts, self._highest_pts
        pts = self.demuxer.timestamp(packet)
        is_early = timeline.time == timeline.start or self._is_first
        self._is_first = False
        if pts is None and is_early and timeline.time is not None and highest is not None:
            return timeline.start
        if pts is not None and highest is not None and (pts <= highest or is_hidden(packet)):
            behind = (highest - pts) * facts.time_base
            self._packets_behind += 1
            furthest = LONGEST_GAP if facts.clock_may_jump else math.inf
            is_near = behind <= (furthest if facts.reorders else REORDERING * facts.period)
            is_reordered = is_near and self._packets_behind <= REORDERING and not packet.is_keyframe
            if is_hidden(packet) or is_early or is_reordered:
                time = timeline.time_at(pts * facts.time_base)
                assert time is not None
                return time
        if pts is not None:
            self._highest_pts, self._packets_behind = pts, 0
        return timeline.place(pts)[1]

    def _time_of_sound(self, pts: int | None, duration: int, stream: StreamInfo) -> float:
        timeline = self.timeline
        video = timeline.start if timeline.time is None else timeline.time
        time = None if pts is None else timeline.time_at(pts * stream.time_base)
        # The sound may reach a jump of the clock a little before or after the video does.
        if time is None or (self.demuxer.facts.clock_may_jump and abs(time - video) > LONGEST_GAP):
            time = video if self._sound_time is None else self._sound_time
        self._sound_time = time + float(duration * stream.time_base)
        return time

    def _ending(self) -> Literal["whole", "cut"]:
        is_cut = self.demuxer.failure is not None or self.demuxer.shortfall() is not None
        return "cut" if is_cut else "whole"


def _usual_duration(sound: StreamInfo) -> int:
    return round(sound.frame_size / sound.rate / sound.time_base) if sound.rate else 0


def _side_data(packet: _demuxer.Packet) -> tuple[tuple[str, bytes], ...]:
    found = []
    for each in packet.iter_sidedata():
        with contextlib.suppress(IndexError):  # PyAV has no name for FFmpeg's newest kinds.
            if (name := each.data_type) not in _CONTAINERS_OWN:
                found.append((name, bytes(each)))
    return tuple(found)
