import dataclasses
import pickle

import anyio
import numpy as np
import pytest

from stages import Decode, DecodePackets, Demux, Frame, FrameInfo, Motion, Resize, is_moving
from stages.media.codec._codec import Codec
from streamkit import ArgumentError, InputError, Merge, Source
from tests.support.clips import digest
from tests.support.parts import assert_balanced
from tests.support.scenes import events_in, scene, write_scene


def frames_of(count, events, size=(96, 64), seed=0, first=0, **fields):
    width, height = size
    uv = np.full(((height + 1) // 2, (width + 1) // 2 * 2), 128, np.uint8)
    fields = {"source": "scene", "width": width, "height": height} | fields
    return [
        Frame(scene(n, size, events, seed), uv, info=FrameInfo(index=n, time=n / 25, **fields))
        for n in range(first, first + count)
    ]


def marked(frames, **keywords):
    return anyio.run((Source(frames) | Motion(**keywords)).collect)


@pytest.mark.parametrize("size", [(96, 64), (33, 47), (640, 360)])
def test_an_event_starts_with_its_first_frame_and_lasts_for_the_hold(size):
    frames = frames_of(90, [range(10, 20)], size)
    ((start, end),) = events_in(marked(frames, hold=0))
    assert start == 10
    assert 19 <= end <= 45  # What the square left in the background fades within a second.
    assert events_in(marked(frames, hold=1.01)) == [(10, end + 25)]


def test_threshold_and_area_set_what_is_too_little():
    frames = frames_of(20, [range(10, 20)])
    assert events_in(marked(frames, threshold=180)) == []
    assert events_in(marked(frames, area=0.2)) == []
    assert events_in(marked(frames, threshold=0))[0][0] == 1  # the noise


def test_only_what_the_mask_shows_is_watched():
    frames = frames_of(40, [range(10, 30)])
    assert events_in(marked(frames, mask=[[0], [1]])) == []
    right = np.zeros((1000, 1000), np.uint8)
    right[:, 750] = 255  # far thinner than a cell
    # The square's right edge, at 4 (n - 10) + 16, reaches x = 72 in frame 25.
    assert events_in(marked(frames, mask=right))[0][0] == 25


async def test_each_camera_is_compared_with_its_own_past_under_its_own_mask():
    cameras = {"a": [], "b": [range(5, 9)], "c": [range(5, 9)]}
    sources = [
        Source(frames_of(12, events, seed=seed, source=name)).configure(name=name)
        for seed, (name, events) in enumerate(cameras.items())
    ]
    frames = await (Merge(*sources) | Motion(mask={"c": [[0], [1]]})).collect()
    found = {name: events_in(f for f in frames if f.info.source == name) for name in cameras}
    assert found == {"a": [], "b": [(5, 11)], "c": []}


@pytest.mark.parametrize("change", [{"connection": 1}, {"size": (48, 32)}, {"first": 0}])
def test_a_source_starts_afresh(change):
    before = frames_of(6, [range(4, 6)])
    after = frames_of(3, [], **({"seed": 1, "first": 6} | change))
    assert list(map(is_moving, marked(before + after))) == [False] * 4 + [True] * 2 + [False] * 3


async def test_the_mark_is_kept_by_later_stages_and_by_pickling():
    frames = frames_of(4, [range(2, 4)])
    (batch,) = await (Source(frames) | Motion() | Resize(8, 8, batch_size=4)).collect()
    assert list(map(is_moving, pickle.loads(pickle.dumps(batch)).infos)) == [0, 0, 1, 1]


async def test_bad_input_is_named():
    for keywords in [{"threshold": -1}, {"area": 2}, {"hold": "2"}, {"mask": [[0]]}, {"mask": "a"}]:
        with pytest.raises(ArgumentError, match=f"^Motion: {next(iter(keywords))} "):
            Motion(**keywords)
    with pytest.raises(InputError, match="Motion: needs a Frame, not int"):
        await (Source([1]) | Motion()).run()
    with pytest.raises(InputError, match=r"put Motion\(\) before it"):
        is_moving(frames_of(1, [])[0])


@pytest.fixture
def decoded(monkeypatch):
    """Every packet that a decoder is given."""
    packets, decode, decode_into = [], Codec.decode, Codec.decode_into

    def counted(codec, packet, label):
        packets.append(packet)
        return decode(codec, packet, label)

    def all_counted(codec, ready, several):
        packets.extend(several)
        return decode_into(codec, ready, several)

    monkeypatch.setattr(Codec, "decode", counted)
    monkeypatch.setattr(Codec, "decode_into", all_counted)
    return packets


def facts(frame):
    return digest(frame), dataclasses.replace(frame.info, arrived=0)


async def idly(path, **way):
    stage = DecodePackets(motion=Motion(hold=0.2), **way)
    async with (Demux(path, name="v") | stage).open() as run:
        frames = [frame async for frame in run]
    assert_balanced(run.stats(), "Demux")
    return frames, run.stats()["DecodePackets"]


@pytest.mark.parametrize(
    "name",
    [
        "no-b.mp4",
        "h264.mkv",
        "open.ts",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("hevc-open.mkv", "hevc-radl.mp4", "vp9.webm")
        ),
    ],
)
def test_idle_decoding_finds_the_same_events_in_fewer_packets(tmp_path, decoded, name):
    path = write_scene(tmp_path / name, 240, [range(53, 66), range(167, 175)], (64, 48))
    everything = anyio.run((Decode(path, name="v") | Motion(hold=0.2)).collect)
    decoded.clear()
    frames, stats = anyio.run(idly, path)
    assert [start for start, _ in events_in(everything)] == [53, 167]
    for (start, end), expected in zip(events_in(frames), events_in(everything), strict=True):
        assert (start, end) == (expected[0], pytest.approx(expected[1], abs=1))
        assert set(range(start, end)) <= {frame.info.index for frame in frames}
    assert list(map(facts, frames)) == [facts(everything[f.info.index]) for f in frames]
    assert [f.info.index for f in frames] == sorted({f.info.index for f in frames})
    assert len(decoded) < 170
    assert (stats.consumed, stats.filtered) == (len(frames), 240 - len(frames))


def test_a_still_scene_costs_its_keyframes_and_its_first_and_last_gop(tmp_path, decoded):
    frames, _ = anyio.run(idly, write_scene(tmp_path / "no-b.mp4", 240, [], (32, 32)))
    assert [f.info.index for f in frames] == [*range(12), *range(12, 228, 12), *range(228, 240)]
    assert len(decoded) == len(frames) + 1


def test_an_event_after_the_last_keyframe_is_found_and_sampling_applies(tmp_path):
    path = write_scene(tmp_path / "no-b.mp4", 60, [range(52, 60)], (32, 32))
    frames, _ = anyio.run(lambda: idly(path, fps=12.5))
    assert [f.info.index for f in frames if is_moving(f)] == [52, 54, 56, 58]


def test_video_with_no_entry_points_is_all_decoded(tmp_path):
    path = write_scene(tmp_path / "refresh.mp4", 40, [])
    assert len(anyio.run(idly, path)[0]) == 40


def test_the_score_is_the_share_of_the_watched_picture_that_has_changed():
    still, changed = np.full((2, 64, 128), 100, np.uint8)
    changed[:32, :32] = 200
    frames = [Frame(y, np.full((32, 128), 128, np.uint8)) for y in (still, still, changed)]
    for mask, share in [(None, 1 / 8), ([[1, 0]], 1 / 4), ([[0, 1]], 0)]:
        scores = [frame.info.values["moving_area"] for frame in marked(frames, mask=mask)]
        assert scores == [0, 0, share]
