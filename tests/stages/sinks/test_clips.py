"""`ClipSink`: which packets a trigger saves, and how much it keeps meanwhile."""

import random
from dataclasses import replace

import anyio
import pytest

from stages import ClipSink, DecodePackets, Demux, FrameInfo
from stages.sinks import _clip_cutter
from streamkit import ArgumentError, Inlet, Merge, Source, Tee
from tests.stages.sinks.recordings import (
    checksums,
    data_of,
    files_in,
    later,
    sample,
    shown,
    stored,
    write_video,
)
from tests.support.parts import then_silent, until


@pytest.fixture(scope="module")
def packets():
    return list(sample(20, sound=None))


def at(time, source="door"):
    return FrameInfo(source=source, time=time, width=1, height=1)


class Player:
    """Plays packets into a running sink, whose clock follows their times as a camera's would."""

    def __init__(self, monkeypatch, folder, **keywords):
        self.now, self.saved, self.events = 0.0, [], []
        self.sink = ClipSink(folder, on_saved=self.saved.append, **keywords)
        monkeypatch.setattr(_clip_cutter, "monotonic", lambda: self.now)
        add = _clip_cutter.ClipCutter.add

        def add_and_note(cutter, entry):
            self.now = max(self.now, entry.packet.time)
            add(cutter, entry)
            self.added += 1

        monkeypatch.setattr(_clip_cutter.ClipCutter, "add", add_and_note)
        self.added = self.sent = 0

    async def send(self, run, packets):
        for packet in packets:
            await run.send(packet)
        self.sent += len(packets)
        await until(lambda: self.added == self.sent)

    async def play(self, packets, triggers):
        """`triggers` has the frames' times, by the number of packets that precede each trigger."""
        async with (Inlet() | self.sink).open() as run:
            await until(lambda: self.sink.trigger(at(0, "elsewhere")))
            start = 0
            for stop, times in sorted(triggers.items()):
                await self.send(run, packets[start:stop])
                start = stop
                assert all(self.sink.trigger(at(time)) for time in times)
            await self.send(run, packets[start:])
            self.saved_before_the_end = len(self.saved)
            await run.drain()
            self.events = [event async for event in run.events()]
        return run.stats()["ClipSink"]

    def spans(self):
        return [(round(r.time, 1), round(r.time + r.duration, 1)) for r in self.saved]


@pytest.fixture
def player(monkeypatch, tmp_path):
    return lambda **keywords: Player(
        monkeypatch, tmp_path, **{"before": 2, "after": 1, "lag": 2} | keywords
    )


async def test_a_clip_runs_from_the_keyframe_before_to_the_frame_after(player, packets, tmp_path):
    play = player()
    stats = await play.play(packets, {65: [5.6]})
    assert (play.spans(), play.saved_before_the_end) == ([(3, 6.7)], 1)
    (file,) = files_in(tmp_path)
    assert file == play.saved[0].path == tmp_path / "door" / "2026-03-01T12-00-03.000Z.clip.mp4"
    assert stored([file]) == data_of(packets[30:67])
    assert [time for time, _ in shown(file)] == [n / 10 for n in range(37)]
    assert (stats.consumed, stats.filtered) == (37, 163)
    assert [e.message for e in play.events if e.kind == "clip_saved"] == [str(file)]


@pytest.mark.parametrize(
    ("triggers", "spans"),
    [
        ({50: [5], 60: [6], 70: [7]}, [(3, 8.1)]),
        ({50: [5], 95: [8]}, [(3, 9.1)]),
        ({50: [5], 90: [9]}, [(3, 6.1), (7, 10.1)]),
        ({80: [8], 85: [6.9]}, [(4, 9.1)]),
        ({50: [5, 11, 8]}, [(3, 12.1)]),
        ({0: [0.5]}, [(0, 1.7)]),
        ({200: [19.9]}, [(17, 20)]),
        ({}, []),
    ],
    ids=[
        "overlap",
        "late overlap",
        "apart",
        "earlier",
        "ahead",
        "at the start",
        "at the end",
        "none",
    ],
)
async def test_triggers_make_one_clip_if_they_overlap(player, packets, tmp_path, triggers, spans):
    play = player()
    stats = await play.play(packets, triggers)
    assert play.spans() == spans
    assert files_in(tmp_path) == [recording.path for recording in play.saved]
    assert stats.consumed == round(10 * sum(end - start for start, end in spans))
    assert stats.consumed + stats.filtered == 200


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(8))
async def test_random_triggers_within_the_lag_give_the_union_of_their_times(player, packets, seed):
    chance = random.Random(seed)
    before, after = chance.choice([0, 0.7, 2]), chance.choice([0, 0.4, 1.5])
    frames = sorted(chance.sample(range(200), 6))
    comes = sorted(min(200, n + chance.randrange(1, 17)) for n in frames)
    triggers = {}
    for frame, position in zip(frames, comes, strict=True):
        triggers.setdefault(position, []).append(frame / 10)
    play = player(before=before, after=after)
    stats = await play.play(packets, triggers)
    wanted = []
    for frame in frames:
        start, end = frame - round(10 * before), frame + round(10 * after)
        wanted += [[start, end]] if not wanted or start > wanted[-1][1] else []
        wanted[-1][1] = end
    assert len(play.saved) == len(wanted)
    for recording, (start, end) in zip(play.saved, wanted, strict=True):
        first, count = max(0, start) // 10 * 10, len(shown(recording.path))
        assert stored([recording.path]) == data_of(packets[first : first + count])
        assert min(end, 199) < first + count <= end + 3  # B-frames can need two frames more.
    assert stats.consumed + stats.filtered == 200


@pytest.mark.parametrize(("ring_bytes", "most"), [(64 << 20, 52), (25 * 10_400, 25), (1, 0)])
async def test_the_ring_is_bounded_by_seconds_and_by_bytes(player, packets, ring_bytes, most):
    play, held = player(ring_bytes=ring_bytes), []
    large = [replace(packet, data=packet.data.ljust(10_000, b"\0")) for packet in packets]
    async with (Inlet() | play.sink).open() as run:
        for start in range(0, 200, 9):
            await play.send(run, large[start : start + 9])
            await until(lambda: play.sent - run.stats()["ClipSink"].filtered <= most)
            held.append(play.sent - run.stats()["ClipSink"].filtered)
    assert max(held) >= most - 5


async def test_a_clip_may_be_longer_than_the_ring(player, packets):
    play = player(before=0, after=8, ring_bytes=1)
    stats = await play.play(packets, {25: [3]})
    assert play.spans() == [(3, 11.1)]
    assert (stats.consumed, stats.filtered) == (81, 119)


async def test_an_endless_event_goes_on_in_new_files(player, packets):
    play = player(max_seconds=8)
    await play.play(packets, {10 * n + 1: [n] for n in range(20)})
    assert play.spans() == [(0, 8), (8, 16), (16, 20)]
    assert stored(recording.path for recording in play.saved) == data_of(packets)


async def test_a_trigger_that_is_too_late_saves_what_is_left_and_says_so(player, packets, caplog):
    play = player()
    await play.play(packets, {150: [2, 11]})
    assert play.spans() == [(11, 12.1)]
    assert [event.kind for event in play.events].count("clip_incomplete") == 2
    assert "should start at 9.0 s, but the ring starts at 11.0 s; raise lag" in caplog.text


async def test_a_clip_goes_on_across_a_reconnection(player, packets):
    given = packets[:35] + later(packets[40:], 1, connection=1)
    play = player(after=4)
    await play.play(given, {30: [2]})
    (recording,) = play.saved
    times = [time for time, _ in shown(recording.path)]
    assert times == sorted(round(p.time, 3) for p in given[:46])
    assert times[-1] == 6


async def test_a_clip_goes_on_in_a_second_file_at_a_change_of_size(player, packets):
    larger = later(sample(4, "96x64", None), 4)
    play = player(after=3)
    await play.play(packets[:40] + larger, {35: [3]})
    assert play.spans() == [(1, 4), (4, 6.1)]
    assert stored(r.path for r in play.saved) == data_of(packets[10:40] + larger[:21])
    assert len(shown(play.saved[1].path)[0][1]) == 96 * 64 * 3 // 2


async def test_a_camera_that_goes_silent_still_has_its_clip_saved(player, packets):
    live = [replace(p, _opening=replace(p._opening, is_live=True)) for p in packets]
    play = player(after=5)
    async with (Inlet() | play.sink).open() as run:
        await play.send(run, live[:44])
        assert play.sink.trigger("door")
        await until(lambda: run.stats()["ClipSink"].consumed == 20)
        play.now += 60
        await until(lambda: play.saved)
        assert play.spans() == [(2, 4.4)]
        await play.send(run, live[44:])  # It was only held up, so the rest is still wanted.
        await run.drain()
    assert play.spans() == [(2, 4.4), (4, 9.4)]


async def test_the_app_triggers_one_of_several_sources_by_name_from_a_thread(tmp_path):
    door = list(sample())
    yard = later(sample(4, "96x64", None), 0, source="yard")
    sink = ClipSink(tmp_path, before=1.5)
    assert not sink.trigger(door[0])
    cameras = Merge(Source(then_silent(door)), Source(then_silent(yard)))
    async with (cameras | sink.configure(name="clips")).open() as run:
        await until(
            lambda: (
                sink._runs
                and [round(c.newest, 1) for c in list(sink._runs[0].writers.values())] == [3.9] * 2
            )
        )
        assert not sink.trigger("garage")
        assert await anyio.to_thread.run_sync(sink.trigger, "door")
        await until(lambda: run.stats()["clips"].consumed)
        # The newest frame's B-frames follow it, and merely leaving would discard them.
        await until(lambda: run.stats()["clips"].entered == len(door) + len(yard))
        await run.drain()
    (file,) = files_in(tmp_path)
    start = next(n for n, p in enumerate(door) if p.kind == "video" and p.time == 2)
    assert stored([file]) == data_of(door[start:])
    sounds = [packet.data for packet in door if packet.kind == "audio" and packet.time > 1.75]
    assert stored([file], "audio")[:12] == sounds[:12]  # A decoder needs one before the first.
    assert not sink.trigger("door")


async def test_a_full_disk_costs_a_clip_and_not_the_next(player, packets, disk):
    play = player()
    async with (Inlet() | play.sink).open() as run:
        for half, disk.is_full in ((packets[:100], True), (packets[100:], False)):
            await play.send(run, half[:50])
            play.sink.trigger(at(half[40].time))
            await play.send(run, half[50:])
        await run.drain()
    stats = run.stats()["ClipSink"]
    assert (play.spans(), stats.consumed, stats.dropped) == ([(12, 15.1)], 31, 31)


async def test_old_clips_are_deleted_by_total_size(player, packets, tmp_path):
    play = player(before=0, after=0.9, max_bytes=len(b"".join(data_of(packets[:30]))))
    await play.play(packets, {10 * n + 1: [n] for n in range(0, 20, 2)})
    files = files_in(tmp_path)
    assert 0 < len(files) < 4
    assert files == [recording.path for recording in play.saved][10 - len(files) :]


async def test_a_later_stage_triggers_clips_up_to_the_last_frame_of_a_file(tmp_path):

    video, clips = (
        write_video(tmp_path / "in.mp4", 6),
        ClipSink(tmp_path / "out", before=1, after=1),
    )
    async with (Demux(video, name="door") | Tee(clips) | DecodePackets()).open() as run:
        async for frame in run:
            if frame.info.index in (10, 59):
                assert clips.trigger(frame)
    whole = checksums(video)
    assert [checksums(file) for file in files_in(tmp_path / "out")] == [whole[:21], whole[40:]]


def test_what_it_refuses(tmp_path):
    for keywords in ({"before": -1}, {"after": None}, {"lag": float("inf")}, {"ring_bytes": 0}):
        with pytest.raises(ArgumentError, match=f"ClipSink: {next(iter(keywords))} must"):
            ClipSink(tmp_path, **keywords)
    for wrong in (None, 3, at(float("nan"))):
        with pytest.raises(ArgumentError, match="trigger takes a frame"):
            ClipSink(tmp_path).trigger(wrong)
