import collections
import copy
import functools
import importlib.util
import io
import os
import pickle
import random
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from stages import (
    DecodeError,
    Format,
    Geometry,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    SourceNotFoundError,
    TruncatedError,
    VideoReader,
)
from stages.media._random_access import RandomAccess
from streamkit import ArgumentError, InputError
from tests.stages.reader.support import work  # noqa: F401
from tests.support.clips import overwrite, packet_places, read_plainly, write_moving
from tests.support.corpus import on_two_ranks
from tests.support.media import ffmpeg, write_clip
from tests.support.servers import file_server

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]

AUGMENT = RandomResizedCrop(16, 12) | RandomFlip() | Format(mean=0.5, std=0.25)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Four videos of 40 frames at 25 a second."""
    folder = tmp_path_factory.mktemp("videos")
    names = "h264.mp4", "h264.mkv", "open.ts", "mpeg4.avi"
    return [str(write_moving(folder / name, frames=40, size=(48, 32))) for name in names]


def dataset(*arguments, threads=1, **keywords):
    from stages.torch import ClipDataset

    return ClipDataset(*arguments, threads=threads, **keywords)


def loader(clips, **keywords):
    from torch.utils.data import DataLoader

    return DataLoader(clips, **keywords)


def indices_of(item, rate=25):
    return [round(time * rate) for time in item["times"].tolist()]


def fingerprint(item):
    return item["source"], int(item["label"]), indices_of(item), item["video"].numpy().tobytes()


def items_in(clips, epoch):
    clips.set_epoch(epoch)
    return [clips[n] for n in range(len(clips))]


def fingerprints(clips, epoch=0):
    return list(map(fingerprint, items_in(clips, epoch)))


@pytest.mark.parametrize(("layout", "axes"), [("cthw", "3012"), ("tchw", "0312"), ("thwc", "0123")])
@pytest.mark.parametrize("transform", [None, Resize(21, 15, fit="letterbox") | Format(mean=0.4)])
def test_an_item_has_the_readers_frames(videos, layout, axes, transform):
    clips = dataset(videos, labels=range(4), frames=5, stride=3, layout=layout, transform=transform)
    assert len(clips) == 4
    for n, item in enumerate(clips):
        assert item.keys() == {"video", "label", "source", "times"}
        assert (item["source"], item["label"]) == (videos[n], n)
        start = indices_of(item)[0]
        with VideoReader(videos[n], transform=transform, threads=1) as video:
            expected = video.frames(range(start, start + 15, 3))
        assert item["times"].tolist() == [info.time for info in expected.infos]
        assert item["video"].is_contiguous()
        assert np.array_equal(item["video"], expected.array.transpose(*map(int, axes)))


def test_the_defaults(videos):
    item = dataset(videos, threads=None)[-1]
    assert (item["video"].shape, str(item["video"].dtype)) == ((3, 16, 32, 48), "torch.uint8")
    assert (item["label"], item["source"]) == (-1, videos[-1])
    assert np.diff(indices_of(item)).tolist() == [1] * 15


@pytest.mark.parametrize("spacing", [{"stride": 12}, {"fps": 25 / 12}])
def test_random_clips_start_at_every_place_that_fits(videos, spacing):
    clips = dataset(videos[:1] * 120, frames=4, **spacing)
    counts = collections.Counter(tuple(indices_of(item)) for item in clips)
    assert sorted(counts) == [tuple(range(start, start + 48, 12)) for start in range(4)]
    assert min(counts.values()) > 15


@pytest.mark.parametrize("spacing", [{"stride": 2}, {"fps": 12.5}])
@pytest.mark.parametrize(("count", "starts"), [(1, [16]), (2, [0, 31]), (4, [0, 10, 21, 31])])
def test_clips_for_evaluation_are_spread_evenly(videos, spacing, count, starts):
    clips = dataset(videos, labels=["a", "b", "c", "d"], frames=5, clips=count, **spacing)
    for epoch in (0, 7):
        got = [(item["label"], indices_of(item)) for item in items_in(clips, epoch)]
        assert [label for label, _ in got] == [label for label in "abcd" for _ in starts]
        for (_, indices), start in zip(got, starts * 4, strict=True):
            # The middle of the video lies between two starts.
            assert indices[0] in ([15, 16] if count == 1 else [start])
            assert np.diff(indices).tolist() == [2] * 4


def test_a_rate_takes_the_frames_that_are_shown(tmp_path):
    stamps = np.cumsum([0, *random.Random(0).choices([20, 50, 130], k=39)]).tolist()
    path = write_moving(tmp_path / "h264.mkv", size=(48, 32), times=stamps)
    times = [shown.time for shown in read_plainly(path)]
    for item in dataset([path], frames=8, fps=10, clips=1), dataset([path], frames=8, fps=10):
        first, *rest = (Fraction(round(1000 * time), 1000) for time in item[0]["times"].tolist())
        assert all(time in times for time in (first, *rest))
        assert abs(rest[-1] - first - Fraction(7, 10)) < Fraction(13, 100)
    got = dataset([path], frames=20, fps=10, clips=2)[0]["times"].tolist()
    shown = [max(time for time in times if time <= Fraction(n, 10)) for n in range(20)]
    assert got == pytest.approx(list(map(float, shown)))


def test_a_videos_own_rate_neither_repeats_nor_skips_with_rounded_timestamps(tmp_path):
    rate = Fraction(30000, 1001)
    path = write_moving(tmp_path / "h264.mkv", frames=30, size=(48, 32), rate=rate)
    for item in dataset([path] * 40, frames=12, fps=float(rate)):
        assert np.diff(indices_of(item, rate)).tolist() == [1] * 11


def test_a_clip_that_starts_on_a_long_held_frame_moves_on(tmp_path):
    path = write_moving(tmp_path / "h264.mkv", size=(48, 32), times=[0, 40, 80, 5000, 5040, 5080])
    times = dataset([path], frames=4, fps=10, clips=2)[1]["times"].tolist()
    assert times == pytest.approx([0.08, 0.08, 5.0, 5.08])


def test_a_rate_above_the_videos_repeats_frames(videos):
    assert indices_of(dataset(videos, frames=5, fps=50, clips=2)[0]) == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("spacing", [{"stride": 4}, {"fps": 2.5}])
@pytest.mark.parametrize(("length", "expected"), [(1, [0] * 5), (7, [0, 4, 6, 6, 6])])
def test_a_short_video_is_padded_with_its_last_frame(tmp_path, spacing, length, expected):
    path = write_clip(tmp_path / "short.mp4", frames=length)
    for clips in None, 3:
        for item in dataset([path], frames=5, clips=clips, layout="thwc", **spacing):
            assert indices_of(item, rate=10) == expected
            levels = item["video"].float().mean(dim=(1, 2, 3))
            assert [round(float(level) * 219 / 255 / 4) for level in levels] == expected
    padded = dataset([path], frames=5, **spacing)[0]["video"]
    assert np.array_equal(padded.permute(1, 2, 3, 0), item["video"])


def test_everything_random_follows_from_the_seed_the_epoch_and_the_index(videos):
    import torch

    make = functools.partial(dataset, videos[:1] * 4, frames=3, transform=AUGMENT)
    clips, states = make(seed=5), (random.getstate(), torch.get_rng_state().tolist())
    first = fingerprints(clips, epoch=1)
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    assert [fingerprint(clips[n]) for n in (3, -2, np.int64(1), torch.tensor(0))] == first[::-1]
    assert fingerprints(make(seed=5, threads=2), epoch=1) == first
    others = fingerprints(clips, epoch=5) + fingerprints(make(seed=1), epoch=5)
    assert len({pixels for *_, pixels in first + others}) == 12


def test_one_crop_and_one_flip_serve_the_whole_clip(videos):
    augment = RandomResizedCrop(16, 12) | RandomFlip() | Format(color="gray", dtype="uint8")
    clips = dataset(videos[:1] * 12, frames=4, stride=5, transform=augment, geometry=True)
    whole, flips = VideoReader(videos[0], transform=Format(color="gray", dtype="uint8"))[:], set()
    for item in clips:
        (fields,) = {tuple(row) for row in item["geometry"].tolist()}
        geometry = Geometry(*fields)
        box = geometry.to_source([0, 0, 16, 12]).round().astype(int).tolist()
        flips.add(geometry.scale_x < 0)
        for index, picture in zip(indices_of(item), item["video"][0].numpy(), strict=True):
            crop = Image.fromarray(whole[index, ..., 0]).crop(box).resize((16, 12), Image.BILINEAR)
            expected = np.asarray(crop)[:, :: -1 if geometry.scale_x < 0 else 1]
            assert abs(picture.astype(int) - expected).max() <= 2
    assert flips == {True, False}


@pytest.mark.parametrize(
    "how",
    [
        {"num_workers": 0},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
        pytest.param(
            {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
    ids=lambda how: "-".join(map(str, how.values())),
)
def test_the_items_are_the_same_whatever_the_workers(videos, how):
    paths = [*videos, "absent.mp4"]
    settings = {"labels": range(5), "frames": 3, "transform": AUGMENT, "on_error": "skip"}
    clips, reference = dataset(paths, threads=None, **settings), dataset(paths, **settings)
    batches = loader(clips, batch_size=2, **how)
    is_dear = how == {"num_workers": 1, "multiprocessing_context": "spawn"}
    for epoch in (3,) if is_dear else (0, 3, 0):
        clips.set_epoch(epoch)
        got = [
            fingerprint({key: values[n] for key, values in batch.items()})
            for batch in batches
            for n in range(len(batch["source"]))
        ]
        assert got == fingerprints(reference, epoch)


def test_a_copy_has_an_epoch_of_its_own_which_reaches_its_workers(videos):
    clips = dataset(videos, frames=2, transform=AUGMENT)
    first, second = fingerprints(clips, epoch=1), fingerprints(clips, epoch=2)
    for twin in copy.deepcopy(clips), pickle.loads(pickle.dumps(clips)):
        how = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        items = loader(twin, batch_size=None, **how)
        assert list(map(fingerprint, items)) == second
        twin.set_epoch(1)
        assert list(map(fingerprint, items)) == first
        assert fingerprint(clips[0]) == second[0]


def test_torchs_samplers_and_wrappers(videos):
    from torch.utils import data

    clips = dataset(np.array(videos), labels=np.arange(4), frames=2, clips=2, transform=AUGMENT)
    everything = fingerprints(clips)

    def read(source, **how):
        return list(map(fingerprint, loader(source, batch_size=None, **how)))

    shares = [read(clips, sampler=data.DistributedSampler(clips, 2, rank)) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == sorted(everything)
    weighted = data.WeightedRandomSampler([0] * 7 + [1], 3)
    assert read(clips, sampler=weighted) == everything[-1:] * 3
    assert sorted(read(data.ConcatDataset(data.random_split(clips, [5, 3])))) == sorted(everything)
    batch = next(iter(loader(clips, batch_size=3)))
    assert (batch["video"].shape, batch["times"].shape) == ((3, 3, 2, 12, 16), (3, 2))
    assert (batch["label"].tolist(), batch["source"][2]) == ([0, 0, 1], videos[1])


ACCELERATED = """
import json, sys
from accelerate import Accelerator
from torch.utils.data import DataLoader
from stages.torch import ClipDataset

accelerator = Accelerator(cpu=True)
clips = ClipDataset(sys.argv[1:], labels=range(len(sys.argv) - 1), frames=2, threads=1)
batches = accelerator.prepare(DataLoader(clips, batch_size=2, shuffle=True))
for epoch in (4, 5):
    clips.set_epoch(epoch)
    batches.set_epoch(epoch)
    rows = []
    for batch in batches:
        labels, times = accelerator.gather_for_metrics((batch["label"], batch["times"]))
        rows += zip(labels.tolist(), times.tolist())
    accelerator.print(json.dumps([accelerator.num_processes, sorted(rows)]))
accelerator.end_training()
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate")
def test_two_ranks_of_accelerate_share_the_clips(videos):
    paths = [*videos, *videos[:3]]
    printed, _ = on_two_ranks(ACCELERATED, *paths)
    clips = dataset(paths, labels=range(7), frames=2)
    expected = [
        [2, [[item["label"], item["times"].tolist()] for item in items_in(clips, epoch)]]
        for epoch in (4, 5)
    ]
    assert printed == expected


def test_a_million_paths_are_neither_opened_nor_looked_at(videos, work):  # noqa: F811
    class Paths(collections.abc.Sequence):
        def __len__(self):
            return 10**9

        def __getitem__(self, number):
            asked.append(number)
            return "absent.mp4" if number == 7 else videos[0]

    asked, million = [], ["absent.mp4"] * 10**6
    dataset([])  # This imports torch.
    tracemalloc.start()
    try:
        assert len(dataset(million, labels=range(10**6), clips=3)) == 3 * 10**6
        assert tracemalloc.get_traced_memory()[1] < 9 * 10**6
    finally:
        tracemalloc.stop()
    clips = dataset(Paths(), labels=range(10**9), frames=2, on_error="skip")
    assert (asked, work["opened"]) == ([], 0)
    assert [7, clips[7]["label"]] == asked


def test_a_clip_costs_one_opening_and_only_the_frames_that_it_needs(videos, work):  # noqa: F811
    item = dataset(videos, frames=3, stride=4, clips=2, transform=AUGMENT)[0]
    assert indices_of(item) == [0, 4, 8]
    assert work["opened"] == 1
    assert 3 <= work["decoded"] < 9


@pytest.fixture
def bad_videos(videos, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("This is no video.")
    with av.open(str(tmp_path / "sound.wav"), "w") as container:
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        sound.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", rate=8000, layout="mono").encode(sound))
    damaged = write_moving(tmp_path / "h264.mp4", frames=8, size=(48, 32))
    offset, size = packet_places(damaged)[1]
    overwrite(damaged, offset, b"\xff" * size)
    names = "absent.mp4", "empty.mp4", "text.mp4", "sound.wav", "h264.mp4", "."
    return [*(str(tmp_path / name) for name in names), "", None, float("nan")]


def test_a_bad_video_is_logged_and_replaced_with_another_and_its_label(videos, bad_videos, caplog):
    paths = [*bad_videos, *videos]
    clips = dataset(paths, labels=range(len(paths)), frames=8, on_error="skip")
    clips.set_epoch(0)
    for n, bad in enumerate(bad_videos):
        caplog.clear()
        item = clips[n]
        assert item["source"] == paths[item["label"]]
        assert item["source"] in videos
        # Importing torchvision makes FFmpeg log too.
        ours = [message for name, _, message in caplog.record_tuples if name == "streamkit"]
        assert repr(bad if bad and isinstance(bad, str) else f"video {n}") in ours[0]
        assert fingerprint(clips[n]) == fingerprint(item)


def test_replacements_vary_with_the_seed_and_the_epoch(videos):
    failures = []
    make = functools.partial(dataset, ["absent.mp4", *videos], frames=1, on_error=failures.append)
    assert {make(seed=seed)[0]["source"] for seed in range(20)} == set(videos)
    clips = make()
    assert len({items_in(clips, epoch)[0]["source"] for epoch in range(5)}) > 1
    assert len(failures) == 25
    (failure,) = {(f.stage, f.source, f.item, type(f.error)) for f in failures}
    assert failure == ("ClipDataset", "absent.mp4", 0, SourceNotFoundError)


def test_without_skipping_the_error_names_the_video(bad_videos):
    clips = dataset(bad_videos, frames=8)
    for n, bad in enumerate(bad_videos):
        is_path = bad and isinstance(bad, str)
        with pytest.raises(DecodeError if is_path else ArgumentError) as caught:
            clips[n]
        assert (bad if is_path else f"ClipDataset: video {n} must be") in str(caught.value)
    batches = iter(loader(dataset(bad_videos[:1]), num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(SourceNotFoundError, match=r"absent\.mp4"):
        next(batches)
    assert list(batches) == []  # This ends the worker.


@pytest.mark.parametrize(("count", "tried"), [(1, 1), (3, 3), (10**6, 33)])
def test_skipping_gives_up_when_no_video_is_good(count, tried):
    with pytest.raises(DecodeError, match=f"none of the {tried} videos .*absent.mp4"):
        dataset(["absent.mp4"] * count, on_error=lambda _: None)[0]


def test_a_video_with_fewer_frames_than_it_lists_never_ends_an_iteration(videos, monkeypatch):
    """An IndexError would, and silently."""
    real = RandomAccess.frame_count
    monkeypatch.setattr(RandomAccess, "frame_count", lambda _: 50)
    with pytest.raises(DecodeError, match="lists 50 frames, but ends before frame 48"):
        dataset(videos, frames=2, clips=2)[1]
    count = iter([50])
    monkeypatch.setattr(RandomAccess, "frame_count", lambda self: next(count, None) or real(self))
    assert indices_of(dataset(videos, frames=2, clips=2)[1]) == [38, 39]


def test_a_video_that_changes_its_size(tmp_path):
    parts = [write_moving(tmp_path / "raw.h264", 4, s).read_bytes() for s in [(48, 32), (96, 64)]]
    make = functools.partial(dataset, [b"".join(parts)], frames=8, geometry=True)
    item = make(transform=RandomResizedCrop(8, 8))[0]
    assert (item["source"], item["video"].shape) == ("video 0", (3, 8, 8, 8))
    small, large = (Geometry(*item["geometry"][n].tolist()).to_source([4, 4]) for n in (0, 7))
    assert large == pytest.approx(2 * small, abs=2)
    with pytest.raises(InputError, match="ClipDataset: 'video 0' changes its size"):
        make()[0]


def test_urls_are_read_and_named_without_their_passwords(videos):
    with file_server(os.path.dirname(videos[0])) as server:
        urls = [f"{server.url}/{name}" for name in ("absent.mp4", "h264.mp4")]
        urls, failures = [url.replace("//", "//me:secret@") for url in urls], []
        item = dataset(urls, frames=3, clips=1, on_error=failures.append)[0]
    assert np.array_equal(item["video"], dataset(videos, frames=3, clips=1)[0]["video"])
    assert item["source"] == urls[1].replace(":secret", "")
    assert "absent.mp4" in failures[0].source
    assert "secret" not in repr(failures)


@pytest.mark.parametrize("arguments", [{"color_range": "full"}, {"deblock": False}])
def test_the_readers_arguments_apply(videos, arguments):
    clip = dataset(videos, frames=2, clips=2, layout="thwc", **arguments)[0]["video"]
    assert np.array_equal(clip, VideoReader(videos[0], **arguments)[:2])
    assert not np.array_equal(clip, VideoReader(videos[0])[:2])
    with pytest.raises(DecodeError, match="stream"):
        dataset(videos, stream=1)[0]


def test_later_changes_to_the_lists_do_not_move_the_labels(videos):
    paths, labels = list(videos), [0, 1, 2, 3]
    clips = dataset(paths, labels=iter(labels), frames=1)
    paths.reverse()
    assert [(item["source"], item["label"]) for item in clips] == [
        *zip(videos, labels, strict=True)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"videos": "folder"}, "videos must be a list"),
        ({"videos": {"a.mp4"}}, "videos must be a list"),
        ({"labels": {"a.mp4": 1}}, "labels must be a list"),
        ({"labels": 3}, "labels must be a list"),
        ({"labels": [1, 2]}, "there are 2 labels for 1 videos"),
        ({"frames": 0}, "frames must be"),
        ({"stride": 1.5}, "stride must be"),
        ({"fps": 0}, "fps must be"),
        ({"stride": 2, "fps": 5}, "give stride or fps, not both"),
        ({"clips": 0}, "clips must be"),
        ({"layout": "nchw"}, "layout must be"),
        ({"seed": None}, "seed must be"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"threads": 0}, "threads must be"),
        ({"transform": lambda clip: clip}, "transform must be"),
        ({"transform": Resize(8, 8) | RandomFlip() | Format() | Format()}, "transform must be"),
        ({"read_timeout": -1}, "read_timeout must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=f"^ClipDataset: {message}"):
        dataset(**{"videos": ["a.mp4"]} | arguments)


def test_bad_indices():
    with pytest.raises(TypeError, match="ClipDataset takes one index, not a slice"):
        dataset(["a.mp4"])[:1]
    for index in 2, -3:
        with pytest.raises(IndexError, match=f"index {index} is out of range for 2 clips"):
            dataset(["a.mp4"], clips=2)[index]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_has_new_draws_which_repeat_under_a_seed(videos, workers, persistent):
    import torch

    def passes(seed):
        torch.manual_seed(seed)
        clips = dataset(videos[:1] * 4, frames=2, transform=AUGMENT)
        batches = loader(clips, batch_size=None, num_workers=workers, persistent_workers=persistent)
        return [fingerprint(item) for _ in range(2) for item in batches]

    items = passes(1)
    assert len(set(map(repr, items))) == 8
    assert passes(1) == items != passes(2)


def test_a_cut_video_is_an_error_unless_damage_is_skipped(videos):
    cut = Path(videos[1]).read_bytes()[:-1000]
    with pytest.raises(TruncatedError):
        dataset([cut], frames=2)[0]
    assert len(dataset([cut], frames=2, on_damage="skip")[0]["times"]) == 2


def test_relative_paths_stay_where_they_were(videos, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(videos[0]).parent)
    clips = dataset(["h264.mp4"], frames=2)
    monkeypatch.chdir(tmp_path)
    assert clips[0]["source"] == "h264.mp4"


@pytest.mark.parametrize("spacing", [{"stride": 2}, {"fps": 12.5}])
def test_clips_lie_within_their_spans(videos, spacing):
    def indices(item):
        return [round(25 * time) for time in item["times"].tolist()]

    for video in videos:
        spans = [(0.4, 0.8), (0.41, 0.55), (1.3, 99), (1.3, None), None]
        clips = dataset([video] * 5, spans=spans, frames=4, clips=2, **spacing)
        assert [indices(item) for item in clips] == [
            *([10, 12, 14, 16], [13, 15, 17, 19]),
            *[[11, 13, 13, 13]] * 2,
            *[[33, 35, 37, 39]] * 4,
            *([0, 2, 4, 6], [33, 35, 37, 39]),
        ]
    clips = dataset(videos[:1], spans=np.array([[0.4, 0.8]]), frames=4, **spacing)
    assert {indices(clips[0])[0] for _ in range(80)} == {10, 11, 12, 13}


@pytest.mark.parametrize(
    ("span", "kind", "message"),
    [
        ((5, 6), InputError, "5 s is out of range for .*h264.mp4"),
        ((1, 0.5), ArgumentError, "for the span of .*h264.mp4: start and end must be"),
        ((float("nan"), 1), ArgumentError, "start and end must be"),
        (3, ArgumentError, r"must be \(start, end\)"),
    ],
)
def test_a_bad_span_is_an_error_of_its_video(videos, span, kind, message):
    with pytest.raises(kind, match=message):
        list(dataset(videos[:1], spans=[span]))
    clips = dataset(videos[:2], spans=[span, (1, 1.2)], frames=2, on_error="skip")
    assert (clips[0]["source"], 1 <= clips[0]["times"][0] < 1.2) == (videos[1], True)
    with pytest.raises(ArgumentError, match="1 spans for 4 videos"):
        dataset(videos, spans=[span])


def test_a_clips_sound_is_ffmpegs_from_its_first_frame_to_its_spans_end(videos, tmp_path):
    path, chirp = tmp_path / "sound.mkv", "aevalsrc=0.5*sin(2000*t*t):s=16000:d=1.6"
    ffmpeg("-i", videos[0], "-f", "lavfi", "-i", chirp, "-c:v", "copy", "-c:a", "pcm_f32le", path)
    times = np.arange(25600) / 16000
    sound = 0.5 * np.sin(2000 * times**2)
    spans = [(0.4, 1.2), (0.4, 0.6), (1.4, None), None]
    clips = dataset([path] * 3 + videos[:1], spans=spans, frames=4, fps=10, audio_rate=16000)
    (batch,) = loader(clips, batch_size=4)
    assert batch["audio"].shape == (4, 1, 6400)
    assert batch["has_audio"].tolist() == [True, True, True, False]
    ends = [19200, 9600, 25600, 0]
    for audio, shown, end in zip(batch["audio"], batch["times"], ends, strict=True):
        first = round(shown[0].item() * 16000)
        count = min(6400, max(0, end - first))
        assert np.allclose(audio[0, :count], sound[first : first + count], atol=1e-4)
        assert not audio[0, count:].any()
    stereo = dataset([path], frames=5, stride=2, audio_rate=8000, audio_channels=2)[0]["audio"]
    assert stereo.shape == (2, 3200)


def test_any_sequence_is_indexed_and_never_walked(videos):
    class Column:
        def __init__(self, value):
            self.value, self.asked = value, []

        def __len__(self):
            return 10**9

        def __getitem__(self, number):
            self.asked.append(number)
            return self.value

    columns = Column(videos[0]), Column("label"), Column((0.4, 0.5))
    item = dataset(columns[0], labels=columns[1], spans=columns[2], frames=3)[77]
    assert (item["label"], item["times"].tolist()) == ("label", [0.4, 0.44, 0.48])
    assert [column.asked for column in columns] == [[77]] * 3


def test_the_columns_of_arrow_and_pandas(videos):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"path": videos[:2], "label": [5, 6], "span": [[0, 0.1], [0.4, 0.5]]})
    shuffled = (
        table.take([1, 0]).to_pandas().iloc[::-1] if importlib.util.find_spec("pandas") else table
    )
    for each in (table, shuffled):
        item = dataset(each["path"], labels=each["label"], spans=each["span"], frames=3)[1]
        assert (item["source"], item["label"], item["times"][0]) == (videos[1], 6, 0.4)


def test_every_source_that_the_reader_takes_serves_again_and_again(videos):
    class Wrapped(io.BytesIO):
        pass

    data = Path(videos[0]).read_bytes()
    with open(videos[0], "rb") as file:
        sources = [videos[0], bytearray(data), memoryview(data), file, Wrapped(data)]
        clips = dataset(sources, frames=2, clips=1)
        assert all(item["video"].equal(clips[0]["video"]) for item in [*clips, *clips])


def test_the_sampler_draws_anew_for_each_video_even_from_one_random_state(videos):
    import torch

    from stages.torch import ClipDataset

    sample = pickle.loads(pickle.dumps(ClipDataset.sampler(frames=2, transform=AUGMENT, threads=1)))
    data = Path(videos[1]).read_bytes()

    def drawn(video, **keywords):
        item = sample(video, **keywords)
        return item["times"][0].item(), item["video"].sum().item()

    def after_a_fork(video):
        torch.manual_seed(0)
        return drawn(video)

    assert len({drawn(data) for _ in range(8)}) == 8
    assert after_a_fork(data) == after_a_fork(data)
    assert len({after_a_fork(data + bytes(n)) for n in range(4)}) == 4
    assert drawn(data, key="a") == drawn(videos[1], key="a") != drawn(data, key="b")
    assert drawn(data, span=(0.4, 0.48))[0] == 0.4
    with pytest.raises(TypeError, match="takes no 'labels'"):
        ClipDataset.sampler(labels=[1])


@pytest.mark.parametrize("layout", ["cthw", "thwc"])
def test_annotations_follow_the_pixels(tmp_path, layout):
    mask = np.zeros((60, 80), bool)
    mask[10:40, 20:44] = True
    Image.fromarray(mask[..., None] * np.uint8([255] * 3)).save(path := tmp_path / "box.png")
    flips = RandomFlip() | RandomFlip(direction="vertical")
    for resize in [RandomResizedCrop(48, 32, scale=(0.3, 1))] * 20 + [
        Resize(48, 48, fit="letterbox")
    ]:
        clips = dataset([path], frames=1, transform=resize | flips, layout=layout, geometry=True)
        item = clips[0]
        picture = item["video"][0, 0] if layout == "cthw" else item["video"][0, ..., 0]
        corners = [[[20, 10, 2], [44, 40, 1]]]
        moved = clips.follow(
            item, boxes=[[20, 10, 44, 40]], points=corners, masks=mask[None, ::2, ::2]
        )
        assert (moved["masks"][0] != (picture > 127)).sum() <= 4
        assert item["indices"].tolist() == [0]
        down, across = (picture > 127).nonzero().T
        edges = [across.min(), down.min(), across.max() + 1, down.max() + 1]
        assert moved["boxes"][0].tolist() == pytest.approx(list(map(int, edges)), abs=0.6)
        points = moved["points"][0].numpy()
        assert points[:, 2].tolist() == [2, 1]
        inside = np.sort(points[:, :2], axis=0).clip(0, picture.shape[::-1])
        assert inside.ravel() == pytest.approx(moved["boxes"][0].numpy())
    assert not clips.follow(item, masks=np.ones((5, 5), np.int64))["masks"][:6].any()
    assert clips.follow(item, boxes=[])["boxes"].shape == (0, 4)
    with pytest.raises(ArgumentError, match="geometry=True"):
        clips.follow(dataset([path], frames=1)[0], boxes=[])
