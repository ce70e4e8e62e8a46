"""Tells which frames can be left out of a GOP without changing any other."""

from collections.abc import Sequence
from typing import Literal

from stages.media.demux import _av1
from stages.media.demux._demuxer import Packet
from stages.media.demux._nal import NalSyntax
from stages.media.demux._streams import StreamFacts

Skip = Literal["never", "if_unreferenced", "always"]
"""With "if_unreferenced" the decoder is given the packet, and decides by its header."""


def ways_to_skip(facts: StreamFacts, packets: Sequence[Packet]) -> list[Skip]:
    """Say how each of `packets`, which start at an entry point, may be skipped if it is unwanted.

    VP8 and VP9 allow nothing: a frame that no other refers to still leaves probabilities or
    motion vectors behind for the next.
    """
    if facts.codec in ("h264", "mpeg1video", "mpeg2video"):
        return ["if_unreferenced"] * len(packets)
    if facts.codec == "av1":
        unreferenced = _av1.unreferenced([memoryview(packet) for packet in packets])
        return ["always" if each else "never" for each in unreferenced]
    if facts.codec == "hevc":
        # A picture that is marked as unreferenced may still serve a higher temporal layer.
        nal = NalSyntax(facts.codec, facts.extradata)
        layers = [_temporal_layer(nal, memoryview(packet)) for packet in packets]
        highest = max(layers)
        return ["if_unreferenced" if layer == highest else "never" for layer in layers]
    return ["never"] * len(packets)


def _temporal_layer(nal: NalSyntax, data: memoryview) -> int:
    """A packet that cannot be read counts as the highest layer of all, so no other is skipped."""
    try:
        return next((unit[1] & 7 for kind, unit in nal.head(data) if nal.is_slice(kind)), 0)
    except IndexError:
        return 8
