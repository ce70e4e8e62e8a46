import dataclasses

import anyio
import numpy as np
import pytest

from stages import Decode, Format, FrameInfo, Geometry, Resize
from streamkit import ArgumentError, Device, InputError, Source, Unbatch
from tests.support import reference
from tests.support.clocks import virtual
from tests.support.media import flat_frame, noise_frame, write_clip
from tests.support.parts import ticking
from tests.support.reference import largest_error


async def test_a_batch_mixes_sizes_and_tags_and_the_last_is_short():
    frames = [
        noise_frame(64, 48, 1),
        noise_frame(33, 97, 2, color_matrix="bt709"),
        noise_frame(10, 10, 3, color_range="full"),
    ] * 3
    batches = await (Source(frames) | Resize(21, 15, batch_size=4)).collect()
    assert [(len(b), b.y.shape, b.uv.shape) for b in batches] == [
        (n, (n, 15, 21), (n, 8, 22)) for n in (4, 4, 1)
    ]
    assert batches[0].subsampling == "4:2:0"
    for frame, small in zip(frames, (f for batch in batches for f in batch), strict=True):
        y, uv = reference.resize(frame.y, frame.uv, 21, 15)
        assert max(largest_error(small.y, y), largest_error(small.uv, uv)) < 1
        assert (small.color_matrix, small.color_range) == (frame.color_matrix, frame.color_range)
        assert (small.info.width, small.info.height) == (frame.width, frame.height)


async def test_values_depend_on_neither_batch_size_nor_threads_nor_earlier_frames():
    frames = [noise_frame(40 + n, 90 - 7 * n, n) for n in range(11)]

    async def values(frames, batch_size, threads):
        stages = Resize(32, 32, batch_size=batch_size, fit="letterbox") | Format(align=4)
        batches = await (Source(frames) | stages).collect(Device(threads=threads))
        return np.concatenate([batch.array for batch in batches])

    expected = await values(frames, 1, 1)
    assert np.array_equal(await values(frames, 4, 3), expected)
    assert np.array_equal((await values(frames[::-1], 3, 2))[::-1], expected)


@pytest.mark.parametrize(
    ("source", "target", "content", "corner"),
    [
        ((1920, 1080), (416, 416), (416, 234), (0, 91)),
        ((1280, 720), (300, 300), (300, 169), (0, 65)),
        ((1080, 1920), (224, 224), (126, 224), (49, 0)),
        ((640, 480), (640, 640), (640, 480), (0, 80)),
        ((2000, 2), (9, 9), (9, 1), (0, 4)),
    ],
)
@pytest.mark.parametrize(("color_range", "black"), [("limited", 16), ("full", 0)])
async def test_letterbox_pads_with_true_black(source, target, content, corner, color_range, black):
    red = flat_frame(*source, 81, 90, 240, color_range=color_range)
    boxed = Source([red]) | Resize(*target, fit="letterbox")
    (batch,), (tensor,) = await boxed.collect(), await (boxed | Format(dtype="uint8")).collect()
    inside = np.zeros(target[::-1], bool)
    inside[corner[1] : corner[1] + content[1], corner[0] : corner[0] + content[0]] = True
    assert np.array_equal(batch.y[0], np.where(inside, 81, black))
    assert batch.uv[0, 0, :2].tolist() == [128, 128]
    scales = (content[0] / source[0], content[1] / source[1])
    assert batch.infos[0].geometry == Geometry(*scales, *corner)
    colour = reference.to_rgb(red.y[:1, :1], red.uv, "bt601", color_range)[0, 0]
    assert largest_error(tensor.array[0], inside[..., None] * colour) <= 0.5


@pytest.mark.parametrize("colour", [(114, 114, 114), (200, 30, 90)])
@pytest.mark.parametrize("size", [(64, 30), (30, 64)])
@pytest.mark.parametrize("tags", [{}, {"color_range": "full", "color_matrix": "bt709"}])
async def test_the_bars_have_the_colour_that_is_asked_for(colour, size, tags):
    async def boxed(**how):
        resize = Resize(32, 32, fit="letterbox", **how)
        (tensor,) = await (Source([white]) | resize | Format(dtype="uint8")).collect()
        return tensor.array[0].astype(int)

    white = flat_frame(*size, 235, 128, 128, **tags)
    black, coloured = await boxed(), await boxed(bar_color=colour)
    is_bar = ~black.any(axis=2)
    assert is_bar.sum() == 32 * 17
    assert np.abs(coloured[is_bar] - colour).max() <= 2
    assert np.array_equal(coloured[10:22, 10:22], black[10:22, 10:22])


async def test_the_bars_have_that_colour_when_the_decoder_resizes(tmp_path):
    video = Decode(write_clip(tmp_path / "clip.mp4", frames=2, size=(128, 64)))
    resize = Resize(32, 32, fit="letterbox", bar_color=(200, 30, 90))
    tensor, _ = await (video | resize | Format(dtype="uint8")).collect()
    assert np.abs(tensor.array[0, [0, 7, 24, 31]].astype(int) - (200, 30, 90)).max() <= 2


async def test_letterbox_holds_the_stretched_picture():
    frame = noise_frame(120, 60)
    (batch,) = await (Source([frame]) | Resize(40, 40, fit="letterbox")).collect()
    y, uv = reference.resize(frame.y, frame.uv, 40, 20)
    assert max(largest_error(batch.y[0, 10:30], y), largest_error(batch.uv[0, 5:15], uv)) < 1


@pytest.mark.parametrize("turned", [False, True])
async def test_crop_is_the_centre_of_the_scaled_picture(turned):
    frame = noise_frame(*((90, 180) if turned else (180, 90)))
    (batch,) = await (Source([frame]) | Resize(32, 32, fit="crop")).collect()
    y, uv = reference.resize(frame.y, frame.uv, *((32, 64) if turned else (64, 32)))
    y, uv = (y[16:48], uv[8:24]) if turned else (y[:, 16:48], uv[:, 16:48])
    assert max(largest_error(batch.y[0], y), largest_error(batch.uv[0], uv)) < 1
    assert batch.infos[0].geometry == Geometry(
        32 / 90, 32 / 90, *((0, -16) if turned else (-16, 0))
    )


@pytest.mark.parametrize(("fit", "width"), [("letterbox", 46), ("crop", 34)])
async def test_chroma_stays_under_its_luma_at_odd_offsets(fit, width):
    """Both planes hold one ramp, so any shift between them shows as a difference."""
    frame = flat_frame(120, 120, 0)
    y = np.broadcast_to(np.arange(120, dtype=np.uint8) * 2 + 1, (120, 120)).copy()
    frame = type(frame)(y, np.broadcast_to(y[0, ::2].repeat(2) + 1, (60, 120)).copy())
    (batch,) = await (Source([frame]) | Resize(width, 40, fit=fit)).collect()
    assert abs(batch.infos[0].geometry.offset_x) == 3
    luma = batch.y[0, 0].reshape(-1, 2).mean(axis=1)
    assert largest_error(batch.uv[0, 0, ::2][4:-4], luma[4:-4]) <= 1


async def test_a_resize_changes_nothing_in_an_info_but_its_geometry():
    given = {field.name: object() for field in dataclasses.fields(FrameInfo)}
    info = FrameInfo(**given | {"geometry": Geometry(), "others": (), "frame": noise_frame(2, 2)})
    (batch,) = await (Source([noise_frame(8, 8, info=info)]) | Resize(4, 2)).collect()
    assert batch.infos == (dataclasses.replace(info, geometry=Geometry(0.5, 0.25)),)
    assert batch.infos[0].frame is info.frame


async def test_geometry_adds_up_over_two_resizes():
    twice = Resize(100, 100, fit="letterbox") | Unbatch() | Resize(50, 25)
    (batch,) = await (Source([noise_frame(200, 100)]) | twice).collect()
    assert batch.infos[0].geometry == Geometry(0.25, 0.125, 0, 6.25)


@virtual
async def test_the_batch_timeout_counts_from_the_first_frame():
    frames = ticking([noise_frame(8, 8)] * 7, interval=1)
    pipeline = Source(frames) | Resize(4, 4, batch_size=8, batch_timeout=2.5)
    async with pipeline.open() as run:
        assert [(len(b), anyio.current_time()) async for b in run] == [(3, 3.5), (3, 6.5), (1, 7)]


async def test_a_skipped_item_does_not_take_its_batch_along():
    items = [noise_frame(8, 8), "no frame", noise_frame(8, 8)]
    with pytest.raises(InputError, match="Resize takes a Frame, not str"):
        await (Source(items) | Resize(4, 4, batch_size=3)).run()
    stats = await (Source(items) | Resize(4, 4, batch_size=3).configure(on_error="skip")).run()
    assert (stats["Resize"].failed, stats["Resize"].emitted) == (1, 2)


@pytest.mark.parametrize(
    "bad",
    [
        {"width": 0},
        {"height": 22.0},
        {"width": 10**6},
        {"batch_size": 0},
        {"batch_size": True},
        {"batch_timeout": -1},
        {"fit": "pad"},
        {"interpolation": "lanczos"},
        {"antialias": "no"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ArgumentError, match=rf"^Resize: {next(iter(bad))} must"):
        Resize(**{"width": 8, "height": 8, **bad})
