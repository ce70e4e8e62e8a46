"""Turns a GOP and the frames that are wanted of it into work for one decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stages.media.demux import _av1
from stages.media.demux._demuxer import Packet
from stages.media.demux._gop import Gop
from stages.media.demux._nal import NalSyntax
from stages.media.demux._streams import StreamFacts

Skip = Literal["never", "if_unreferenced", "always"]
"""With "if_unreferenced" the decoder is given the packet, and decides by its header."""
WantedFrame = tuple[int, int | None, float]
"""A frame to decode: its place among its task's frames in display order, its index and its time."""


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


@dataclass(frozen=True, kw_only=True)
class DecodeTask:
    """One or more GOPs in a row. The fields that `Gop` also has mean the same here.

    Attributes:
        frame_count: The number of its own frames, wanted or not.
        skips: How each packet may be skipped if its frame is unwanted. Empty if none may be.
        nbytes: The size of the packets.
    """

    packets: list[Packet]
    positions: list[int]
    borrowed: int
    frame_count: int
    wanted: list[WantedFrame]
    skips: list[Skip]
    has_true_order: bool
    is_first: bool
    is_last: bool
    needs_new_decoder: bool
    nbytes: int


def plan(gop: Gop, positions: Sequence[int], facts: StreamFacts) -> DecodeTask:
    """Make the task that gives the frames of `gop` at these ascending display positions."""
    may_skip = len(positions) < len(gop.times) and gop.has_true_order
    # Skipping trusts the timestamps to say which packet is which frame, so they must look sound.
    may_skip = may_skip and (not facts.reorders or _is_plausible(gop))
    return DecodeTask(
        packets=gop.packets,
        positions=gop.positions,
        borrowed=gop.borrowed,
        frame_count=len(gop.times),
        wanted=[(at, gop.indices[at], gop.times[at]) for at in positions],
        skips=ways_to_skip(facts, gop.packets) if may_skip else [],
        has_true_order=gop.has_true_order,
        is_first=gop.is_first,
        is_last=gop.is_last,
        needs_new_decoder=gop.needs_new_decoder,
        nbytes=sum([packet.size for packet in gop.packets]),
    )


def joined(first: DecodeTask, second: DecodeTask) -> DecodeTask:
    """Make one task of two that follow each other. It skips nothing."""
    shared, offset = first.borrowed, first.frame_count
    later = [at + offset if at >= 0 else at for at in second.positions]
    positions = first.positions + later[shared:]
    if shared:  # The entry point between them shows a frame of the second.
        positions[len(first.positions) - shared] = later[0]
    moved = [(at + offset, index, time) for at, index, time in second.wanted]
    return DecodeTask(
        packets=first.packets + second.packets[shared:],
        positions=positions,
        borrowed=second.borrowed,
        frame_count=offset + second.frame_count,
        wanted=first.wanted + moved,
        skips=[],
        has_true_order=first.has_true_order and second.has_true_order,
        is_first=first.is_first,
        is_last=second.is_last,
        needs_new_decoder=second.needs_new_decoder,
        nbytes=first.nbytes + second.nbytes,
    )


def _is_plausible(gop: Gop) -> bool:
    """Whether the timestamps of a GOP in a stream with B-frames can be its display order.

    They may have fallen back on the order of storage. And a timestamp that has strayed among
    others leaves a step far shorter than the usual one.
    """
    shown = [position for position in gop.positions if position >= 0]
    steps = sorted([b - a for a, b in itertools.pairwise(gop.times)])
    return shown != sorted(shown) and steps[0] > 0.6 * steps[len(steps) // 2]
