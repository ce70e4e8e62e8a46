"""Takes a `StreamSink`'s backlog to its output, and connects again after a failure."""

import math
from collections.abc import Iterable
from functools import partial

from stages.items._backlog import Backlog
from stages.items._frame import Frame
from stages.items._packet import Packet, StreamInfo, codes_alike
from stages.media._payload import Payload
from stages.media.write._adapter import Adapter, Counted
from stages.media.write._encoding import Encoding
from stages.media.write._muxer import all_code_alike, starts_gop
from stages.media.write._timing import USUAL_RATE, FrameClock
from stages.media.write._video_encoder import Still, VideoEncoder
from stages.sinks._outbox import Outbox
from stages.sinks._stream_output import OutputError, StreamOutput


class Sender:
    """`run` blocks until the backlog is closed and sent, or `interrupt` is called.

    Args:
        backoff: The first and the longest wait before connecting again, in seconds.
    """

    def __init__(
        self,
        output: StreamOutput,
        outbox: Outbox,
        encoding: Encoding,
        threads: int,
        backoff: tuple[float, float],
    ) -> None:
        self.backlog = Backlog[Frame | Packet](partial(outbox.count, "dropped"))
        self._output, self._outbox = output, outbox
        self._new_encoder = partial(
            VideoEncoder, encoding, rate=USUAL_RATE, threads=threads, live=True
        )
        self._adapter = Adapter(encoding, threads, outbox.lose)
        self._backoff = backoff
        self._delay = 0.0
        self._encoder: VideoEncoder | None = None
        self._clock = FrameClock()
        self._streams: tuple[StreamInfo, ...] = ()  # Those of the source, while connected.
        self._latest_keyframe = -math.inf
        self._is_interrupted = False

    def run(self) -> None:
        try:
            while not self._is_interrupted and self.backlog.wait():
                if isinstance(item := self.backlog.take(), Frame):
                    self._send(self._encoded(item))
                elif item is not None:
                    self._send(self._adapter.add(item))
                del item
            if self._streams and not self._is_interrupted:
                self._send(self._adapter.finish())
                self._send(_counted(self._encoder.flush() if self._encoder else ()))
        finally:
            self._output.finish()

    def interrupt(self) -> None:
        """Any thread may call this."""
        self._is_interrupted = True
        self.backlog.close()
        self._output.interrupt()

    def _encoded(self, frame: Frame) -> Iterable[Counted]:
        still, time = Still.of_frame(frame), self._clock.place(frame.info)
        if self._encoder is None:
            self._encoder = self._new_encoder(still)
        if not self._streams:
            self._encoder.start_gop()
        return _counted(self._encoder.encode(still, time, self._clock.gap))

    def _send(self, packets: Iterable[Counted]) -> None:
        for packet, count in packets:
            try:
                if starts_gop(packet):
                    self._connect_if_due(packet)
                # Each track goes on for as long as its own coding is what the output was told.
                if any(codes_alike(packet.stream, stream) for stream in self._streams):
                    self._output.write(packet, count)
                else:
                    self._outbox.count("dropped", count)
            except OutputError as error:
                if not self._is_interrupted:
                    self._outbox.count("dropped", count)
                    self._wait_after(error)

    def _connect_if_due(self, keyframe: Packet) -> None:
        goes_on = keyframe.time >= self._latest_keyframe
        self._latest_keyframe = keyframe.time
        if goes_on and all_code_alike(self._streams, keyframe.streams):
            self._delay = 0.0  # A whole GOP has gone through.
            return
        self._output.open(keyframe.streams, keyframe.time)
        self._streams = keyframe.streams
        self._outbox.report("stream_connected", self._output.shown)

    def _wait_after(self, error: OutputError) -> None:
        self._streams = ()
        self._delay = min(2 * self._delay, self._backoff[1]) or self._backoff[0]
        message = f"cannot send to {self._output.shown}: {error}"
        if not self.backlog.closed.is_set():
            message += f"; trying again in {self._delay:g} s"
        self._outbox.warn("stream_disconnected", message)
        has_ended = self.backlog.closed.wait(self._delay)
        # Viewers want the present, so what has waited is not sent late.
        self.backlog.keep_newest(0 if has_ended else 1)


def _counted(frames: Iterable[Payload]) -> Iterable[Counted]:
    return ((frame.to_packet(""), 1) for frame in frames)
