"""`Demux | DecodePackets` on recordings, against `Decode` and against PyAV itself."""

import copy
import dataclasses
import io
import itertools
import pickle
import random

import anyio
import av
import numpy as np
import pytest

from stages import Decode, DecodeError, DecodePackets, Demux, Format, Resize, TruncatedError
from stages.decode._connections import Connections
from stages.media import _packet_read
from streamkit import (
    ArgumentError,
    Filter,
    Fork,
    InputError,
    Map,
    Merge,
    Source,
    Take,
    UsageError,
    When,
)
from tests.support import oddities
from tests.support.clips import (
    CODINGS,
    Unseekable,
    digest,
    overwrite,
    packet_places,
    read_plainly,
    select,
    write_moving,
)
from tests.support.media import ffmpeg
from tests.support.parts import assert_balanced


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("clips"), {}
    return lambda name: made.get(name) or made.setdefault(name, write_moving(folder / name, 40))


@pytest.fixture(scope="module")
def with_sound(clip, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "sound.mp4"
    sine = ["-f", "lavfi", "-i", "sine=d=1.6"]
    turned = path.with_name("turned.mp4")
    with av.open(str(clip("h264.mp4"))) as old, av.open(str(turned), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.set_display_rotation(90)
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    ffmpeg("-i", turned, *sine, "-c:v", "copy", path)
    return path


def facts(frame):
    return digest(frame), frame.color_matrix, dataclasses.replace(frame.info, arrived=0)


async def outcome(pipeline, stage):
    """Return the frames, the type of the error, and the frames that `stage` counted as failed."""
    frames, error = [], None
    try:
        async with pipeline.open() as run:
            async for frame in run:
                frames.append(facts(frame))
    except DecodeError as caught:
        error = type(caught)
    assert_balanced(run.stats(), ("Decode(", "Demux("))
    return frames, error, run.stats()[stage].failed


def assert_same(path, on_damage=None, **way):
    expected = anyio.run(outcome, Decode(path, name="v", on_damage=on_damage, **way), "Decode(v)")
    decode = DecodePackets(on_damage=on_damage, **way)
    found = anyio.run(outcome, Demux(path, name="v", on_damage=on_damage) | decode, "DecodePackets")
    assert found == expected
    return found


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.sweep
def test_every_coding_gives_what_decode_gives(clip, name):
    frames, error, _ = assert_same(clip(name))
    assert (len(frames), error) == (40, None)
    packets = anyio.run(Demux(clip(name)).collect)
    if not name.endswith((".avi", ".h264", ".mpg")):  # Those do not store each frame's pts.
        assert sorted(packet.time for packet in packets) == [info.time for *_, info in frames]


@pytest.mark.parametrize("name", ["open.mp4", "refresh.mp4"])
@pytest.mark.parametrize(
    "way",
    [
        {"fps": 7},
        {"every": 3, "start": 0.3},
        {"end": 0.5},
        {"times": [0.1, 1.3]},
        {"indices": [2, 13, 39]},
        {"keyframes": True},
        {"deblock": False, "color_matrix": "bt709", "keep_frame": True},
    ],
    ids=str,
)
def test_sampling_and_pixel_options_are_those_of_decode(clip, name, way):
    assert assert_same(clip(name), **way)[0]


@pytest.mark.slow
def test_odd_files_give_what_decode_gives(tmp_path, clip, with_sound):
    trimmed = tmp_path / "trimmed.mp4"
    ffmpeg("-ss", 0.2, "-i", clip("h264.mp4"), "-c", "copy", trimmed)
    late = tmp_path / "late.ts"
    late.write_bytes(clip("open.ts").read_bytes()[188 * 20 :])
    for path in [
        with_sound,
        trimmed,
        late,
        oddities.two_edits(tmp_path, "h264.mp4"),
        oddities.rotated_by_sei(clip("h264.mp4")),
        oddities.new_headers_once(tmp_path, ".mkv", True),
        oddities.hidden_frames(tmp_path, ".ivf"),
    ]:
        assert assert_same(path)[0], path


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
@pytest.mark.parametrize("harm", ["overwrite", "cut"])
def test_damage_is_met_as_decode_meets_it(tmp_path, on_damage, harm):
    path = write_moving(tmp_path / "h264.mp4", 40, movflags="faststart")
    offset, size = packet_places(path)[17]
    if harm == "cut":
        path.write_bytes(path.read_bytes()[: offset + size // 2])
    else:
        overwrite(path, offset, b"\xff" * size)
    frames, error, _ = assert_same(path, on_damage)
    assert 12 <= len(frames) < 40
    raised = TruncatedError if harm == "cut" else DecodeError
    assert error is (raised if on_damage == "raise" else None)


async def test_packets_are_the_stored_ones_and_plain_values(with_sound):
    packets = await Demux(with_sound).collect()
    with av.open(str(with_sound)) as container:
        stored = [(p.stream.type, bytes(p), p.pts, p.dts) for p in container.demux() if p.size]
    assert [(p.kind, p.data, p.pts, p.dts) for p in packets] == stored
    sound = [p for p in packets if p.kind == "audio"]
    assert [p.time for p in sound] == pytest.approx([p.pts / 44100 for p in sound])
    assert [p.number for p in sound] == list(range(len(sound)))
    assert copy.deepcopy(packets) == packets
    assert {p.kind for p in await Demux(with_sound, audio=False).collect()} == {"video"}
    kept = await (Source(pickle.loads(pickle.dumps(packets))) | DecodePackets()).collect()
    assert list(map(facts, kept)) == list(map(facts, await Decode(with_sound).collect()))


async def test_a_muxer_can_be_made_from_packets_alone(with_sound, tmp_path):
    packets = await Demux(with_sound).collect()
    with av.open(str(tmp_path / "copy.mp4"), "w") as container:
        streams = {info.kind: info.add_to(container) for info in packets[0].streams}
        for packet in packets:
            coded = packet.to_av()
            coded.stream = streams[packet.kind]
            container.mux(coded)
    copied, original = [await Decode(p, name="v").collect() for p in (container.name, with_sound)]
    assert list(map(facts, copied)) == list(map(facts, original))
    assert (copied[0].width, copied[0].height) == (64, 96)
    with av.open(container.name) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) >= 1.6 * 44100


async def test_a_change_of_size_gives_a_new_description(tmp_path):
    sizes = [(96, 64), (48, 32)]
    parts = [write_moving(tmp_path / "raw.h264", 12, size).read_bytes() for size in sizes]
    packets = await Demux(b"".join(parts)).collect()
    assert [(p.stream.width, p.stream.height) for p in packets] == [sizes[0]] * 12 + [sizes[1]] * 12
    assert packets[0].stream.extradata != packets[-1].streams[0].extradata
    frames = await (Demux(b"".join(parts)) | DecodePackets()).collect()
    assert list(map(facts, frames)) == list(map(facts, await Decode(b"".join(parts)).collect()))


@pytest.mark.parametrize("suffix", [".flv", ".mp4"])
async def test_new_headers_beside_a_keyframe_give_a_new_description(tmp_path, suffix):
    parts = [write_moving(tmp_path / f"{w}.mp4", 12, (w, 32), coding="no-b.mp4") for w in (64, 32)]
    first, second = [await Demux(part).collect() for part in parts]
    with av.open(str(path := tmp_path / f"both{suffix}"), "w") as container:
        stream = first[0].stream.add_to(container)
        for n, packet in enumerate(first + second):
            new = (("new_extradata", packet.stream.extradata),) * (n == 12)
            coded = dataclasses.replace(packet, pts=512 * n, dts=512 * n, side_data=new).to_av()
            coded.stream = stream
            container.mux(coded)
    found = [(p.stream.width, p.stream.extradata) for p in await Demux(path).collect()]
    assert found == [(p.stream.width, p.stream.extradata) for p in first + second]


async def test_b_frames_keep_their_times_at_an_uneven_rate(tmp_path):
    path = write_moving(tmp_path / "h264.mkv", times=[0, 500, 2500, 2600, 9000])
    assert sorted(packet.time for packet in await Demux(path).collect()) == [0, 0.5, 2.5, 2.6, 9]


async def test_sound_that_outlasts_the_video_is_not_all_read_ahead(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(_packet_read, "_MOST_AHEAD", 8)
    held, hold = [], _packet_read.PacketRead._hold
    monkeypatch.setattr(
        _packet_read.PacketRead,
        "_hold",
        lambda read, p: held.append(len(read._waiting)) or hold(read, p),
    )
    path = tmp_path / "long.mkv"
    ffmpeg(
        "-i", clip("no-b.mp4"), "-f", "lavfi", "-i", "sine=d=9", "-c:v", "copy", "-c:a", "mp2", path
    )
    frames = await (Demux(path) | DecodePackets()).collect()
    assert [frame.info.index for frame in frames] == list(range(40))
    assert (len(held) > 300, max(held)) == (True, 8)


async def test_any_kind_of_source_is_read(clip):
    data = clip("h264.mkv").read_bytes()

    async def upload():
        yield data

    expected = [frame.digest for frame in read_plainly(clip("h264.mkv"))]
    for source in (data, io.BytesIO(data), Unseekable(data), upload()):
        assert list(map(digest, await (Demux(source) | DecodePackets()).collect())) == expected


async def test_after_a_merge_each_source_has_its_own_decoder_and_origin(clip):
    names = ["h264.mp4", "vp9.webm", "hevc-open.ts"]
    ends = []

    class Check(Map):
        async def work(self, context):
            async def check(frame):
                assert context.source == frame.info.source not in ends
                await context.emit(frame)

            async def ended(source, error):
                ends.append(source)

            await context.each(check, source_ended=ended)

    merged = Merge(*(Demux(clip(name), name=name) for name in names))
    async with (merged | DecodePackets(every=2) | Check(print)).open() as run:
        frames = [frame async for frame in run]
    for name in names:
        found = [(f.info.index, digest(f)) for f in frames if f.info.source == name]
        assert found == [(f.index, f.digest) for f in select(read_plainly(clip(name)), every=2)]
    assert sorted(ends) == sorted(names)
    stats = run.stats()["DecodePackets"]
    assert (stats.entered, stats.consumed, stats.filtered) == (120, 60, 60)
    assert_balanced(run.stats(), "Demux")


@pytest.mark.parametrize("name", ["no-b.mp4", "h264.mkv", "open.ts", "hevc-open.mkv"])
@pytest.mark.parametrize("seed", range(2))
def test_packets_that_are_lost_on_the_way_spoil_no_frame(clip, name, seed):
    lost = random.Random(seed).randrange(1, 20)
    pipeline = Demux(clip(name)) | Filter(lambda p: p.number != lost) | DecodePackets()
    frames = anyio.run(pipeline.collect)
    sent = {round(float(f.time), 3): f for f in read_plainly(clip(name))}
    for frame in frames:
        own = sent[round(frame.info.time, 3)]
        assert digest(frame) == own.digest
        assert frame.info.index in (own.index, None)
    assert frames[-1].info.index == 39
    assert len(frames) < 40


async def test_a_following_resize_is_fused(clip):
    prepare = Resize(32, 24, batch_size=8) | Format()
    async with (Demux(clip("h264.mp4")) | DecodePackets() | prepare).open() as run:
        found = np.concatenate([batch.array async for batch in run])
    expected = await (Decode(clip("h264.mp4")) | prepare).collect()
    assert np.array_equal(found, np.concatenate([batch.array for batch in expected]))
    assert run.stats()["Resize"].fused == 40


async def test_a_recording_waits_for_its_consumer_and_stops_cleanly(tmp_path):
    path = write_moving(tmp_path / "no-b.mp4", 1000, (16, 16))
    async with (Demux(path, name="v") | DecodePackets()).open() as run:
        await anext(run)
        await anyio.sleep(0.1)
        assert run.stats()["Demux(v)"].entered < 600
    assert_balanced(run.stats(), "Demux")
    assert len(await (Demux(path) | DecodePackets() | Take(3)).collect()) == 3


async def test_a_source_that_fails_to_decode_can_fail_alone(clip, tmp_path):
    bad = write_moving(tmp_path / "h264.mp4", 40)
    offset, size = packet_places(bad)[5]
    overwrite(bad, offset, b"\xff" * size)
    failures = []
    merged = Merge(Demux(bad, name="bad"), Demux(clip("h264.mp4"), name="good"))
    frames = await (merged | DecodePackets().configure(on_error=failures.append)).collect()
    assert sum(frame.info.source == "good" for frame in frames) == 40
    assert [(each.source, type(each.error)) for each in failures] == [("bad", DecodeError)]


async def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match="DecodePackets: needs packets from Demux, not 1"):
        await (Source([1]) | DecodePackets()).run()
    with pytest.raises(DecodeError, match="no such file"):
        await Demux(tmp_path / "absent.mp4").run()
    for make, message in [
        (lambda: DecodePackets(fps=1, every=2), "^DecodePackets: fps and every"),
        (lambda: DecodePackets(motion=True), "^DecodePackets: motion must be"),
        (lambda: Demux("a.mp4", loop=True), "^Demux: loop needs"),
        (lambda: Demux("a.mp4", backlog_seconds=0), "^Demux: backlog_seconds"),
        (lambda: Demux("a.mp4", backoff=1), "^Demux: backoff"),
        (lambda: Demux(["a.mp4"]), "^Demux: source must .* see Merge"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            make()


async def test_b_frames_do_not_slow_a_live_file(tmp_path, monkeypatch):
    """A packet that seemed late would make the pace start anew from it."""
    options = {"x264-params": "bframes=3:b-adapt=0"}
    path, paced = write_moving(tmp_path / "h264.mp4", frames=17, options=options), []
    monkeypatch.setattr(Connections, "arrive", lambda _, time: paced.append(time))
    times = [packet.time for packet in await Demux(path, live=True).collect()]
    assert times != sorted(times)
    assert paced == sorted(set(itertools.accumulate(times, max)))


async def test_frames_cannot_be_paired_with_packets(tmp_path):
    packets = Demux(write_moving(tmp_path / "h264.mp4", frames=5))
    for stage in (When(bool, DecodePackets()), Fork(DecodePackets(), Map(id))):
        with pytest.raises(UsageError, match="cannot stand in a When or a joined Fork"):
            await (packets | stage).run()
