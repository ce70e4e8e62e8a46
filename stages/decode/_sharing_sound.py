"""Lets the stages after a `Decode` reach the sound of its stored video."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Never

from stages.media._payload import Payload
from stages.media._random_access import RandomAccess
from stages.media._source_sound import (
    SoundClock,
    SoundFeed,
    SoundIsWanted,
    SoundStamper,
    StoredSound,
)
from stages.media.codec._pictures import PixelOptions
from stages.media.demux import _demuxer
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._streams import choose_sound
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource
from streamkit import StageContext


class SoundSharing:
    """Whoever wants the sound opens the source again, so it costs the others nothing.

    Where that cannot be done, the sound is kept as it passes, if a later stage may want it.
    """

    def __init__(
        self,
        source: GivenSource,
        access: Access,
        stream: int | None,
        context: StageContext[Never, Any],
    ) -> None:
        self._access, self._context = access, context
        self._read_again = partial(_read_again, source.anchored(), access.options, stream)
        self._is_wanted = context.may_be_offered(SoundIsWanted)
        self._feed: SoundFeed | None = None

    def on_open(self, demuxer: Demuxer, timeline: Timeline) -> None:
        """This blocks. A file that is played in a loop is opened many times."""
        if not self._is_wanted or demuxer.is_camera:
            return
        if (sound := choose_sound(demuxer.input.container)) is None:
            return
        is_live = bool(self._access.options.live)
        if demuxer.can_seek and not (is_live or self._access.is_spooled):
            self._context.share(StoredSound(self._read_again))
            return
        if self._feed is None:
            self._feed = SoundFeed()
            self._context.share(self._feed)
        feed, stamper, origins = self._feed, SoundStamper(sound), list[float]()
        feed.is_live, sound_index = is_live, sound.index

        def known_origins(_: float = 0) -> list[float]:
            if (origin := timeline.origin) is not None and origin - timeline.start not in origins:
                origins.append(origin - timeline.start)
            return origins or [0.0]

        def tap(packet: _demuxer.Packet) -> None:
            known_origins()
            if packet.stream_index == sound_index:
                for stamped in stamper.of(packet):
                    feed.put(stamped, clock)

        clock = SoundClock(known_origins)
        demuxer.listen(sound, tap)


def _read_again(
    source: GivenSource, options: OpenOptions, stream: int | None, start: float
) -> Generator[Payload, None, None]:
    def never() -> bool:
        return False

    with (
        closing(Access(source, replace(options, reads_all=False), never)) as access,
        closing(RandomAccess(access, stream, PixelOptions(), source.name, never)) as video,
    ):
        yield from video.sound_packets(start)
