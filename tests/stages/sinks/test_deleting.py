"""Which recordings `keep` and `max_bytes` delete, and which they never do."""

import os
import subprocess
import sys
import time

import pytest

from stages import Demux, SegmentSink
from streamkit import ArgumentError, Filter, Merge, Source, Tee
from tests.stages.sinks.recordings import data_of, files_in, later, sample, stored
from tests.stages.sinks.test_segments import record
from tests.support import ROOT
from tests.support.media import write_clip
from tests.support.parts import then_silent, until


@pytest.fixture(scope="module")
def silent():
    return list(sample(sound=None))


def test_only_its_own_old_files_are_deleted(tmp_path, silent):
    record(silent + later(silent, 0, source="yard"), tmp_path, seconds=1)
    door = files_in(tmp_path / "door")
    others = [door[0].with_name(n) for n in ("kept.mp4", door[0].stem + ".clip.mp4")]
    for other in others:
        other.write_bytes(door[0].read_bytes())
    others.append(write_clip(door[0].with_name("2020-01-01T00-00-00.000Z.mp4"), 2))
    others += files_in(tmp_path / "yard")
    for file in others + door[:3]:
        os.utime(file, (time.time() - 7200,) * 2)
    record(later(silent, 60), tmp_path, keep=3600)
    new = door[0].with_name("2026-03-01T12-01-00.000Z.mp4")
    assert files_in(tmp_path) == sorted([*others, door[3], new])


async def test_files_are_deleted_by_age_while_the_camera_is_silent(tmp_path, silent):
    saved = []
    sink = SegmentSink(tmp_path, seconds=1, keep=0.1, on_saved=saved.append)
    async with (Source(then_silent(silent[:11])) | sink).open():
        await until(lambda: saved and not saved[0].path.exists())


def test_the_oldest_files_of_all_its_sources_go_when_the_total_is_too_large(tmp_path, silent):
    given = [p for n in range(3) for name in "ab" for p in later(silent, 4 * n, source=name)]
    record(given, tmp_path / "all", seconds=1)
    limit = sum(file.stat().st_size for file in files_in(tmp_path / "all")) // 2
    saved = []
    record(given, tmp_path / "some", seconds=1, max_bytes=limit, on_saved=saved.append)
    files = files_in(tmp_path / "some")
    sizes = [file.stat().st_size for file in files]
    assert limit - 2 * max(sizes) < sum(sizes) <= limit
    assert files == sorted(recording.path for recording in saved[-len(files) :])


OTHER_RECORDER = """
import sys
from tests.stages.sinks.recordings import later, sample
from tests.stages.sinks.test_segments import record
record(later(sample(sound=None), 60), sys.argv[1], seconds=1, max_bytes=1)
"""


async def test_a_file_that_another_process_is_writing_is_not_deleted(tmp_path, silent):
    async with (Source(then_silent(silent)) | SegmentSink(tmp_path)).open() as run:
        await until(lambda: files_in(tmp_path))
        (ours,) = files_in(tmp_path)
        subprocess.run([sys.executable, "-c", OTHER_RECORDER, tmp_path], cwd=ROOT, check=True)
        assert len(files_in(tmp_path)) == 2
        await until(lambda: run.stats()["SegmentSink"].consumed == 30)
    assert stored([ours])[:30] == data_of(silent)[:30]


def test_the_newest_file_stays_and_on_saved_finds_each(tmp_path, silent):
    found = []
    given = silent + later(silent, 0, source="yard")
    record(
        given, tmp_path, seconds=1, max_bytes=1, on_saved=lambda r: found.append(stored([r.path]))
    )
    assert [len(packets) for packets in found] == [10] * 8
    assert stored(files_in(tmp_path)) == found[-1]


def test_a_step_of_the_clock_expires_nothing(tmp_path, silent, monkeypatch):
    now, saved = time.time, []
    monkeypatch.setattr(time, "time", lambda: now() + 86400 * len(saved))
    record(silent, tmp_path, seconds=1, keep=3600, on_saved=saved.append)
    assert stored(files_in(tmp_path)) == data_of(silent)


@pytest.mark.parametrize("limit", [{"keep": 3600}, {"max_bytes": 1}])
async def test_the_old_files_of_a_camera_that_is_offline_go(tmp_path, silent, limit):
    given = [
        packet for name in ("door", "yard", "roof") for packet in later(silent, 0, source=name)
    ]
    record(given, tmp_path, seconds=1)
    for file in files_in(tmp_path):
        os.utime(file, (time.time() - 7200,) * 2)

    def offline(name):
        return Source(then_silent([])).configure(name=name)

    # The packets of the roof may be meant for another sink, with other limits.
    cameras = Merge(offline("door"), offline("roof") | Filter(lambda packet: False))
    async with (cameras | Tee(SegmentSink(tmp_path, **limit))).open() as run:
        await run.add_source(offline("yard"))
        await until(lambda: len(files_in(tmp_path)) <= 4 + ("max_bytes" in limit))
    assert len(files_in(tmp_path / "roof")) == 4


async def test_a_camera_cannot_be_added_under_a_name_that_is_running(tmp_path):
    camera = Demux(write_clip(tmp_path / "a.mp4"), name="door", live=True, loop=True)
    async with (Merge() | SegmentSink(tmp_path)).open() as run:
        await run.add_source(camera)
        with pytest.raises(ArgumentError, match="a source named 'door' is running"):
            await run.add_source(camera)
