import copy
import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from stages import Decode, SourceNotFoundError, TruncatedError
from streamkit import ArgumentError, Stage
from tests.support import ROOT
from tests.support.corpus import PREPARE, local_summary, on_two_ranks, summary, write_corpus

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def dataset(*arguments, **keywords):
    from stages.torch import VideoDataset

    return VideoDataset(*arguments, **keywords)


def loader(dataset, **keywords):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, **keywords)


def order(samples):
    return list(dict.fromkeys(sample["source"] for sample in samples))


def test_ranks_with_any_workers_give_each_frame_once(videos):
    samples = []
    for rank, workers in enumerate([0, 3, 1]):  # more workers than one rank has videos
        mine = dataset(videos, PREPARE, shuffle=True, rank=rank, world_size=3)
        got = list(loader(mine, batch_size=None, num_workers=workers))
        assert got
        samples += got
    assert summary(samples) == local_summary(videos)


def test_the_default_collation_makes_batches(videos):
    batch = next(iter(loader(dataset(videos, PREPARE), batch_size=20)))
    assert tuple(batch["array"].shape) == (20, 3, 24, 32)
    assert (batch["source"], batch["index"].tolist()) == ([videos[0]] * 20, [*range(20)])


def test_each_epoch_has_its_own_order_also_in_persistent_workers(videos):
    firsts = [Decode(video, end=0.01) for video in videos]
    assert order(dataset(firsts, PREPARE)) == videos
    shuffled = dataset(firsts, PREPARE, shuffle=True)
    samples = loader(shuffled, batch_size=None, num_workers=1, persistent_workers=True)
    orders = [shuffled.set_epoch(epoch) or order(samples) for epoch in (0, 1, 0)]
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(videos)
    assert order(dataset(firsts, PREPARE, shuffle=True, seed=1)) != orders[0]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_copy_has_its_own_epoch_which_reaches_its_persistent_workers(videos, copied, start):
    original = dataset([Decode(video, end=0.01) for video in videos], PREPARE, shuffle=True)
    expected = [original.set_epoch(epoch) or order(original) for epoch in (0, 1)]
    assert expected[0] != expected[1]
    twin = copied(original)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    samples = loader(twin, batch_size=None, **workers)
    assert order(samples) == expected[1]
    twin.set_epoch(0)
    assert [order(samples), order(original)] == expected


def test_the_rank_comes_from_the_environment(videos, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert order(dataset(videos, PREPARE)) == videos[1::2]


RANK = """
import json, sys
import torch.distributed
from torch.utils.data import DataLoader
from stages.torch import VideoDataset
from tests.support.corpus import PREPARE, summary

rank, store, *videos = sys.argv[1:]
dataset = VideoDataset(videos, PREPARE)
torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
start = ["fork", "spawn"][int(rank)]
print(json.dumps(summary(DataLoader(dataset, None, num_workers=1, multiprocessing_context=start))))
torch.distributed.destroy_process_group()
"""


def test_the_rank_comes_from_a_real_process_group(videos, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", RANK, rank, tmp_path / "store", *videos] for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for command in commands]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert sorted(first + second) == json.loads(json.dumps(local_summary(videos)))


class Budget(Stage):
    async def work(self, context):
        await context.map(lambda frame: {"at": frame.info, "threads": context.device.threads})


def test_workers_share_the_cores(videos, monkeypatch):
    monkeypatch.setattr("streamkit.device.backends._choice.usable_cores", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    forked = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    assert {sample["threads"] for sample in loader(dataset(videos, Budget), **forked)} == {3}
    assert next(iter(dataset(videos, Budget(), threads=5)))["threads"] == 5


def test_a_bad_video_follows_on_error(videos, caplog):
    mixed, failures = ["absent.mp4", videos[3]], []
    with pytest.raises(SourceNotFoundError, match=r"absent\.mp4"):
        list(loader(dataset(mixed, PREPARE), num_workers=1))
    assert len(list(dataset(mixed, PREPARE, on_error=failures.append))) == 9
    assert [failure.source for failure in failures] == ["absent.mp4"]
    assert "absent.mp4" not in caplog.text
    assert len(list(dataset(mixed, PREPARE, on_error="skip"))) == 9
    assert "absent.mp4" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rank": 0}, "world_size must be an integer >= 1, not None"),
        ({"rank": 2, "world_size": 2}, "rank must be an integer from 0 to 1, not 2"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ArgumentError, match=f"^VideoDataset: {message}"):
        dataset(["a.mp4"], PREPARE, **keywords)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_shuffled_anew_and_repeats_under_a_seed(videos, workers, persistent):
    import torch

    def passes(seed, rank=0):
        torch.manual_seed(seed)
        firsts = [Decode(videos[0], name=str(n), end=0.01) for n in range(16)]
        rows = dataset(firsts, PREPARE, shuffle=True, rank=rank, world_size=2, threads=1)
        batches = loader(rows, batch_size=None, num_workers=workers, persistent_workers=persistent)
        return [[row["source"] for row in batches] for _ in range(2)]

    first, second = passes(1)
    assert first != second
    assert passes(1) == [first, second]
    other_rank = passes(2, rank=1)[1]  # The ranks need not share a seed.
    assert sorted(map(int, second + other_rank)) == list(range(16))


ACCELERATED = """
import json, sys
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from stages import Format
from stages.torch import VideoDataset
from streamkit import UsageError

sharded = DataLoaderConfiguration(dispatch_batches=False)
accelerator = Accelerator(cpu=True, dataloader_config=sharded)
for place in ({}, {"rank": 0, "world_size": 1}):
    rows = VideoDataset(sys.argv[1:], Format(), shuffle=True, threads=1, **place)
    try:
        batches = accelerator.prepare(DataLoader(rows, batch_size=1))
        print(json.dumps([[batch["source"][0], int(batch["index"])] for batch in batches]))
    except UsageError as error:
        print(json.dumps(str(error)))
accelerator.end_training()
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate")
def test_under_accelerate_it_gives_every_frame_or_an_error(videos):
    (refusal, first), (_, second) = on_two_ranks(ACCELERATED, *videos)
    assert "give rank=0, world_size=1 if the loader is prepared" in refusal
    assert sorted(first + second) == [list(row[:2]) for row in local_summary(videos)]


def test_damage_is_an_error_unless_it_is_skipped(videos):
    cut = Decode(Path(videos[1]).read_bytes()[:-1000])
    with pytest.raises(TruncatedError):
        list(dataset([cut], PREPARE))
    assert 20 < len(list(dataset([cut], PREPARE, on_damage="skip"))) < 37
