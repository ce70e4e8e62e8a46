"""Random access to a sequential tail, by decoding it again from its start."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from stages._errors import DecodeError, TruncatedError
from stages.items._frame_run import FrameRun
from stages.media.codec._decoder import Decoder
from stages.media.codec._planned import Decoded
from stages.media.codec._sequential import SequentialDecoding
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._scanner import Scanner


class TailReader:
    """Keeps its decoder where it stopped, so reading on is cheap. One thread at a time may call it.

    Positions count the tail's frames from 0.

    Args:
        reopen: Opens the source again, and returns a scanner that has found the stream's start.

    Attributes:
        times: Those of the frames that have been seen so far. `keyframe_times` are among them.
        is_complete: That is all of them.
        cut: How the video ends too soon, if that has been found.
        origins: What each of the source's clocks so far would have read at the first frame.
    """

    _scanner: Scanner[Demuxer]
    _decoding: SequentialDecoding

    def __init__(
        self, reopen: Callable[[], Scanner[Demuxer]], new_decoder: Callable[[], Decoder]
    ) -> None:
        self.times = array("d")
        self.keyframe_times: list[float] = []
        self.is_complete = False
        self.cut: TruncatedError | None = None
        self.origins: list[float] = []
        self._reopen = reopen
        self._new_decoder = new_decoder
        self._cleanup = ExitStack()
        self._steps: Iterator[Decoded] | None = None
        self._next = 0
        self._wanted = -1

    def explore(self, until: Callable[[], bool]) -> None:
        """Decode on, making no frames, until the condition holds or the tail is complete."""
        self._wanted = -1
        while not (self.is_complete or until()):
            self._step()

    def frame(self, position: int, *, may_be_patched: bool) -> FrameRun | DecodeError | None:
        """Return the frame at `position`, or why it is lost, or None if the tail ends before it."""
        if position < self._next:
            self.close()
        self._wanted = position
        while not (self.is_complete and position >= len(self.times)):
            step = self._step()
            if self._next <= position:
                continue
            if isinstance(step, FrameRun) and (may_be_patched or not self._decoding.may_be_patched):
                return step
            shown, time = self._scanner.demuxer.shown, self.times[position]
            return DecodeError(
                f"cannot decode {shown} at {time:.3f} s: the frame, or one before it in its GOP, "
                "is damaged"
            )
        return None

    def close(self) -> None:
        self._steps, self._next = None, 0
        vars(self).pop("_decoding", None)
        self._cleanup.close()

    def _step(self) -> Decoded:
        try:
            self._steps = self._steps or self._start()
            for step in self._steps:
                return step
            self.cut = self._scanner.demuxer.check_end()
        except BaseException:
            self.close()
            raise
        del self.times[self._next :]  # There are some only if the file has shrunk.
        self.is_complete = True
        self.close()
        return None

    def _start(self) -> Iterator[Decoded]:
        scanner = self._scanner = self._reopen()
        self._cleanup.callback(scanner.demuxer.close)
        while scanner.next_gop() is not None:
            pass
        tail, decoder = scanner.tail(), self._new_decoder()
        self._cleanup.callback(decoder.close)
        # Frame threads would report damage too late to tell which frames it spoils.
        self._decoding = decoder.start_tail(tail, iter(tail.read, None), threads=1)
        return self._decoding.frames(self._wants)

    def _wants(self, index: int | None, time: float, is_key: bool) -> bool:
        position, self._next = self._next, self._next + 1
        if position == len(self.times):
            self.times.append(time)
            self.keyframe_times += [time] * is_key
            origin = self._scanner.timeline.origin
            if origin is not None and self.origins[-1:] != [origin]:
                self.origins.append(origin)
        return position == self._wanted
