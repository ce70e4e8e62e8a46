"""A resumed run must leave the same bytes as one that was never stopped."""

import json
import math
import os
import re
import subprocess
import sys

import anyio
import numpy as np
import pytest

from stages import (
    Decode,
    Format,
    FrameInfo,
    ImageSink,
    Infer,
    JsonLinesSink,
    NpySink,
    OutputExistsError,
    Resize,
    TensorBatch,
)
from stages.media.write._partial_file import PartialFile
from streamkit import ArgumentError, Inlet, InputError, Merge, Source, UsageError
from tests.support import ROOT
from tests.support.media import noise_frame, write_clip
from tests.support.parts import Boom, then_failing, until
from tests.support.systems import KILLED

SINKS = {"a.jsonl": JsonLinesSink, "a.npy": NpySink, "pictures": ImageSink}
INDEXES = {"a.jsonl": "a.jsonl", "a.npy": "a.npy.jsonl", "pictures": "pictures/index.jsonl"}
each_sink = pytest.mark.parametrize("name", SINKS)


def sink_in(folder, name, **keywords):
    folder.mkdir(exist_ok=True)
    return SINKS[name](folder / name, **{"resume": True} | keywords)


def stages_for(sink):
    small = Resize(8, 8, batch_size=4)
    if isinstance(sink, ImageSink):
        return small | sink
    return small | Format() | Infer(lambda array: array[:, 0, :, 0]) | sink


def frames(numbers, source="cam"):
    """Frame n is at n / 10 seconds. A repeated number is another row of it, as a tile is."""
    for place, n in enumerate(numbers):
        info = FrameInfo(source=source, index=n, time=n / 10, width=8, height=8)
        yield noise_frame(8, 8, [n, numbers[:place].count(n)], info=info)


async def finish(sink, numbers):
    return (await (Source(frames(numbers)) | stages_for(sink)).run()).stages[-1]


async def crash(sink, numbers):
    with pytest.raises(Boom):
        await (Source(then_failing(frames(numbers))) | stages_for(sink)).run()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


async def assert_as_in_one_run(folder, name, numbers):
    whole = folder.with_name("whole")
    keywords = {"infos": True} if name == "a.npy" else {}
    await finish(sink_in(whole, name, resume=False, overwrite=True, **keywords), numbers)
    assert contents(folder) == contents(whole)


def add_to(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@each_sink
@pytest.mark.parametrize("first", [0, 3, 6, 7])
async def test_stored_rows_are_passed_over_and_counted(out, name, first):
    sink = sink_in(out, name)
    assert sink.stopped_at() == {}
    await crash(sink, range(7))
    before = contents(out)
    assert sink.stopped_at() == {"cam": 0.6}
    assert contents(out) == before
    stats = await finish(sink, range(first, 13))
    assert (stats.filtered, stats.consumed) == (7 - first, 6)
    await assert_as_in_one_run(out, name, range(13))


@each_sink
@pytest.mark.parametrize(
    ("stored", "offered", "expected"),
    [
        ([0, 0, 1, 1, 1], [1, 1, 1, 1, 2], [0, 0, 1, 1, 1, 1, 2]),
        ([0, 3, 1], [0, 1, 2, 3, 4], [0, 3, 1, 2, 4]),
    ],
    ids=["amid a frame's rows", "out of order"],
)
async def test_only_rows_that_are_stored_are_passed_over(out, name, stored, offered, expected):
    await crash(sink_in(out, name), stored)
    await finish(sink_in(out, name), offered)
    await assert_as_in_one_run(out, name, expected)


@each_sink
@pytest.mark.parametrize("tail", [b'{"source": "cam", "ind', b'{"sou\0\0\0', None])
async def test_a_torn_last_line_is_dropped_and_a_whole_one_is_kept(out, name, tail):
    await crash(sink := sink_in(out, name), range(5))
    index = out / f"{INDEXES[name]}.partial"
    index.write_bytes(index.read_bytes()[:-1] if tail is None else index.read_bytes() + tail)
    assert sink.stopped_at() == {"cam": 0.4}
    await finish(sink, range(5, 9))
    await assert_as_in_one_run(out, name, range(9))


@each_sink
async def test_a_finished_file_is_continued_and_stays_finished_if_nothing_is_added(out, name):
    await finish(sink := sink_in(out, name), [])
    await finish(sink, range(5))
    assert sink.stopped_at() == {"cam": 0.4}
    await crash(sink, range(5))
    await assert_as_in_one_run(out, name, range(5))
    await crash(sink, range(7))
    assert not (out / INDEXES[name]).exists()
    for _ in range(2):
        await finish(sink, range(9))
        await assert_as_in_one_run(out, name, range(9))


@each_sink
async def test_with_overwrite_a_partial_file_is_continued_and_a_finished_one_replaced(out, name):
    await finish(sink := sink_in(out, name, overwrite=True), range(20, 25))
    assert sink.stopped_at() == {}
    await crash(sink, range(3))
    assert sink.stopped_at() == {"cam": 0.2}
    if name != "pictures":  # The finished file is still there.
        before = contents(out)
        with pytest.raises(OutputExistsError, match="pass overwrite=True"):
            await finish(sink_in(out, name), range(6))
        assert contents(out) == before
    await finish(sink, range(3, 6))
    await assert_as_in_one_run(out, name, range(6))


@each_sink
async def test_a_file_that_is_being_written_is_not_resumed(out, name):
    await finish(sink := sink_in(out, name), range(4))
    async with (Inlet() | stages_for(sink)).open() as run:
        for frame in frames(range(4, 8)):
            await run.send(frame)
        await until(lambda: run.stats().stages[-1].consumed == 4)
        with pytest.raises(OutputExistsError, match="another sink is writing"):
            await finish(sink, range(12))
        await run.drain()
    await assert_as_in_one_run(out, name, range(8))


@each_sink
async def test_what_a_restart_kept_can_be_resumed(out, name):
    await crash(sink_in(out, name), range(5))
    await finish(sink_in(out, name, resume=False), range(2))  # Here NpySink has no infos.
    kept = "pictures/unfinished-1" if name == "pictures" else name.replace(".", ".unfinished-1.")
    stats = await finish(SINKS[name](out / kept, resume=True), range(8))
    assert (stats.filtered, stats.consumed) == (5, 3)


@each_sink
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data.replace(b"}\n", b"\n", 1), "line 1 is not JSON"),
        (lambda data: data.replace(b"\n", b"\r"), "line 1 is not JSON"),
        (lambda data: data.decode().encode("utf-16"), "line 1 is not JSON in UTF-8"),
        (lambda data: data.replace(b"0.1", b'"0.1"', 1), 'line 2 has no "source" with a "time"'),
    ],
)
async def test_a_file_that_cannot_be_read_is_refused_and_left_alone(out, name, spoil, message):
    await crash(sink := sink_in(out, name), range(2))
    index = out / f"{INDEXES[name]}.partial"
    index.write_bytes(spoil(index.read_bytes()))
    before = contents(out)
    expected = re.escape(f"Sink cannot resume {str(index)!r}: {message}")
    with pytest.raises(InputError, match=expected):
        await finish(sink, range(5))
    assert contents(out) == before


async def test_lines_from_an_editor_are_read_but_a_finished_file_is_never_cut(tmp_path):
    path, rows = tmp_path / "a.jsonl", [{"source": "é", "time": n} for n in range(3)]
    text = '\ufeff{"source": "é", "time": 0}\r\n\r\n{"time": 1.0, "source": "é"}'
    path.write_bytes(text.encode())
    await (Source(rows) | JsonLinesSink(path, resume=True)).run()
    assert [json.loads(line) for line in path.read_bytes().splitlines() if line] == rows
    add_to(path, b"a note")
    with pytest.raises(InputError, match="line 5 is not JSON"):
        JsonLinesSink(path, resume=True).stopped_at()


async def test_a_line_is_known_by_an_info_anywhere_in_it(tmp_path):
    sink = JsonLinesSink(tmp_path / "a.jsonl", resume=True)
    boxes = [[{"box": [n], "of": (f.info,)} for n in range(3)] for f in frames(range(2))]
    await (Source([boxes[0], boxes[1][:2]]) | sink).run()
    await (Source(boxes) | sink).run()
    stored = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    expected = [(index, [n]) for index in range(2) for n in range(3)]
    assert [(row["of"][0]["index"], row["box"]) for row in stored] == expected
    with pytest.raises(InputError, match=r'needs a source and a time .* none: \{"box": 1\}'):
        await (Source([{"box": 1}]) | sink).run()


async def test_a_batch_that_is_tried_again_is_not_stored_twice(out, monkeypatch):
    await crash(sink := sink_in(out, "a.jsonl"), range(6))
    append, failures = PartialFile.append, [OSError("once")]

    def flaky(file, data):
        if data and failures:
            raise failures.pop()
        append(file, data)

    monkeypatch.setattr(PartialFile, "append", flaky)
    await finish(sink.configure(retries=1), range(9))
    assert not failures
    await assert_as_in_one_run(out, "a.jsonl", range(9))


@pytest.mark.parametrize("rows", [0, 4])
async def test_an_index_and_data_that_are_ahead_of_the_header_are_cut_back(out, rows):
    await crash(sink := sink_in(out, "a.npy"), range(rows))
    header = (out / "a.npy.partial").read_bytes()[:128] if rows else bytes(128)
    await crash(sink, range(rows + 4))
    with (out / "a.npy.partial").open("r+b") as file:
        file.write(header)
    assert sink.stopped_at() == ({"cam": 0.3} if rows else {})
    await finish(sink, range(rows, rows + 2))
    for kept in out.glob("*unfinished*") if not rows else ():
        kept.unlink()
    await assert_as_in_one_run(out, "a.npy", range(rows + 2))


async def test_a_kill_between_the_renames_of_index_and_array(out):
    await finish(sink := sink_in(out, "a.npy"), range(5))
    (out / "a.npy").rename(out / "a.npy.partial")
    await finish(sink, range(5, 7))
    await assert_as_in_one_run(out, "a.npy", range(7))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda array, index: index.unlink(), "it has no index"),
        (lambda array, index: index.write_text("\n"), r"it has 4 rows, but 'a\.npy.* lists 0"),
        (lambda array, index: os.truncate(array, 200), "it has 200 bytes, but its 4 rows take 256"),
        (lambda array, index: array.write_text("precious"), "it is no array of rows"),
        (lambda array, index: np.save(array, np.zeros((8, 4)).T), "it is not laid out as"),
    ],
)
async def test_an_array_that_does_not_fit_its_index_is_left_alone(out, spoil, message):
    await finish(sink := sink_in(out, "a.npy"), range(4))
    spoil(out / "a.npy", out / "a.npy.jsonl")
    before = contents(out)
    with pytest.raises(InputError, match=rf"NpySink cannot resume '.*a\.npy': {message}"):
        await finish(sink, range(8))
    assert contents(out) == before


@pytest.mark.parametrize("end", [crash, finish])
async def test_an_array_is_never_paired_with_another_runs_index(out, end):
    await end(sink := sink_in(out, "a.npy", overwrite=True), range(8))
    await crash(sink_in(out, "a.npy", resume=False, overwrite=True), range(10, 18))
    with pytest.raises(InputError, match="it has no index"):
        sink.stopped_at()


@pytest.mark.parametrize("other", [np.zeros((1, 2, 2, 1), "f4"), np.zeros((1, 2, 2, 3), "f2")])
async def test_rows_of_another_shape_or_dtype_do_not_join_the_array(out, other):
    sink, infos = sink_in(out, "a.npy"), [frame.info for frame in frames([0])]
    await (Source([TensorBatch(np.ones((1, 2, 2, 3), "f4"), infos)]) | sink).run()
    before = contents(out)
    with pytest.raises(InputError, match=r"rows are float32 of shape \(2, 2, 3\), .*a\.npy'"):
        await (Source([TensorBatch(other, infos)]) | sink).run()
    assert contents(out) == before


async def test_images_without_a_line_and_lines_without_an_image(out):
    await crash(sink := sink_in(out, "pictures"), range(3))
    for name in ("frame_000003.png", "frame_000003.jpg.partial", "frame_000004.jpg"):
        (out / "pictures" / name).write_text(name)
    await finish(sink, range(6))
    kept = out / "pictures" / "unfinished-1" / "frame_000004.jpg"
    assert kept.read_text() == kept.name
    kept.unlink()
    await assert_as_in_one_run(out, "pictures", range(6))
    (out / "pictures" / "frame_000001.jpg").unlink()
    with pytest.raises(InputError, match=r"line 2 names the file 'frame_000001\.jpg', which is no"):
        await finish(sink, range(6))


async def test_a_move_of_images_that_was_cut_short_is_completed(out):
    await crash(sink := sink_in(out, "pictures", resume=False), range(3))
    before, kept = contents(out / "pictures"), out / "pictures" / "unfinished-1"
    kept.mkdir()
    (out / "pictures" / "frame_000001.jpg").rename(kept / "frame_000001.jpg")
    await finish(sink, range(2))
    assert contents(kept) == before


@each_sink
def test_misuse(out, name):
    with pytest.raises(UsageError, match=r"stopped_at\(\) needs resume=True"):
        sink_in(out, name, resume=False).stopped_at()
    with pytest.raises(ArgumentError, match="Sink: resume must be one of True, False"):
        sink_in(out, name, resume="no")


# Each way of sampling, with the start that the manual gives for it.
SAMPLINGS = {
    "all": ({}, lambda time: time),
    "every": ({"every": 3}, lambda time: time),
    "fps": ({"fps": 7.3}, lambda time: math.floor(time * 7.3) / 7.3),
    "count": ({"count": 20}, lambda time: 0),
}


def job(clips, sink, sampling):
    keywords, start_for = SAMPLINGS[sampling]
    stopped = sink.stopped_at()
    videos = (Decode(clip, start=start_for(stopped.get(clip, 0)), **keywords) for clip in clips)
    return Merge(*videos) | stages_for(sink)


CHILD = """
import anyio, itertools, sys
from pathlib import Path
from stages.media.write._locking import locked_file
from tests.stages.sinks.test_resume import job, sink_in
from tests.support.systems import die

folder, name, sampling, fatal, *clips = sys.argv[1:]
File = type(locked_file(Path(name)))
write_at, calls = File.write_at, itertools.count(1)

def dying(file, offset, data):
    if next(calls) == int(fatal):
        if offset:
            write_at(file, offset, data[: len(data) * 2 // 3])
        die()
    return write_at(file, offset, data)

File.write_at = dying
anyio.run(job(clips, sink_in(Path(folder), name), sampling).run)
"""


def rows_by_source(folder, name):
    rows = [json.loads(line) for line in (folder / INDEXES[name]).read_text().splitlines()]
    if name == "a.npy":
        values = np.load(folder / name).tolist()
    elif name == "pictures":
        values = [(folder / name / row["file"]).read_bytes() for row in rows]
    else:
        values = [row["outputs"] for row in rows]
    found = [(row["source"], row["time"], value) for row, value in zip(rows, values, strict=True)]
    return sorted(found, key=lambda row: row[0])


@pytest.mark.parametrize(
    ("name", "sampling", "fatal_writes"),
    [
        ("a.jsonl", "fps", (3, 3)),
        ("a.jsonl", "every", (4,)),
        ("a.npy", "fps", (7, 6)),  # in the index, then before the header
        ("a.npy", "count", (8,)),  # in the data
        ("pictures", "all", (21, 30)),  # in an image, then in the index
    ],
)
@pytest.mark.sweep
def test_killed_runs_on_several_videos_add_up_to_one(tmp_path, name, sampling, fatal_writes):
    clips = [str(write_clip(tmp_path / clip, 75, rate=30)) for clip in ("left.mp4", "right.mkv")]
    out, whole = tmp_path / "out", tmp_path / "whole"
    for fatal in fatal_writes:
        command = [sys.executable, "-B", "-c", CHILD, out, name, sampling, str(fatal), *clips]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == KILLED, result.stderr
    resumed, at_once = (
        anyio.run(job(clips, sink_in(folder, name), sampling).run).stages[-1]
        for folder in (out, whole)
    )
    assert 0 < resumed.consumed < at_once.consumed
    assert (resumed.entered < at_once.entered) == (sampling != "count")
    assert rows_by_source(out, name) == rows_by_source(whole, name)
    assert contents(out).keys() == contents(whole).keys()


@each_sink
@pytest.mark.parametrize("source", ["bytes", "stream#2", "https://site/v?token=***"])
async def test_a_name_that_videos_share_is_not_resumed(out, name, source):
    def job(**keywords):
        return Source(frames(range(3), source)) | stages_for(sink_in(out, name, **keywords))

    await job().run()
    before = contents(out)
    with pytest.raises(InputError, match=r"a name that different videos share; .* with name="):
        await job().run()
    assert contents(out) == before


@each_sink
async def test_a_cameras_new_frames_are_never_taken_for_stored_ones(out, name, tmp_path):
    camera = Decode(write_clip(tmp_path / "a.mp4", 4, rate=100), live=True, name="door")
    for _ in range(2):
        await (camera | stages_for(sink_in(out, name))).run()
    assert len((out / INDEXES[name]).read_text().splitlines()) == 8
