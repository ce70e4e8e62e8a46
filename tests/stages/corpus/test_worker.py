"""What the Ray and torch datasets share, without either."""

import io
import pickle

import anyio
import numpy as np
import pytest

import stages
import streamkit
from stages import Decode, Format, Infer, NpySink, Resize, TopK
from stages.corpus._rows import joined
from stages.corpus._videos import checked_stages, checked_videos
from stages.corpus._worker import Worker
from streamkit import ArgumentError, FlatMap, Fork, InputError, JointError, Map, Take, Window
from streamkit.testing import assert_no_leaks
from tests.support.corpus import PREPARE
from tests.support.media import write_clip
from tests.support.models import means


@pytest.fixture
def video(tmp_path):
    return Decode(write_clip(tmp_path / "a.mp4", frames=10))


def read(video, stages):
    return joined(list(Worker("test", stages, 1).read(video)))


@pytest.mark.parametrize(
    ("stages", "indices", "shapes"),
    [
        (PREPARE | Infer(means()), range(10), {"logits": (3,), "peak": ()}),
        (PREPARE | Infer(means()) | FlatMap(list), range(10), {"logits": (3,), "peak": ()}),
        (PREPARE | TopK(2), range(10), {"array_0": (2, 24, 32), "array_1": (2, 24, 32)}),
        (PREPARE | Window(2, step=4), [0, 4, 8], {"array_0": (3, 24, 32), "array_1": (3, 24, 32)}),
        (
            Fork(PREPARE | Infer(means()), Resize(4, 4) | Format()),
            range(10),
            {"logits_0": (3,), "peak_0": (), "array_1": (4, 4, 3)},
        ),
    ],
)
def test_results_become_columns(video, stages, indices, shapes):
    rows = read(video, stages)
    assert (rows.indices, rows.times) == ([*indices], [n / 10 for n in indices])
    assert {name: column.shape[1:] for name, column in rows.columns.items()} == shapes


def test_dicts_may_differ_in_their_keys(video):
    rows = read(video, Take(3) | Map(lambda f: {"at": f.info, f"n{f.info.index % 2}": f.width}))
    assert rows.columns == {"n0": [64, None, 64], "n1": [None, 64, None]}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (Resize(8, 8), "cannot make rows of this FrameBatch"),
        (Map(lambda frame: np.zeros(3)), "cannot make rows of this ndarray"),
        (Map(lambda frame: {"width": 3}), "cannot make rows of this dict"),
        (Map(lambda frame: {"at": frame.info, "time": 3}), "a result is named 'time'"),
    ],
)
def test_results_that_cannot_be_rows(video, last, message):
    with pytest.raises(InputError, match=f"(?s)^{message}.*in stage 'rows'.*a.mp4"):
        read(video, last)


def test_each_video_has_a_run_of_its_own_and_leaving_early_leaves_nothing(video):
    async def check():
        async with assert_no_leaks():
            worker = Worker("test", Take(3) | PREPARE, 1)
            assert [len(rows) for _ in range(2) for rows in worker.read(video)] == [3, 3]
            next(Worker("test", Resize(640, 640) | Format(), 1).read(video))

    anyio.run(check)


@pytest.mark.parametrize(
    ("videos", "message"),
    [
        ("a.mp4", "videos must be a list of paths, URLs or Decodes, not one str"),
        (Decode("a.mp4"), "videos must be a list .* not one Decode"),
        ({"a.mp4"}, "each process orders a set anew"),
        (["a.mp4", None], "video 1 must be a path, a URL or a Decode, not None"),
        ([Decode("a.mp4", live=True)], "'a.mp4' is live"),
        ([Decode(io.BufferedReader(io.BytesIO()))], "'stream' is an open file"),
    ],
)
def test_bad_videos(videos, message):
    with pytest.raises(ArgumentError, match=f"^test: .*{message}"):
        checked_videos("test", videos)


def test_bad_stages():
    with pytest.raises(ArgumentError, match="ends in a sink"):
        checked_stages("test", PREPARE | NpySink("a.npy"))
    with pytest.raises(JointError):
        checked_stages("test", TopK(1))


def test_every_error_can_cross_to_another_process():
    kinds = [getattr(m, name) for m in (stages, streamkit) for name in m.__all__ if "Error" in name]
    for kind in (kind for kind in kinds if isinstance(kind, type)):
        error = kind("a", "b") if kind is streamkit.DeviceCheckError else kind("a")
        error.add_note("note")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.__notes__) == (kind, str(error), ["note"])
