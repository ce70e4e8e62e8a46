"""`JsonLinesSink(append=True)`, as a service's event log."""

import json
import subprocess
import sys

import pytest

from stages import FrameInfo, ImageSink, JsonLinesSink
from streamkit import ArgumentError, InputError, Source
from tests.support import ROOT
from tests.support.media import flat_frame
from tests.support.parts import Boom, then_failing, then_silent, until


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line]


async def test_runs_add_to_one_file_however_they_end(tmp_path):
    sink = JsonLinesSink(path := tmp_path / "events.jsonl", append=True)
    await (Source([{"n": 0}, [1, 2]]) | sink).run()
    with pytest.raises(Boom):
        await (Source(then_failing([3])) | sink).run()
    async with (Source(then_silent([3])) | sink).open() as run:
        await until(lambda: run.stats().stages[-1].consumed == 1)
        assert records(path) == [{"n": 0}, 1, 2, 3, 3]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("found", "kept", "is_torn"),
    [
        (b'{"a": 1}\n{"a": "b', [{"a": 1}], True),
        (b'{"a": 1}\n{"a\0\0\0', [{"a": 1}], True),
        (b"1\n\0\0", [1], True),
        (b'{"a": [1', [], True),
        (b'{"a": 1}\n{"a": 2}', [{"a": 1}, {"a": 2}], False),
        ('\ufeff"é"\r\n\r\n'.encode(), ["é"], False),
        (b"", [], False),
    ],
)
async def test_only_a_torn_last_line_is_cut_off(tmp_path, caplog, found, kept, is_torn):
    (path := tmp_path / "a").write_bytes(found)
    await (Source(["new"]) | JsonLinesSink(path, append=True)).run()
    assert records(path) == [*kept, "new"]
    assert ("torn line" in caplog.text) == is_torn


@pytest.mark.parametrize("found", [b"my notes", b"a,b\n1,2\n", "1\n".encode("utf-16"), b"1\n\xff"])
async def test_a_file_of_another_kind_is_left_alone(tmp_path, found):
    (path := tmp_path / "a").write_bytes(found)
    with pytest.raises(InputError, match=r"cannot append to .* lines of JSON"):
        await (Source([1]) | JsonLinesSink(path, append=True)).run()
    assert path.read_bytes() == found


async def test_a_log_that_is_moved_away_is_started_again(tmp_path):
    path, old = tmp_path / "a", tmp_path / "a.1"

    async def events():
        yield 1
        await until(lambda: path.exists() and path.stat().st_size)
        path.rename(old)
        yield 2

    await (Source(events()) | JsonLinesSink(path, append=True)).run()
    assert (records(old), records(path)) == ([1], [2])


async def test_lines_have_a_frames_wall_time_and_values(tmp_path):
    info = FrameInfo(source="door", width=2, height=2, wall_time=9.5, sender_time=8.5)
    frame = flat_frame(2, 2, 90, info=info).with_values(moving=True, tracker=object())
    await (Source([frame.info]) | JsonLinesSink(tmp_path / "a", append=True)).run()
    await (Source([frame]) | ImageSink(tmp_path)).run()
    expected = {"source": "door", "index": None, "time": 0, "wall_time": 9.5, "sender_time": 8.5}
    expected["values"] = {"moving": True, "tracker": "<object>"}
    assert records(tmp_path / "a") == [expected]
    assert records(tmp_path / "index.jsonl") == [{"file": "frame_000000.jpg", **expected}]


FULL = """
import resource, sys, anyio
from stages import JsonLinesSink
from streamkit import Source
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
anyio.run((Source(["x" * 27] * 9) | JsonLinesSink(sys.argv[1], append=True)).run)
"""


@pytest.mark.slow
def test_a_full_disk_leaves_whole_lines(tmp_path):
    pytest.importorskip("resource")
    command = [sys.executable, "-B", "-c", FULL, tmp_path / "a"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"File too large: '{tmp_path / 'a'}'" in result.stderr
    assert records(tmp_path / "a") == ["x" * 27] * 3


@pytest.mark.parametrize("other", ["overwrite", "resume"])
def test_append_stands_alone(other):
    with pytest.raises(ArgumentError, match="append cannot be combined"):
        JsonLinesSink("a", append=True, **{other: True})
