"""Ctrl-C and exit, in real processes. A hang shows as a timeout."""

import contextlib
import signal
import subprocess
import sys

import pytest

from tests.support.media import write_clip

pytestmark = pytest.mark.slow

PRELUDE = """
import anyio, asyncio, itertools, sys, threading
from stages import Decode, Format, Resize
from streamkit import Map, Merge, Source

def stuck():
    yield from ()
    threading.Event().wait()

async def same(item):
    return item

video = Decode(sys.argv[1]) | Resize(64, 64) | Format()
pipeline = Merge(Source(stuck), video, Source(itertools.count)) | Map(same, concurrency=2)
"""

INTERRUPTED = {
    backend: f"""
async def main():
    async with pipeline.open() as run:
        await anext(run)
        print("ready", flush=True)
        async for _ in run:
            pass
anyio.run(main, backend={backend!r})
"""
    for backend in ("asyncio", "trio")
} | {
    "blocking": """
with Source(stuck).open_blocking() as run:
    print("ready", flush=True)
    next(run)
"""
}

LEFT_OPEN = {
    backend: f"""
async def main():
    await anext(await pipeline.open().__aenter__())
anyio.run(main, backend={backend!r})
"""
    for backend in ("asyncio", "trio")
} | {
    "blocking": """
opening = pipeline.open_blocking()
next(opening.__enter__())
""",
    "suspended generator": """
def results():
    with video.open_blocking() as run:
        yield from run
next(left := results())
""",
    "stopped loop": """
async def main():
    await anext(await pipeline.open().__aenter__())
asyncio.new_event_loop().run_until_complete(main())
""",
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4", frames=300, size=(640, 360))


@pytest.mark.parametrize("kind", INTERRUPTED)
def test_ctrl_c_ends_the_program(kind, clip):
    # A shell that starts the tests in the background has them ignore SIGINT.
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", restore + PRELUDE + INTERRUPTED[kind], clip]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=30)[1]
        finally:
            child.kill()
    assert (child.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


@pytest.mark.parametrize("kind", LEFT_OPEN)
def test_exit_with_a_run_still_open(kind, clip):
    command = [sys.executable, "-c", PRELUDE + LEFT_OPEN[kind], clip]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


SLOW_TO_CLOSE = """
import anyio, asyncio, signal, sys, threading, time, trio
from streamkit import Producer

signal.signal(signal.SIGINT, signal.default_int_handler)

class SlowToClose(Producer):
    async def work(self, context):
        def close():
            context.keep_alive(60)
            print("closing", flush=True)
            sys.stdin.readline()
            print("closed", flush=True)

        context.queue.defer(close)
        print("ready", flush=True)
        await anyio.sleep_forever()

async def in_a_loop():
    SlowToClose().collect_blocking()

try:
    {main}
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate() if "streamkit" in thread.name])
"""
MAINS = [
    "SlowToClose().run_blocking()",
    "SlowToClose().collect_blocking()",
    "trio.run(in_a_loop)",
    "asyncio.run(SlowToClose().run())",
    "trio.run(SlowToClose().run)",
]


@contextlib.contextmanager
def interrupted(main):
    """Give a process that is closing its run after one Ctrl-C, until it is sent a line."""
    command = [sys.executable, "-c", SLOW_TO_CLOSE.format(main=main)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "closing\n"
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("main", MAINS)
def test_ctrl_c_is_raised_once_nothing_is_left(main):
    with interrupted(main) as child:
        assert child.communicate("\n", timeout=30) == ("closed\n[]\n", "")


@pytest.mark.parametrize("main", MAINS)
def test_a_second_ctrl_c_does_not_wait_for_slow_work(main):
    with interrupted(main) as child:
        child.send_signal(signal.SIGINT)
        child.wait(timeout=20)
        assert (child.returncode, "closed" in child.stdout.read()) == (0, False), (
            child.stderr.read()
        )
