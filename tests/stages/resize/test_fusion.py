"""A decoder does the work of the Resize and Format after it. The values must not tell."""

import itertools
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest

from stages import Decode, Format, Frame, FrameBatch, Resize, kernels
from stages.tensors import _fused_format
from stages.transform import _pool
from stages.transform._fusion import Fusion, finished_tensors
from stages.transform._renderer import Renderer
from stages.transform._specs import ResizeSpec, Transform
from streamkit import Buffer, Device, Faults, Filter, Fork, Map, Merge, Source
from streamkit.tensor import Quant
from tests.stages.decode.test_driver import source_of
from tests.support.clips import write_moving
from tests.support.media import ffmpeg, noise_frame
from tests.support.parts import assert_balanced, same, until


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


@pytest.fixture
def buffers(monkeypatch):
    made, make = [], _pool.FrameBuffer
    monkeypatch.setattr(_pool, "FrameBuffer", lambda spec: made.append(spec) or make(spec))
    return made


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("full_chroma", [False, True])
@pytest.mark.sweep
def test_the_values_are_the_same(implementation, changing, fit, full_chroma, buffers):
    resize = Resize(45, 51, batch_size=7, fit=fit, full_chroma=full_chroma)
    apart = anyio.run((Decode(changing) | resize).collect, unfused())
    assert not buffers
    for threads in (1, 3):
        with (Decode(changing) | resize).open_blocking(Device(threads=threads)) as run:
            assert facts(run) == facts(apart)  # these are let go, so their memory is used again
    assert buffers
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
    assert (stats["Resize"].fused, stats["Format"].fused >= batch_size) == (400, True)
    assert "not fused" not in str(stats)


async def test_a_live_source_takes_the_fast_path(clip):
    pipeline = Decode(clip, live=True, loop=True) | Resize(16, 16) | Format()
    async with pipeline.open() as run:
        async for _ in run:
            if run.stats()["Format"].fused:
                break
    assert run.stats()["Resize"].fused == run.stats()["Resize"].consumed > 0


@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_python_for_each_frame_stays_small(long_clip, batch_size):
    """A launch for each frame, or a `Frame` made of each picture, would exceed these counts."""
    calls = itertools.count()

    def count(frame, event, argument):
        if event == "call":
            next(calls)

    prepare = Resize(16, 16, batch_size=batch_size) | Format()
    anyio.run((Decode(long_clip, end=1) | prepare).run)
    threading.setprofile(count)
    sys.setprofile(count)
    try:
        anyio.run((Decode(long_clip) | prepare).run, Device(threads=1))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    if kernels.implementations()["resize"] != "numpy":
        assert next(calls) / 400 < {1: 260, 8: 135}[batch_size]


async def test_small_batches_that_waited_share_a_launch(long_clip, monkeypatch):
    launches, original = [], _fused_format.format_resized
    monkeypatch.setattr(Fusion, "add", lambda *_: None)
    monkeypatch.setattr(
        _fused_format, "format_resized", lambda s, work: launches.append(1) or original(s, work)
    )
    await (Decode(long_clip) | Resize(16, 16) | Format()).run(Device(threads=1))
    assert 0 < len(launches) < 200


async def test_the_statistics_say_what_stood_in_the_way(clip):
    source, resize = Decode(clip), Resize(16, 16, batch_size=4)
    async with Device().queue() as queue:
        cases = [
            (source | Filter(bool) | resize, None, "Resize ('Filter(bool)' comes before it)"),
            (source | Fork(resize, resize), None, "Resize"),
            (source | resize.configure(queue=queue), queue.device, "Resize (it shares a queue)"),
            (source | resize, Device("mlu"), "Resize (the device is simulated)"),
            (source | resize | Map(same) | Format(), None, "Format ('Map(same)' comes before it)"),
            (source | Resize(640, 640, batch_size=2) | Format(), None, "Format (its batches are"),
        ]
        for pipeline, device, expected in cases:
            stats = await pipeline.run(device)
            assert f"not fused: {expected}" in str(stats)
            assert stats[expected.split()[0]].fused == 0


async def test_a_wrong_guess_of_the_batches_changes_no_value(long_clip):
    """Each decoder takes its batches for runs of its own frames, and the merge mixes them."""
    prepare = Resize(16, 16, batch_size=7) | Format()
    sources = Decode(long_clip, name="a"), Decode(long_clip, name="b", start=0.1)

    async def rows(device):
        batches = await (Merge(*sources) | prepare).collect(device)
        return {(r.infos[0].source, r.infos[0].index): r.tobytes() for b in batches for r in b}

    assert await rows(None) == await rows(unfused())


def test_a_batch_of_other_frames_is_not_given_the_finished_tensors():
    renderer = Renderer(Transform(ResizeSpec(8, 8), None))
    first, other, last = (renderer.resize(noise_frame(16, 16, seed)) for seed in range(3))
    last.tensors = [first.info, last.info], np.empty((2, 8, 8, 3), np.float32)
    assert finished_tensors(FrameBatch._of_resized([first, last])) is last.tensors[1]
    for frames in ([other, last], [last], [first, other, last]):
        assert finished_tensors(FrameBatch._of_resized(frames)) is None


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


async def test_a_stalled_consumer_is_given_few_blank_arrays(long_clip):
    async with (Decode(long_clip) | Resize(224, 224) | Format()).open() as run:
        for _ in range(100):
            await anext(run)
        await until(lambda: run.stats()["Format"].blocked > 0.1)
    # The link holds 16 tensors and the consumer one. Nine are blanks, and nine share a launch.
    assert run.stats()["Format"].peak_memory <= 35 * (224 * 224 * 3 * 4)


async def test_the_main_job_launches_no_resize_and_copies_no_plane(clip, monkeypatch):
    for owner, name in [
        ("stages.resize._operator.ResizeOperator", "run"),
        ("stages.items._picture", "interleave_chroma"),
    ]:
        monkeypatch.setattr(f"{owner}.{name}", None)
    monkeypatch.setattr(FrameBatch, "_stacked", None)
    monkeypatch.setattr(Frame, "map_arrays", None)
    batches = await (Decode(clip) | Resize(32, 32, batch_size=8) | Format()).collect()
    assert sum(map(len, batches)) == 90
    with pytest.raises(TypeError, match="not callable"):
        await (Decode(clip) | Map(same) | Resize(32, 32)).run()


async def test_memory_is_used_again_only_when_no_view_of_it_is_left(tmp_path, buffers):
    source = Decode(write_moving(tmp_path / "h264.mp4", frames=1200, size=(32, 32)))
    kept = []
    async with (source | Resize(8, 8)).open(Device(threads=2)) as run:
        async for batch in run:
            if batch.infos[0].index % 100 == 0:
                (frame,) = batch
                kept.append((frame.uv[1:], frame.uv[1:].copy()))
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert len(buffers) < 400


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
    pieces = [piece for batch in batches for piece in (batch[:2], batch[2:], batch[:0])]
    assert expected == {
        (info.source, info.index): y.tobytes() + uv.tobytes()
        for piece in pieces
        for info, y, uv in zip(piece.infos, piece.y, piece.uv, strict=True)
    }
    assert_balanced(run.stats(), ("Decode", "Source"))


async def test_small_pictures_are_resized_several_in_a_call(long_clip, monkeypatch):
    calls, finish = [], Renderer.finish

    def counted(renderer):
        calls.append(len(renderer._unfinished))
        finish(renderer)

    monkeypatch.setattr(Renderer, "finish", counted)
    await (Decode(long_clip) | Resize(16, 16)).run(Device(threads=1))
    assert max(calls) >= (0 if kernels.implementations()["resize"] == "numpy" else 8)
