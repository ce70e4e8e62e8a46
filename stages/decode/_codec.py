"""One of FFmpeg's decoders."""

import contextlib
from collections.abc import Callable

import av

from stages.decode._demuxer import Packet

NO_PICTURE: tuple[av.VideoFrame | None, ...] = (None,)


class Codec:
    """Serves segment after segment, on one thread at a time.

    FFmpeg's threads live as long as anything refers to `context`, so no local variable may: a
    traceback would keep it.

    Attributes:
        error: The latest that `decode` met.
    """

    context: av.VideoCodecContext

    def __init__(self, make: Callable[[int], av.VideoCodecContext]) -> None:
        self.error: av.FFmpegError | None = None
        self._make = make
        self._threads = 0

    def restart(self, threads: int, first_packet: Packet | None) -> None:
        """Forget all frames. A new decoder reads the headers in `first_packet`."""
        if threads != self._threads:
            self.close()
            self.context, self._threads = self._make(threads), threads
            if first_packet is not None:
                self.context.skip_frame = "ALL"
                with contextlib.suppress(av.FFmpegError):
                    self.context.decode(first_packet)
        self.context.flush_buffers()
        self.context.skip_frame = "DEFAULT"

    def decode(self, packet: Packet | None) -> list[av.VideoFrame] | None:
        """Return the frames that are ready, or None after an error. No packet means the end."""
        try:
            return self.context.decode(packet)
        except av.FFmpegError as error:  # dav1d reports some damage as a lack of memory
            self.error = error.with_traceback(None)
            return None

    def close(self) -> None:
        if self._threads:
            self._threads = 0
            del self.context
