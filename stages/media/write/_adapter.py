"""Makes one source's packets fit a recording or a live stream, as they come."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import av

from stages.items._info import FrameInfo
from stages.items._packet import MATRIX, Packet, StreamInfo, add_side_data
from stages.items._picture import Picture
from stages.media._packet_feed import PacketFeed
from stages.media._payload import Payload
from stages.media.codec._pictures import PictureSpec, PixelOptions, PlaneReader, orientation_of
from stages.media.codec._transparency import WHITE
from stages.media.demux._adts import has_adts, strays_from
from stages.media.demux._streams import Crop
from stages.media.write._encoding import Encoding
from stages.media.write._muxer import all_code_alike
from stages.media.write._sound_encoder import SoundEncoder, channels_of
from stages.media.write._video_encoder import Still, VideoEncoder

Counted = tuple[Packet, int]
"""A packet, and how many of the source's own it stands for."""

# After a gap of this many seconds, sound starts anew and is not filled with silence.
_LONGEST_SILENCE = 2.0
_AS_SEEN = PixelOptions(tone_map=True, background=WHITE)


class Adapter:
    """Copies each track that the container can hold, and converts any other. Every call blocks.

    Args:
        encoding: How to encode video that cannot be copied. It names the container.
        on_lost: Is told how many packets have given nothing, and why if they were damaged.
    """

    def __init__(
        self, encoding: Encoding, threads: int, on_lost: Callable[[int, str | None], None]
    ) -> None:
        self._encoding, self._threads, self._on_lost = encoding, threads, on_lost
        self._container = encoding.container
        self._latest: Packet | None = None
        self._video: _VideoConverter | None = None
        self._converts_sound = False
        self._sound: SoundEncoder | None = None
        self._sound_stream: StreamInfo | None = None
        self._streams: tuple[StreamInfo, ...] = ()
        self._uncounted = {"video": 0, "audio": 0}

    def add(self, packet: Packet) -> Iterator[Counted]:
        latest = self._latest
        is_same = latest is not None and latest.connection == packet.connection
        if latest is None or not (is_same and all_code_alike(latest.streams, packet.streams)):
            yield from self._begin(packet, keeps_sound=is_same)
        self._latest = packet
        is_copied = packet.kind == "audio" and not self._converts_sound
        if is_copied and (
            strays_from(packet.stream, packet.data) or not self._container.holds_packet(packet)
        ):
            self._convert_sound(packet.stream)
        self._uncounted[packet.kind] += 1
        if packet.kind == "video" and self._video is not None:
            yield from self._labelled(self._video.add(packet))
        elif packet.kind == "audio" and self._converts_sound:
            yield from self._labelled(self._converted_sound(packet))
        else:
            yield self._counted(packet)

    def finish(self) -> Iterator[Counted]:
        """Give what the encoders still hold. A later packet starts afresh."""
        yield from self._finish_video()
        yield from self._finish_sound()
        self._latest = None

    def _begin(self, packet: Packet, *, keeps_sound: bool) -> Iterator[Counted]:
        video, *sound = packet.streams
        yield from self._finish_video()
        before = () if self._latest is None else self._latest.streams[1:]
        if not (keeps_sound and all_code_alike(before, packet.streams[1:])):
            yield from self._finish_sound()
            self._converts_sound, self._sound_stream = False, None
            if sound and not self._container.holds(sound[0]):
                self._convert_sound(sound[0])
        # A crop that only the source's container states would not go along with the packets.
        if not self._container.holds(video) or any(_crop_of(packet)):
            self._video = _VideoConverter(
                self._encoding, self._threads, partial(self._lose, "video")
            )

    def _convert_sound(self, given: StreamInfo) -> None:
        """Plain AAC goes on in the same track, so that a change within it starts no new file."""
        self._converts_sound = True
        is_plain = has_adts(given) and given.frame_size == 1024 and self._container.holds(given)
        self._sound_stream = given if is_plain else self._new_encoder(given, 0).stream

    def _new_encoder(self, given: StreamInfo, start: float) -> SoundEncoder:
        on_damage = partial(self._lose, "audio")
        return SoundEncoder("aac", int(given.rate), channels_of(given), start, on_damage)

    def _converted_sound(self, packet: Packet) -> Iterator[Payload]:
        if self._sound is not None and abs(packet.time - self._sound.end) > _LONGEST_SILENCE:
            yield from self._sound.finish()
            self._sound = None
        self._sound = self._sound or self._new_encoder(packet.stream, packet.time)
        yield from self._sound.add_packet(Payload.of(packet))

    def _finish_video(self) -> Iterator[Counted]:
        if self._video is not None:
            yield from self._labelled(self._video.add(None))
            self._video = None
        self._lose("video", None)

    def _finish_sound(self) -> Iterator[Counted]:
        if self._sound is not None:
            yield from self._labelled(self._sound.finish())
            self._sound = None
        self._lose("audio", None)

    def _lose(self, kind: str, reason: str | None) -> None:
        lost, self._uncounted[kind] = self._uncounted[kind], 0
        if lost:
            self._on_lost(lost, reason)

    def _labelled(self, encoded: Iterator[Payload]) -> Iterator[Counted]:
        """Make an encoder's packets those of the source."""
        for each in encoded:
            given = self._latest
            stream = each.stream if each.stream.kind == "video" else self._sound_stream
            assert given is not None
            assert stream is not None
            wall_time = given.wall_time + each.time - given.time
            packet = each._replace(stream=stream).to_packet(given.source, wall_time)
            yield self._counted(
                replace(
                    packet,
                    streams=given.streams,
                    connection=given.connection,
                    _opening=given._opening,
                )
            )

    def _counted(self, packet: Packet) -> Counted:
        count, self._uncounted[packet.kind] = self._uncounted[packet.kind], 0
        if self._video is None and not self._converts_sound:
            return packet, count
        video, *sound = packet.streams
        if self._video is not None and self._video.encoder is not None:
            video = self._video.encoder.stream
        if (streams := (video, *[self._sound_stream or each for each in sound])) != self._streams:
            self._streams = streams
        return replace(packet, streams=self._streams), count


def _crop_of(packet: Packet) -> Crop:
    return Crop() if packet._opening is None else packet._opening.facts.crop


class _VideoConverter:
    """Decodes packets of one coding, turns their pictures upright, and encodes those."""

    def __init__(self, encoding: Encoding, threads: int, on_damage: Callable[[str], None]) -> None:
        self.encoder: VideoEncoder | None = None
        self._encoding, self._threads, self._on_damage = encoding, threads, on_damage
        self._first: Packet | None = None
        self._decoder: Any = None
        self._planes = PlaneReader()

    def add(self, packet: Packet | None) -> Iterator[Payload]:
        """Give the packets that are ready. None means that there are no more."""
        if self._first is None and packet is not None and packet.is_keyframe:
            template = PacketFeed(packet, lambda: None).new_template(deblock=True, decoder=None)
            self._first, self._decoder = packet, template.new_context(1)
        if (first := self._first) is None:
            return
        coded = None
        if packet is not None:
            coded = packet.to_av()
            coded.pts, coded.dts = None if packet.is_discard else round(packet.time * 1e6), None
            if (matrix := packet.stream.display_matrix) is not None:
                add_side_data(coded, "display_matrix", MATRIX.pack(*matrix))
        try:
            pictures = self._decoder.decode(coded)
        except av.FFmpegError as error:
            self._on_damage(f"its {first.stream.codec} video cannot be decoded ({error.strerror})")
            pictures = []
        for picture in pictures:
            if picture.pts is not None:
                still, rate = self._still(picture, first), first.stream.rate
                if self.encoder is None:
                    self.encoder = VideoEncoder(
                        self._encoding, still, rate, self._threads, live=True
                    )
                yield from self.encoder.encode(still, picture.pts / 1e6, float(1 / rate))
        if packet is None and self.encoder is not None:
            yield from self.encoder.flush()

    def _still(self, picture: av.VideoFrame, first: Packet) -> Still:
        spec = PictureSpec.of(picture, _AS_SEEN, _crop_of(first), orientation_of(picture))
        planes = tuple(self._planes.read(picture, spec))
        pixels = Picture(planes, spec.format, spec.matrix, spec.levels).tone_mapped()
        aspect = float(first.stream.pixel_aspect or 1)
        width, height = spec.upright_size(picture)
        aspect = 1 / aspect if spec.transpose else aspect
        info = FrameInfo(source=first.source, width=width, height=height, pixel_aspect=aspect)
        return Still(pixels, info, spec.is_tone_mapped)
