"""Takes a `StreamSink`'s backlog to its output, and connects again after a failure."""

import math
from collections.abc import Callable
from functools import partial

from stages.items._backlog import Backlog
from stages.items._frame import Frame
from stages.items._packet import Packet, StreamInfo
from stages.sinks._live_encoder import LiveEncoder
from stages.sinks._muxer import all_code_alike, starts_gop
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
        new_encoder: Callable[[Frame], LiveEncoder],
        backoff: tuple[float, float],
    ) -> None:
        self.backlog = Backlog[Frame | Packet](partial(outbox.count, "dropped"))
        self._output = output
        self._outbox = outbox
        self._new_encoder = new_encoder
        self._backoff = backoff
        self._delay = 0.0
        self._encoder: LiveEncoder | None = None
        self._streams: tuple[StreamInfo, ...] = ()  # Those of the source, while connected.
        self._latest_keyframe = -math.inf
        self._is_interrupted = self._has_warned_of_sound = False

    def run(self) -> None:
        try:
            while not self._is_interrupted and self.backlog.wait():
                if (item := self.backlog.take()) is not None:
                    self._send(self._encoded(item) if isinstance(item, Frame) else [item])
                del item
            if self._encoder is not None and self._streams and not self._is_interrupted:
                self._send(self._encoder.encode(None))
        finally:
            self._output.finish()

    def interrupt(self) -> None:
        """Any thread may call this."""
        self._is_interrupted = True
        self.backlog.close()
        self._output.interrupt()

    def _encoded(self, frame: Frame) -> list[Packet]:
        if self._encoder is None:
            self._encoder = self._new_encoder(frame)
        if not self._streams:
            self._encoder.start_gop()
        return self._encoder.encode(frame)

    def _send(self, packets: list[Packet]) -> None:
        for packet in packets:
            try:
                if starts_gop(packet):
                    self._connect_if_due(packet)
                self._write(packet)
            except OutputError as error:
                if not self._is_interrupted:
                    self._outbox.count("dropped")
                    self._wait_after(error)

    def _connect_if_due(self, keyframe: Packet) -> None:
        goes_on = keyframe.time >= self._latest_keyframe
        self._latest_keyframe = keyframe.time
        if goes_on and all_code_alike(self._streams, keyframe.streams):
            self._delay = 0.0  # A whole GOP has gone through.
            return
        video, *sounds = keyframe.streams
        carried = [sound for sound in sounds if sound.codec in self._output.sound_codecs]
        self._output.open((video, *carried), keyframe.time)
        self._streams = keyframe.streams
        self._outbox.report("stream_connected", self._output.shown)

    def _write(self, packet: Packet) -> None:
        if packet.kind == "audio" and packet.stream.codec not in self._output.sound_codecs:
            self._outbox.count("filtered")
            if not self._has_warned_of_sound:
                self._has_warned_of_sound = True
                self._outbox.warn(
                    "audio_left_out",
                    f"{self._output.shown} cannot carry the {packet.stream.codec} sound of "
                    f"{packet.source!r}, so only its video is sent",
                )
        elif all_code_alike(self._streams, packet.streams):
            self._output.write(packet)
            self._outbox.count("consumed")
        else:
            self._outbox.count("dropped")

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
