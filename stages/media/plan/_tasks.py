"""Turns a GOP and the frames that are wanted of it into work for one decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stages.media.demux._demuxer import Packet
from stages.media.demux._gop import Gop
from stages.media.demux._skipping import Skip, ways_to_skip
from stages.media.demux._streams import StreamFacts

WantedFrame = tuple[int, int | None, float]
"""A frame to decode: its place among its task's frames in display order, its index and its time."""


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
