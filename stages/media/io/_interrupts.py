"""Gets Ctrl-C through FFmpeg.

Python runs a signal's handler in whichever of its functions comes next, and that is often one that
FFmpeg has called for bytes. PyAV passes an `Exception` on from there. It drops any other, such as
`KeyboardInterrupt` or `SystemExit`, and FFmpeg then takes the file to have ended.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class _Signalled(Exception):
    """Travels in place of what a signal's handler has raised."""


def interruptibly(call: Callable[[], T]) -> T:
    """Return `call()`. If SIGINT or SIGTERM raises meanwhile, raise that, whatever `call` does."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    handlers: dict[int, Any] = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(number))
    }
    raised: list[BaseException] = []

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is relay:  # A handler may have set another.
                signal.signal(number, handler)

    def relay(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            restore()
            raise _Signalled from None

    try:
        try:
            for number in handlers:
                signal.signal(number, relay)
            return call()
        finally:
            restore()
    finally:
        if raised:
            raise raised.pop() from None
