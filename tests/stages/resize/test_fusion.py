"""A decoder does the work of the Resize after it. Nothing but the speed may tell."""

import anyio
import numpy as np
import pytest

from stages import Decode, Format, Frame, FrameBatch, Resize
from stages.transform import _pool
from streamkit import Buffer, Device, Fork, Map, Merge, Producer, Source
from tests.support.clips import write_moving
from tests.support.media import ffmpeg, noise_frame
from tests.support.parts import assert_balanced, same


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "open.mp4", frames=90)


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
def test_the_values_are_the_same(implementation, changing, fit, full_chroma, buffers):
    resize = Resize(45, 51, batch_size=7, fit=fit, full_chroma=full_chroma)
    apart = anyio.run((Decode(changing) | Map(same) | resize).collect)
    assert not buffers
    for threads in (1, 3):
        with (Decode(changing) | resize).open_blocking(Device(threads=threads)) as run:
            assert facts(run) == facts(apart)  # these are let go, so their memory is used again
    assert buffers
    ours, theirs = (
        anyio.run((source | resize | Format()).collect)
        for source in (Decode(changing), Decode(changing) | Map(same))
    )
    assert all(np.array_equal(a.array, b.array) for a, b in zip(ours, theirs, strict=True))


async def test_the_main_job_launches_no_resize_and_copies_no_plane(clip, monkeypatch):
    for owner, name in [
        ("stages.resize._operator.ResizeOperator", "run"),
        ("stages.items._frame", "interleave_chroma"),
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


async def test_the_next_stage_is_known_only_where_nobody_else_could_tell():
    class Asking(Producer):
        async def work(self, context):
            seen.append(context.next_stage)

    stage = Map(same).configure(name="named")
    cases = [
        (Asking() | stage, None, stage),
        (Merge(Asking(), Source([])) | Buffer(1) | stage, None, stage),
        (Asking(), None, None),
        (Asking() | Fork(stage, stage), None, None),
        (Asking() | stage.configure(on_error="skip"), None, None),
        (Asking() | stage, Device("mlu"), None),
    ]
    for pipeline, device, expected in cases:
        seen = []
        await pipeline.run(device)
        assert seen == [expected]
