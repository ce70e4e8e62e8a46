"""A forked child neither holds its parent's lock nor touches its parent's file."""

import contextlib
import os
import signal
import subprocess
import sys

import anyio
import pytest

from stages import JsonLinesSink, OutputExistsError
from streamkit import Source
from tests.support import ROOT
from tests.support.systems import posix_only

pytestmark = posix_only

PARENT = """
import anyio, os, signal, sys
from stages import JsonLinesSink
from streamkit import Inlet
from tests.support.parts import until

async def main():
    async with (Inlet() | JsonLinesSink(sys.argv[1])).open() as run:
        await run.send(1)
        await until(lambda: run.stats().stages[-1].consumed)
        if not os.fork():
            print("forked", flush=True)
            signal.pause()
        sys.stdin.readline()

anyio.run(main)
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_lock_ends_with_the_parents_run(tmp_path, is_killed):
    path, pipes = tmp_path / "a.jsonl", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    restart = Source([2]) | JsonLinesSink(path)
    command = [sys.executable, "-B", "-W", "ignore", "-c", PARENT, path]
    with subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"forked\n"
            with pytest.raises(OutputExistsError, match="another sink is writing"):
                anyio.run(restart.run)
            parent.kill() if is_killed else parent.stdin.close()
            parent.wait()
            os.killpg(parent.pid, 0)  # The child is still alive.
            anyio.run(restart.run)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert path.read_text() == "2\n"
    assert (tmp_path / "a.unfinished-1.jsonl.partial").read_text() == "1\n"


MEDDLER = """
import contextlib, os, sys
from pathlib import Path
from stages.media.write._partial_file import PartialFile

file = PartialFile(Path(sys.argv[1]), overwrite=True)
file.open()
if not os.fork():
    write, commit = lambda: file.append(b"child"), lambda: file.commit(durably=False)
    for call in (write, file.make_way, commit, file.close):
        with contextlib.suppress(OSError):
            call()
    os._exit(0)
assert os.wait()[1] == 0
assert (file.path.read_text(), file.partial.read_text()) == ("old", "")
file.append(b"new")
file.commit()
"""


def test_a_child_that_runs_the_sinks_clean_up_changes_nothing(tmp_path):
    (path := tmp_path / "a").write_text("old")
    subprocess.run(
        [sys.executable, "-B", "-W", "ignore", "-c", MEDDLER, path], cwd=ROOT, check=True
    )
    assert path.read_text() == "new"
