import random

import pytest
from PIL import Image

from stages import Decode, DecodeError, TruncatedError
from streamkit import Device, Merge
from tests.support.clips import (
    Unseekable,
    digest,
    overwrite,
    packet_places,
    read_plainly,
    remux,
    write_moving,
)
from tests.support.media import ffmpeg
from tests.support.parts import assert_balanced

KEPT = []  # the leak check must pass while the tracebacks are alive


async def outcome(source, threads=2, **keywords):
    """Return the frames, the error, the source's account and the events of damage."""
    frames, error = [], None
    async with Decode(source, name="clip", **keywords).open(Device(threads=threads)) as run:
        try:
            async for frame in run:
                frames.append(frame)
        except DecodeError as caught:
            KEPT.append(error := caught)
        events = [event.message async for event in run.events() if event.kind == "damaged"]
    assert_balanced(run.stats(), "Decode")
    return frames, error, run.stats()["Decode(clip)"], events


def spoiled(tmp_path, name, packet):
    """Return a clip in which one packet cannot be decoded, and the frames as they were."""
    good = write_moving(tmp_path / name, frames=60)
    path = remux(
        good, tmp_path / f"bad{good.suffix}", **{"movflags": "faststart"} if "mp4" in name else {}
    )
    offset, size = packet_places(path)[packet]
    skip = 4 * name.endswith(("mkv", "webm"))  # the block's own header
    overwrite(path, offset + skip, b"\x7f\xff\xff\xff" * min(size // 4, 8))
    return path, [f.digest for f in read_plainly(good)]


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "name", ["no-b.mp4", "h264.mp4", "open.mp4", "one-gop.mp4", "hevc.mp4", "vp9.webm", "av1.mp4"]
)
@pytest.mark.sweep
async def test_a_corrupt_packet_raises_or_is_skipped_and_counted(tmp_path, name, streamed, threads):
    path, good = spoiled(tmp_path, name, 29)

    def source():
        return Unseekable(path.read_bytes()) if streamed else path

    frames, error, account, _ = await outcome(source(), threads)
    assert "cannot decode" in str(error)
    assert "damaged" in str(error)
    assert 22 <= len(frames) <= 33
    assert account.failed == 1
    assert [digest(frame) for frame in frames[:25]] == good[: min(25, len(frames))]
    if name == "no-b.mp4":
        assert [digest(frame) for frame in frames] == good[:29]

    frames, error, account, events = await outcome(source(), threads, on_damage="skip")
    assert (error, len(events)) == (None, 1)
    assert account.failed >= 1
    assert len(frames) + account.failed == 60
    if name != "one-gop.mp4":
        assert [(digest(f), f.info.time) for f in frames[-12:]] == [
            (good[n], n / 25) for n in range(48, 60)
        ]


async def test_damage_that_the_decoder_conceals_is_found_too(tmp_path):
    path = write_moving(tmp_path / "no-b.mp4", frames=40)
    offset, size = packet_places(path)[24]
    overwrite(path, offset + size // 2, bytes(size // 2))
    frames, error, _, _ = await outcome(path)
    assert len(frames) == 24
    assert "at 0.960 s: the frame is damaged" in str(error)
    frames, error, account, _ = await outcome(path, on_damage="skip")
    assert [frame.info.index for frame in frames] == [*range(24), *range(25, 40)]
    assert (error, account.failed) == (None, 1)


async def test_damage_in_what_sampling_passes_over_is_not_met(tmp_path):
    path, good = spoiled(tmp_path, "h264.mp4", 29)
    frames, error, _, _ = await outcome(path, times=[0.2, 2])
    assert ([digest(frame) for frame in frames], error) == ([good[5], good[50]], None)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("whole_packets", [True, False])
@pytest.mark.parametrize(
    "name", ["h264.mp4", "no-b.mp4", "h264.mkv", "h264.avi", "h264.flv", "vp9.webm", "ffv1.mkv"]
)
@pytest.mark.sweep
async def test_a_cut_file_is_reported_after_the_frames_that_it_has(
    tmp_path, name, whole_packets, threads
):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_moving(tmp_path / name, frames=100, **muxer)
    good = [f.digest for f in read_plainly(path, 25)]
    offset, size = packet_places(path)[48]
    data = path.read_bytes()[: offset + (0 if whole_packets else size // 2)]
    for source in (data, Unseekable(data)):
        frames, error, _, _ = await outcome(source, threads)
        assert isinstance(error, TruncatedError), (error, source is data)
        assert "is cut short: it ends " in str(error)
        assert [digest(frame) for frame in frames[:48]] == good[:48]
        assert len(frames) <= 49
    frames, error, _, events = await outcome(data, threads, on_damage="skip")
    assert (error, len(frames) >= 48) == (None, True)
    assert "cut short" in events[-1]
    for way in ({"count": 4}, {"start": 3.5}):
        assert isinstance((await outcome(data, threads, **way))[1], TruncatedError)
    assert (await outcome(data, threads, end=1))[1] is None


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.flv", "a.avi", "a.ts"])
async def test_sound_that_outlasts_the_picture_is_no_cut(tmp_path, name):
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=64x48:d=1", "-f", "lavfi", "-i", "sine=d=6"]
    ffmpeg(*inputs, "-c:v", "libx264", tmp_path / name)
    assert len(await Decode(tmp_path / name).collect()) == 25


async def test_a_gap_in_numbered_images_is_reported(tmp_path):
    for n in (7, 8, 9, 11):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{n}.png")
    frames, error, _, _ = await outcome(tmp_path / "%d.png")
    assert len(frames) == 3
    assert "gap in its numbers, after 3 of the 4 files" in str(error)


async def test_a_damaged_image_names_the_cause(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    overwrite(tmp_path / "a.png", 41, bytes(50))
    _, error, _, _ = await outcome(tmp_path / "a.png")
    assert "it gave no frame: a packet is damaged" in str(error)


@pytest.mark.parametrize(
    "name", ["open.mp4", "h264.ts", "hevc-open.mkv", "mpeg4.avi", "vp8.webm", "wmv.asf"]
)
async def test_seeded_damage_gives_frames_in_order_or_our_own_error(tmp_path, name):
    good, chance = write_moving(tmp_path / name, frames=60).read_bytes(), random.Random(name)
    for _ in range(30):
        data = bytearray(good[: chance.choice([None, chance.randrange(len(good))])])
        for _ in range(chance.choice([1, 3, 20])):
            at = chance.randrange(len(data))
            data[at : at + 8] = chance.randbytes(8)
        way = chance.choice([{}, {}, {"fps": 2}, {"count": 3}, {"start": 1.7}])
        policy = chance.choice(["raise", "skip"])
        frames, *_ = await outcome(data, chance.choice([1, 2, 4]), on_damage=policy, **way)
        times = [frame.info.time for frame in frames]
        assert times == sorted(times)


async def test_many_files_are_read_a_few_at_a_time_and_a_bad_one_fails_alone(tmp_path):
    clip = write_moving(tmp_path / "h264.mp4", frames=30)
    paths = [tmp_path / f"{n}.mp4" for n in range(12)]
    for path in paths:
        path.write_bytes(clip.read_bytes())
    paths[3].write_text("junk" * 99)
    paths[7].unlink()
    failures = []
    many = Merge(
        *(Decode(path, every=3) for path in paths), concurrency=3, on_error=failures.append
    )
    async with many.open() as run:
        sources = [frame.info.source async for frame in run]
        steps = [
            {"source_started": 1, "source_ended": -1}.get(e.kind, 0) async for e in run.events()
        ]
    assert sorted(failure.source for failure in failures) == [str(paths[3]), str(paths[7])]
    assert sorted(sources) == sorted([str(p) for p in paths if p.stem not in "37"] * 10)
    assert max(sum(steps[:n]) for n in range(len(steps))) == 3
