"""Decodes a live source on the thread that reads it."""

from collections.abc import Iterator
from contextlib import closing

from stages.decode._connections import Connections
from stages.decode._session import Session
from stages.items._frame import Frame
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from stages.media.plan._cores import live_cores


def live_frames(
    session: Session, connections: Connections[ForwardRead], read: ForwardRead
) -> Iterator[Frame]:
    """Give the frames of one connection."""
    context = session.context

    def arrive(frame_time: float) -> float:
        connections.arrive(frame_time)
        return context.device.now()

    cores = live_cores(context.device.threads, read.coding.facts.pixels)
    with closing(session.new_decoder(read, arrive)) as decoder:
        for step in read.decode_all(decoder, cores):
            if isinstance(step, Frame):
                yield step
            elif isinstance(step, Damage):
                session.policy.apply(step)
            if context.stopping:
                return
            del step
        read.check_end(session.policy)
