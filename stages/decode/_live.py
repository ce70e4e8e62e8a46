"""Decodes a live source on the thread that reads it."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from stages.decode._connections import Connections
from stages.decode._fusion import items_of
from stages.decode._session import Session
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from stages.media.demux._clocks import sender_time
from stages.media.plan._cores import live_cores


def live_frames(
    session: Session, connections: Connections[ForwardRead], read: ForwardRead
) -> Iterator[Any]:
    """Give the frames of one connection."""
    context = session.context

    def arrive(frame_time: float) -> float:
        connections.arrive(frame_time)
        return context.device.now()

    def stamp(frame_time: float) -> dict[str, Any]:
        return {
            "wall_time": connections.clock.wall_time(frame_time),
            "sender_time": sender_time(read.demuxer, read.timeline, frame_time),
            "connection": connections.number,
        }

    cores = live_cores(context.device.threads, read.coding.facts.pixels)
    with closing(session.new_decoder(read, arrive, stamp=stamp)) as decoder:
        for step in items_of(read.decode_all(decoder, cores), session.renderer):
            if isinstance(step, Damage):
                session.policy.apply(step)
            elif step is not None:
                yield step
            if context.stopping:
                return
            del step
        read.check_end(session.policy)
