"""A decoder does the work of the Resize after it, on runs of frames. The values must not tell."""

import contextlib
import itertools
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest

from stages import Decode, Format, Frame, FrameBatch, Resize, VideoReader, kernels
from stages.kernels._library import Native
from stages.media.codec import _frames
from stages.transform._renderer import RunJoiner, _CompiledResize
from streamkit import Buffer, Device, Faults, Filter, Fork, InputError, Map, Merge, Source
from streamkit.tensor import Quant
from tests.stages.decode.test_driver import source_of
from tests.support.clips import write_moving
from tests.support.media import ffmpeg, noise_frame
from tests.support.parts import Boom, assert_balanced, same, until


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "open.mp4", frames=90)


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clips") / "h264.mp4"
    return write_moving(path, frames=400, size=(32, 32), movflags="faststart")


def unfused():
    """A device that can inject faults is simulated, so each stage launches its own kernel."""
    return Device(faults=Faults())


@pytest.fixture(scope="module")
def changing(tmp_path_factory):
    """Its size, pixel format, range and aspect change, and change back."""
    parts = [
        "-s 64x48",
        "-s 33x77 -pix_fmt yuv444p",
        "-s 64x48 -pix_fmt yuvj420p",
        "-s 64x48 -aspect 3",
        "-s 64x48",
    ]
    source = ["-f", "lavfi", "-i", "testsrc2=d=1.2"]
    return b"".join(ffmpeg(*source, *part.split(), "-g", 10, "-f", "h264", "-") for part in parts)


def facts(batches):
    return [
        (b.y.tobytes(), b.uv.tobytes(), b.color_ranges, [(i.index, i.geometry) for i in b.infos])
        for b in batches
    ]


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("full_chroma", [False, True])
@pytest.mark.sweep
def test_the_values_are_the_same(implementation, changing, fit, full_chroma):
    resize = Resize(45, 51, batch_size=7, fit=fit, full_chroma=full_chroma)
    apart = anyio.run((Decode(changing) | resize).collect, unfused())
    for threads in (1, 3):
        with (Decode(changing) | resize).open_blocking(Device(threads=threads)) as run:
            assert facts(run) == facts(apart)
        assert run.stats()["Resize"].fused == 150
    assert facts(anyio.run((Decode(changing) | Map(same) | resize).collect)) == facts(apart)


FORMATS = {
    "float32": Format(layout="nchw", mean=0.4, std=0.2),
    "float16": Format(dtype="float16"),
    "uint8": Format(dtype="uint8", color="bgr"),
    "padded int8": Format(quant=Quant.symmetric("int8", 0.01), mean=0.5, align=4, layout="nchw"),
    "gray": Format(color="gray"),
}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    "resize",
    [
        Resize(40, 24),
        Resize(64, 58, fit="letterbox", batch_size=3),
        Resize(45, 51, fit="letterbox", full_chroma=True),
        Resize(77, 34, fit="letterbox", batch_size=2),
        Resize(shortest_edge=33, batch_size=4),
    ],
    ids=["stretch", "odd bars", "full chroma", "side bars", "following"],
)
@pytest.mark.sweep
def test_the_tensors_are_the_same(implementation, changing, resize, format_name):
    def tensors(source, device):
        batches = anyio.run((source | resize | FORMATS[format_name]).collect, device)
        return [(b.tobytes(), b.shape, [(i.index, i.geometry) for i in b.infos]) for b in batches]

    source = Decode(changing, every=3)
    expected = tensors(source, unfused())
    assert tensors(source, Device(threads=2)) == expected
    assert tensors(source | Map(same), None) == expected


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("kind", ["path", "bytes", "file", "upload", "url", "kept", "policies"])
async def test_every_source_takes_the_fast_path(long_clip, kind, batch_size):
    prepare = Resize(16, 16, batch_size=batch_size) | Format()
    if kind == "policies":
        prepare = prepare.configure(on_error="skip", retries=1, timeout=60)
    with source_of({"kept": "path", "policies": "path"}.get(kind, kind), long_clip) as source:
        pipeline = Decode(source, keep_frame=kind == "kept") | prepare
        async with pipeline.open(Device(threads=1)) as run:
            infos = [info async for batch in run for info in batch.infos]
    assert [info.index for info in infos] == list(range(400))
    assert (infos[-1].frame is not None) == (kind == "kept")
    stats = run.stats()
    assert stats["Resize"].fused == 400
    assert "not fused" not in str(stats)


async def test_a_live_source_takes_the_fast_path(clip):
    pipeline = Decode(clip, live=True, loop=True) | Resize(16, 16) | Format()
    async with pipeline.open() as run:
        await anext(run)
    assert run.stats()["Resize"].fused == run.stats()["Resize"].consumed > 0


def in_batches(size):
    pipeline = Resize(16, 16, batch_size=size) | Format()
    return lambda clip: anyio.run((Decode(clip) | pipeline).run)


def as_a_slice(clip):
    with VideoReader(clip, transform=Resize(16, 16)) as video:
        return video[:]


@pytest.mark.skipif(kernels.implementations()["resize"] == "numpy", reason="needs the C kernels")
@pytest.mark.parametrize(
    ("read", "most"),
    [(in_batches(8), 46), (in_batches(1), 140), (as_a_slice, 26)],
    ids=["batches of 8", "batches of 1", "a slice"],
)
def test_the_python_for_each_frame_stays_small(tmp_path, read, most):
    """A launch for each frame, or a `Frame` or an info for each picture, exceeds these counts."""
    clip, calls = tmp_path / "tiny.mp4", itertools.count()
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=32x32", "-frames:v", 3000, "-g", 60, clip)

    def count(frame, event, argument):
        if event == "call":
            next(calls)

    read(clip)
    threading.setprofile(count)
    sys.setprofile(count)
    try:
        read(clip)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert next(calls) / 3000 < most


@pytest.fixture
def kernel_calls(monkeypatch):
    """The structures in each call of a C kernel, by the operation."""
    if kernels.implementations()["resize"] == "numpy":
        pytest.skip("needs the C kernels")
    calls, run = {"resize": [], "format": []}, Native.run

    def counted(kernel, table, rows):
        calls[kernel._symbol.split("_")[1]].append(rows)
        run(kernel, table, rows)

    monkeypatch.setattr(Native, "run", counted)
    return calls


@pytest.fixture
def by_pyav(monkeypatch):
    """Decoders make runs, as they do where direct decoding cannot serve."""
    monkeypatch.setattr(_frames, "direct_decoding", lambda: None)


@pytest.mark.usefixtures("by_pyav")
async def test_small_pictures_share_their_calls_of_the_kernels(long_clip, kernel_calls):
    await (Decode(long_clip) | Resize(16, 16) | Format()).run(Device(threads=1))
    assert (sum(kernel_calls["resize"]), sum(kernel_calls["format"])) == (2 * 400, 400)
    assert max(map(len, kernel_calls.values())) < 400 / 8


@pytest.fixture(scope="module")
def wide_clip(tmp_path_factory):
    """A decoder's run holds seven of these pictures."""
    path = tmp_path_factory.mktemp("clips") / "h264.mp4"
    options = {"preset": "ultrafast", "x264-params": "keyint=100:scenecut=0"}
    return write_moving(path, frames=100, size=(640, 360), options=options)


@pytest.fixture
def runs_made(monkeypatch):
    """The resized runs that the decoders pass on."""
    runs, take = [], RunJoiner.take
    monkeypatch.setattr(RunJoiner, "take", lambda joiner: runs.append(take(joiner)) or runs[-1])
    return runs


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
async def test_short_runs_are_joined_after_the_first_batch(wide_clip, runs_made, fit):
    pipeline = Decode(wide_clip) | Resize(40, 40, batch_size=8, fit=fit, bar_color=(9, 90, 200))
    assert facts(await pipeline.collect(Device(threads=1))) == facts(
        await pipeline.collect(unfused())
    )
    lengths = list(map(len, runs_made))
    assert (lengths[0] <= 8, len(lengths) <= 5, sum(lengths)) == (True, True, 100)


async def test_runs_are_joined_only_while_their_pictures_are_alike(tmp_path):
    """Pictures that are all keyframes share a task. These have one stride, and come in threes."""
    heights, stream, path = [48, 32] * 10, tmp_path / "parts.mjpeg", tmp_path / "parts.mkv"
    source = "-f", "lavfi", "-i", "testsrc2", "-frames:v", 3
    parts = {
        height: ffmpeg(*source, "-s", f"64x{height}", "-f", "mjpeg", "-") for height in (48, 32)
    }
    stream.write_bytes(b"".join(map(parts.get, heights)))
    ffmpeg("-i", stream, "-c", "copy", path)
    frames = await Decode(path).collect(Device(threads=1))
    assert [frame.y.shape[0] for frame in frames] == [each for each in heights for _ in range(3)]
    resize = Resize(20, 20, fit="letterbox")
    expected = await (Source(frames) | resize).collect(unfused())
    assert facts(await (Decode(path) | resize).collect(Device(threads=1))) == facts(expected)


async def test_a_frame_that_is_far_from_the_next_neither_waits_for_it_nor_keeps_its_room(
    wide_clip, runs_made
):
    await (Decode(wide_clip, every=15) | Resize(40, 40)).run(Device(threads=1))
    blocks = [run.stack.planes[0] for run in runs_made]
    assert list(map(len, blocks)) == [1] * 7
    assert max(len(y if y.base is None else y.base) for y in blocks) <= 2


@pytest.mark.usefixtures("by_pyav")
@pytest.mark.parametrize("error", [InputError, Boom])
async def test_the_frames_that_were_being_joined_come_before_an_error(
    wide_clip, monkeypatch, error
):
    def failing(compiled, run, *place):
        if any(info.index == 30 for info in run.infos):
            raise error("unlucky")
        fill(compiled, run, *place)

    fill, indices = _CompiledResize.fill, []
    monkeypatch.setattr(_CompiledResize, "fill", failing)
    with contextlib.suppress(Boom):
        async with (Decode(wide_clip) | Resize(40, 40)).open(Device(threads=1)) as run:
            async for batch in run:
                indices.append(batch.infos[0].index)
    # A run that the decoder cannot resize is left to the stage, which here has no trouble with it.
    assert indices == list(range(len(indices)))
    assert len(indices) == 100 if error is InputError else 30 - 7 < len(indices) <= 30


async def test_a_batch_of_two_sources_runs_keeps_each_ones_placement(long_clip, clip):
    """The letterbox's edges are odd for one shape alone, and `Format` treats those apart."""
    prepare = Resize(34, 34, batch_size=500, fit="letterbox")
    resized = [(await (Decode(path) | prepare).collect())[0] for path in (long_clip, clip)]
    mixed = FrameBatch._of_runs([each._runs()[0][:2] for each in resized], "4:2:0")
    assert mixed.y.shape == (4, 34, 34)  # This puts them into one array.
    (together,) = await (Source([mixed]) | Format()).collect()
    apart = await (Source([each[:2] for each in resized]) | Format()).collect()
    assert np.array_equal(together, np.concatenate(apart))


async def test_a_bad_batch_that_shares_a_launch_fails_in_its_own_place():
    good = await (Source([noise_frame(16, 16, n) for n in range(5)]) | Resize(8, 8)).collect()
    bad, failures = good[2].map_arrays(lambda plane: plane.astype(np.float32)), []
    source = Source([*good[:2], bad, *good[3:]])
    kept = await (source | Format().configure(on_error=failures.append)).collect()
    assert [failure.item for failure in failures] == [bad]
    expected = await (Source(good[:2] + good[3:]) | Format()).collect(unfused())
    assert np.array_equal(np.concatenate(kept), np.concatenate(expected))


async def test_a_failed_batch_of_runs_is_tried_again_frame_by_frame(clip, monkeypatch):
    def refusing(runs, subsampling):
        if any(info.index == 13 for run in runs for info in run.infos):
            raise InputError("unlucky")
        return of_runs(runs, subsampling)

    of_runs = FrameBatch._of_runs
    monkeypatch.setattr(FrameBatch, "_of_runs", refusing)
    async with (Decode(clip) | Resize(8, 8, batch_size=8).configure(on_error="skip")).open() as run:
        indices = [info.index async for batch in run for info in batch.infos]
    assert (indices, run.stats()["Resize"].failed) == ([n for n in range(90) if n != 13], 1)


async def test_a_buffer_holds_and_drops_single_frames_of_a_run(long_clip):
    pipeline = Decode(long_clip, name="a") | Buffer(3, overflow="drop_oldest") | Resize(8, 8)
    async with pipeline.open() as run:
        await until(lambda: run.stats()["Buffer"].entered == 400)
        indices = [batch.infos[0].index async for batch in run]
    assert run.stats()["Resize"].peak_queue_depth == 3
    assert (indices[-3:], run.stats()["Resize"].fused) == ([397, 398, 399], len(indices))
    assert run.stats()["Buffer"].dropped == 400 - len(indices) > 300


async def test_a_run_does_not_hold_up_a_camera_that_it_is_merged_with(long_clip, clip):
    sources = Merge(Decode(clip, live=True, loop=True), Decode(long_clip))
    async with (sources | Resize(8, 8)).open() as run:
        while run.stats()["Resize"].entered < 100 or not run.stats()[f"Decode({clip})"].emitted:
            await anext(run)
        for _ in range(100):
            await anext(run)
        assert run.stats()["Resize"].queue_depth <= 1


async def test_the_statistics_say_what_stood_in_the_way(clip):
    source, resize = Decode(clip), Resize(16, 16, batch_size=4)
    async with Device().queue() as queue:
        cases = [
            (source | Filter(bool) | resize, None, "Resize ('Filter(bool)' comes before it)"),
            (source | Fork(resize, resize), None, "Resize"),
            (source | resize.configure(queue=queue), queue.device, "Resize (it shares a queue)"),
            (source | resize, Device("mlu"), "Resize (the device is simulated)"),
        ]
        for pipeline, device, expected in cases:
            stats = await pipeline.run(device)
            assert f"not fused: {expected}" in str(stats)
            assert stats[expected.split()[0]].fused == 0


async def test_batches_of_the_runs_of_two_sources_have_the_same_values(long_clip):
    prepare = Resize(16, 16, batch_size=7) | Format()
    sources = Decode(long_clip, name="a"), Decode(long_clip, name="b", start=0.1)

    async def rows(device):
        batches = await (Merge(*sources) | prepare).collect(device)
        return {(r.infos[0].source, r.infos[0].index): r.tobytes() for b in batches for r in b}

    assert await rows(None) == await rows(unfused())


async def test_without_fusion_frames_are_resized_while_their_batch_fills():
    alive, most = weakref.WeakValueDictionary(), 0

    async def frames():
        nonlocal most
        first = noise_frame(1280, 720)
        for n in range(40):
            frame = Frame(first.y.copy(), first.uv)
            alive[n], most = frame.y, max(most, len(alive))
            yield frame

    (batch,) = await (Source(frames()) | Resize(16, 16, batch_size=40)).collect()
    assert (len(batch), most < 12) == (40, True)
    batch.y[:] = 0  # The result is its holder's, as it is without fusion.


async def test_a_stalled_consumer_is_given_few_tensors(long_clip):
    async with (Decode(long_clip) | Resize(224, 224) | Format()).open() as run:
        for _ in range(100):
            await anext(run)
        await until(lambda: run.stats()["Format"].blocked > 0.1)
    # The link holds five tensors and the consumer one, and sixteen share a launch.
    assert run.stats()["Format"].peak_memory <= 22 * (224 * 224 * 3 * 4)


async def test_the_main_job_launches_no_resize_and_copies_no_plane(clip, monkeypatch):
    for owner, name in [
        ("stages.resize._operator.ResizeOperator", "run"),
        ("stages.items._picture", "interleave_chroma"),
    ]:
        monkeypatch.setattr(f"{owner}.{name}", None)
    monkeypatch.setattr(FrameBatch, "_narrow", None)
    monkeypatch.setattr(Frame, "map_arrays", None)
    batches = await (Decode(clip) | Resize(32, 32, batch_size=8) | Format()).collect()
    assert sum(map(len, batches)) == 90
    with pytest.raises(TypeError, match="not callable"):
        await (Decode(clip) | Map(same) | Resize(32, 32)).run()


async def test_a_kept_frame_keeps_its_pixels_and_little_memory(tmp_path):
    source = Decode(write_moving(tmp_path / "h264.mp4", frames=600, size=(48, 48)))
    kept = []
    async with (source | Resize(400, 400)).open(Device(threads=2)) as run:
        async for batch in run:
            if batch.infos[0].index % 100 == 0:
                (frame,) = batch
                kept.append((frame.uv[1:], frame.uv[1:].copy()))
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert max(view.base.nbytes for view, _ in kept) < 1_000_000


async def test_a_batch_may_mix_such_frames_with_others_and_be_cut_and_forked(clip):
    resize, other = Resize(20, 20, batch_size=64), Source([noise_frame(50, 50)] * 3)
    expected = {
        (frame.info.source, frame.info.index): frame.y.tobytes() + frame.uv.tobytes()
        for batch in await (Merge(Decode(clip), other) | Map(same) | resize).collect()
        for frame in batch
    }
    async with (
        Merge(Decode(clip), other) | Buffer(4) | resize | Fork(Buffer(1), Format())
    ).open() as run:
        batches = [batch async for batch, _ in run]
    cuts = slice(2), slice(2, None), slice(0), slice(None, None, -3), slice(1, 60, 7)
    pieces = [batch[cut] for batch in batches for cut in cuts]
    assert set(expected.items()) == {
        ((info.source, info.index), y.tobytes() + uv.tobytes())
        for piece in pieces
        for info, y, uv in zip(piece.infos, piece.y, piece.uv, strict=True)
    }
    assert_balanced(run.stats(), ("Decode", "Source"))
