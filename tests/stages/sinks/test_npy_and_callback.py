import errno
import os
import subprocess
import threading

import numpy as np
import pytest

from stages import CallbackSink, NpySink, OutputExistsError
from streamkit import Inlet, InputError, Source
from tests.support.media import tensors
from tests.support.parts import Boom, then_failing, then_silent, until
from tests.support.systems import IS_WINDOWS

BATCHES = [np.full((n, 2, 3, 4), n, np.float16) for n in (4, 4, 1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.npy"


def names(path):
    return sorted(os.listdir(path.parent))


async def test_batches_become_one_array(path):
    stats = await (Source([tensors(batch) for batch in BATCHES]) | NpySink(path)).run()
    assert np.array_equal(np.load(path), np.concatenate(BATCHES))
    assert (np.load(path, mmap_mode="r").dtype, names(path)) == (np.float16, ["out.npy"])
    assert stats["NpySink"].consumed == 9


async def test_the_header_holds_as_the_count_gains_digits_and_rows_may_be_strided(path):
    parts = [np.arange(2 * n)[::2] for n in (0, 9, 1, 990, 123456)]
    await (Source(parts) | NpySink(path)).run()
    assert np.array_equal(np.load(path), np.concatenate(parts))


async def test_no_rows_make_an_empty_array(path):
    await (Source([]) | NpySink(path)).run()
    assert np.load(path).shape == (0,)


async def test_it_refuses_at_the_start_to_replace_a_file(path):
    path.write_text("precious")
    with pytest.raises(OutputExistsError, match=r"out\.npy' exists; pass overwrite=True"):
        await (Source(then_silent([])) | NpySink(path)).run()
    assert (path.read_text(), names(path)) == ("precious", ["out.npy"])
    await (Source(BATCHES) | NpySink(path, overwrite=True)).run()
    assert len(np.load(path)) == 9


async def test_a_failed_run_leaves_the_good_file_and_a_readable_partial_one(path):
    path.write_text("precious")
    with pytest.raises(Boom):
        await (Source(then_failing(BATCHES)) | NpySink(path, overwrite=True)).run()
    assert path.read_text() == "precious"
    assert len(np.load(f"{path}.partial")) == 9
    await (Source(BATCHES[2:]) | NpySink(path, overwrite=True)).run()
    assert (len(np.load(path)), names(path)) == (1, ["out.npy"])
    assert path.stat().st_size == 128 + BATCHES[2].nbytes


async def test_a_failure_before_any_row_leaves_no_file(path):
    with pytest.raises(Boom):
        await (Source(then_failing([])) | NpySink(path)).run()
    assert names(path) == []


@pytest.mark.parametrize(("drain", "name"), [(True, "out.npy"), (False, "out.npy.partial")])
async def test_draining_is_a_good_end_and_leaving_is_not(path, drain, name):
    async with (Source(then_silent(BATCHES)) | NpySink(path)).open() as run:
        await until(lambda: run.stats()["NpySink"].consumed == 3)
        assert names(path) == ["out.npy.partial"] + ["out.npy.partial.lock"] * IS_WINDOWS
        if drain:
            await run.drain()
    assert (names(path), len(np.load(path.parent / name))) == ([name], 9)


async def test_two_runs_cannot_write_one_file_nor_replace_one_that_appears(path):
    async with (Inlet() | NpySink(path)).open() as run:
        await run.send(BATCHES[0])
        await until(lambda: run.stats()["NpySink"].consumed)
        with pytest.raises(OutputExistsError, match="another sink is writing"):
            await (Source(BATCHES) | NpySink(path, overwrite=True)).run()
        path.write_text("precious")
        with pytest.raises(OutputExistsError, match="exists"):
            await run.drain()
    assert (path.read_text(), len(np.load(f"{path}.partial"))) == ("precious", 4)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (np.zeros((1, 2, 3, 5), "f2"), r"\(2, 3, 4\), but these are float16 of shape \(2, 3, 5\)"),
        ([1], "list"),
    ],
)
async def test_rows_of_another_kind_are_refused_and_nothing_after_them_is_written(
    path, item, message
):
    with pytest.raises(InputError, match=message):
        await (Source([*BATCHES, item, *BATCHES]) | NpySink(path)).run()
    assert len(np.load(f"{path}.partial")) == 9


async def test_bad_places(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere[/\\]+out\.npy"):
        await (Source(BATCHES) | NpySink(tmp_path / "nowhere" / "out.npy")).run()
    with pytest.raises(IsADirectoryError):
        await (Source(BATCHES) | NpySink(tmp_path, overwrite=True)).run()


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if IS_WINDOWS or os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


async def test_a_full_disk_is_named_and_spares_the_good_file(small_disk):
    path = small_disk / "out.npy"
    np.save(path, np.arange(3))
    with pytest.raises(OSError, match=r"No space left.*out\.npy\.partial") as caught:
        await (Source([np.ones((1, 100_000), np.uint8)] * 9) | NpySink(path, overwrite=True)).run()
    assert caught.value.errno == errno.ENOSPC
    assert caught.value.__notes__ == ["in stage 'NpySink', on item 2 of 'Source'"]
    assert np.load(path).tolist() == [0, 1, 2]
    assert np.load(f"{path}.partial").sum() == 200_000


async def test_a_callback_runs_off_the_loop_unless_it_is_async():
    seen = []

    def note(item):
        seen.append((item, threading.current_thread() is threading.main_thread()))

    async def note_async(item):
        note(item)

    await (Source(range(50)) | CallbackSink(note)).run()
    await (Source([50]) | CallbackSink(note_async)).run()
    assert seen == [(n, n == 50) for n in range(51)]
