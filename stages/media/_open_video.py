"""Opens a video: its packets, the makings of a decoder, and a scanner at its start."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic

from stages.media._packet_feed import PacketFeed
from stages.media.codec._codec import CodecTemplate
from stages.media.codec._decoder import Coding
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import alpha_decoder
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._scanner import AnySource, Scanner
from stages.media.demux._timeline import Timeline


class OpenVideo(Generic[AnySource]):
    """Every way of reading begins with this. It takes charge of `demuxer`, even if it fails.

    Args:
        timeline_for: Makes the timeline. After a reconnection, that goes on from the last one.
        on_skipped: Is told how many packets a camera sent before its first keyframe.
        on_hidden: Is told of the leading frames of that keyframe, which cannot be decoded.
    """

    def __init__(
        self,
        demuxer: AnySource,
        pixels: PixelOptions,
        timeline_for: Callable[[AnySource], Timeline] | None = None,
        on_skipped: Callable[[int], None] = lambda packets: None,
        on_hidden: Callable[[int], None] = lambda frames: None,
    ) -> None:
        self.demuxer: AnySource = demuxer
        with ExitStack() as stack:
            stack.callback(demuxer.close)
            decoder = alpha_decoder(demuxer.shown, demuxer.facts, pixels.background)
            if isinstance(demuxer, PacketFeed):
                template = demuxer.new_template(deblock=pixels.deblock, decoder=decoder)
            else:
                assert isinstance(demuxer, Demuxer)
                template = CodecTemplate(demuxer.stream, deblock=pixels.deblock, decoder=decoder)
                stack.callback(template.close)
                if demuxer.is_camera:
                    demuxer.skip_to_keyframe(on_skipped, on_hidden)
            self.template = template
            timeline = Timeline(demuxer.facts) if timeline_for is None else timeline_for(demuxer)
            self.scanner: Scanner[AnySource] = Scanner(demuxer, timeline)
            self._cleanup = stack.pop_all()

    @property
    def coding(self) -> Coding:
        """All that a decoder needs, once the start has been found."""
        demuxer, scanner = self.demuxer, self.scanner
        first_packet = scanner.first_packet if scanner.inspector.needs_first_packet else None
        return Coding(demuxer.shown, demuxer.facts, self.template, first_packet, demuxer.is_camera)

    def find_start(self) -> None:
        """Scan to the first entry point of a stored video. A failure closes the video."""
        try:
            if not self.demuxer.is_camera:
                self.scanner.find_start(self.template.count_pictures)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()
