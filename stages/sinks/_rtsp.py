"""Publishes to an RTSP server, from a child process.

PyAV 18 holds the GIL while it connects and while it disconnects, so a silent server would freeze
the whole program. And no version can be interrupted, whereas a child can be killed.
"""

import contextlib
import errno
import os
import pickle
import subprocess
import sys
import time
from typing import Any

import av

from stages.items._packet import Packet, StreamInfo
from stages.media._payload import Payload
from stages.media.io._passwords import without_password
from stages.media.io._tls import Trust
from stages.media.io._transfer import TransferError, has_lasted
from stages.media.write._containers import RTSP
from stages.media.write._muxer import Muxer
from stages.sinks._outbox import Outbox
from stages.sinks._stream_output import OutputError

# Ctrl-C reaches the child too, but it is the parent that decides when to end.
_CHILD = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from stages.sinks._rtsp import serve; serve()"
)
# On Windows, a program without a console would otherwise open a window for its child.
_CREATION_FLAGS = getattr(subprocess, "CREATE_NO_WINDOW", 0)
# FFmpeg has words of its own for this on some systems, so the child always uses these.
_IO_ERROR = os.strerror(errno.EIO)


class RtspOutput:
    """A `StreamOutput`. The URL goes to the child through a pipe, so no process list shows it."""

    container = RTSP

    def __init__(self, url: str, trust: Trust, timeout: float, outbox: Outbox) -> None:
        self._outbox = outbox
        self.shown = without_password(url)
        self._url, self._trust, self._timeout = url, trust, timeout
        self._child: subprocess.Popen[bytes] | None = None
        self._is_interrupted = False

    def prepare(self) -> None:
        # The child has to find the same packages, even those that the program has added itself.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-W", "ignore", "-c", _CHILD]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, creationflags=_CREATION_FLAGS
        )
        if self._is_interrupted:
            self._child.kill()

    def open(self, streams: tuple[StreamInfo, ...], origin: float) -> None:
        if self._child is None:
            try:
                self.prepare()
            except OSError as error:
                raise OutputError(f"its process cannot be started: {error.strerror}") from error
        options = {"rtsp_transport": "tcp", "timeout": str(round(self._timeout * 1e6))}
        try:
            with self._trust.ffmpeg_options(self._url.partition(":")[0]) as tls_options:
                self._ask("open", self._url, "rtsp", options | tls_options, streams, origin)
        except TransferError as error:
            raise OutputError(str(error)) from None
        except OutputError as error:
            # FFmpeg calls a refused certificate an I/O error.
            may_be_refusal = str(error) == _IO_ERROR
            if may_be_refusal and (refusal := self._trust.find_refusal(self._url, self._timeout)):
                raise OutputError(str(refusal)) from None
            raise

    def write(self, packet: Packet, count: int) -> None:
        self._ask("write", Payload.of(packet))
        self._outbox.count("consumed", count)

    def finish(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OutputError):
                self._ask("close")
            self._end_child()

    def interrupt(self) -> None:
        self._is_interrupted = True
        if (child := self._child) is not None:
            child.kill()

    def _ask(self, *request: Any) -> None:
        child, started = self._child, time.monotonic()
        assert child is not None
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            child.stdin.write(pickle.dumps(request))
            child.stdin.flush()
            failure = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._end_child()
            raise OutputError(f"its process has ended with status {child.returncode}") from None
        if failure is not None:
            # FFmpeg reports a timeout as bad data, so the clock decides.
            is_late = has_lasted(started, self._timeout)
            raise OutputError(f"no answer in {self._timeout:g} s" if is_late else failure)

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with contextlib.suppress(OSError), child:  # This closes the pipes.
                child.wait()


def serve() -> None:
    """Be the child: answer each request with None, or with the cause of its failure."""
    muxer: Muxer | None = None

    def close() -> None:
        nonlocal muxer
        closing, muxer = muxer, None
        if closing is not None:
            with contextlib.suppress(av.FFmpegError):
                closing.close()

    # A pipe whose reader has gone gives a plain OSError on Windows.
    with contextlib.suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            (action, *arguments), failure = pickle.load(sys.stdin.buffer), None
            try:
                if action == "write" and muxer is not None:
                    muxer.write(*arguments)
                else:
                    close()
                    muxer = Muxer(*arguments) if action == "open" else None
            except av.FFmpegError as error:
                failure = error.strerror or type(error).__name__  # Its full text has the URL.
                failure = _IO_ERROR if error.errno == errno.EIO else failure
                close()
            sys.stdout.buffer.write(pickle.dumps(failure))
            sys.stdout.buffer.flush()
