import copy
import gc
import pickle
from dataclasses import replace

import anyio
import numpy as np
import pytest

from stages import Format, Frame, FrameInfo, Resize, kernels
from stages.items._frame_run import FrameRun, Stack
from stages.items._info import Infos
from stages.kernels import _format, _resize
from stages.kernels._taps import make_taps
from stages.transform import _formatting, _resizing
from stages.transform._from_stages import transform_of
from stages.transform._renderer import Renderer
from stages.transform._specs import FormatSpec, RenderSpec, ResizeSpec
from streamkit import Device, Faults, InputError, Source, UsageError
from streamkit.tensor import Quant
from tests.support import reference
from tests.support.media import noise_frame

NORMALISED = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
RESIZES = {
    "none": None,
    "stretch": Resize(32, 24),
    "letterbox": Resize(37, 31, fit="letterbox"),
    "crop": Resize(21, 21, fit="crop", crop_fraction=0.875, interpolation="bicubic"),
    "4:4:4": Resize(37, 31, fit="letterbox", full_chroma=True, antialias=False),
}
FORMATS = {
    "uint8": Format(dtype="uint8"),
    "nchw": Format(layout="nchw", **NORMALISED),
    "padded": Format(color="bgr", dtype="float16", align="fpga"),
    "gray": Format(color="gray", layout="nchw", align=4),
    "quantised": Format(quant=Quant.asymmetric("uint8", 0.015, 114), **NORMALISED),
}


def planar(frame):
    planes = frame.y, frame.uv[:, 0::2].copy(), frame.uv[:, 1::2].copy()
    return Frame._from_planes(planes, frame.color_matrix, frame.color_range, frame.info)


def changing_frames():
    """One fact of the input's format changes at a time. Each format has three frames."""
    info = FrameInfo(source="test", width=50, height=20)
    wide = {"info": replace(info, pixel_aspect=0.5)}
    makers = [
        lambda seed: noise_frame(50, 20, seed),
        lambda seed: noise_frame(50, 20, seed, padding=14),
        lambda seed: planar(noise_frame(50, 20, seed, padding=14)),
        lambda seed: noise_frame(50, 20, seed),
        lambda seed: noise_frame(50, 20, seed, color_range="full"),
        lambda seed: noise_frame(50, 20, seed, color_range="full", color_matrix="bt709"),
        lambda seed: noise_frame(50, 20, seed),
        lambda seed: noise_frame(50, 20, seed, **wide),
        lambda seed: first(Source([noise_frame(50, 20, seed, **wide)]) | Resize(25, 40)),
        lambda seed: noise_frame(25, 40, seed, **wide),
        lambda seed: noise_frame(50, 20, seed).crop((2, 2, 30, 12)),
        lambda seed: noise_frame(50, 20, seed).crop((4, 6, 32, 16)),
        lambda seed: noise_frame(50, 17, seed, info=info),
        lambda seed: noise_frame(50, 20, seed, info=replace(info, region=(0, 0, 50, 16))),
        lambda seed: noise_frame(50, 20, seed),
        lambda seed: noise_frame(50, 20, seed, info=replace(info, height=16)),
        lambda seed: noise_frame(50, 20, seed),
        lambda seed: planar(noise_frame(19, 41, seed)),
        lambda seed: first(Source([noise_frame(50, 20, seed)]) | RESIZES["letterbox"]),
        lambda seed: noise_frame(1, 1, seed),
    ]
    return [make(seed) for make in makers for seed in range(3)]


def render(renderer, frame, row):
    return renderer.render(FrameRun.of(frame), row[None])


def first(pipeline):
    return next(iter(anyio.run(pipeline.collect)[0]))


@pytest.fixture(scope="module")
def frames():
    return changing_frames()


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("resize_name", RESIZES)
@pytest.mark.sweep
def test_rows_equal_those_of_the_stages(implementation, frames, resize_name, format_name):
    """On such a device, the stages compile anew for each frame."""
    resize, format_stage = RESIZES[resize_name], FORMATS[format_name]
    stages = format_stage if resize is None else resize | format_stage
    transform = transform_of("test", stages)
    renderer = Renderer(transform)
    expected = anyio.run((Source(frames) | stages).collect, Device(faults=Faults()))
    for frame, batch in zip(frames, expected, strict=True):
        array = np.full((3, *transform.row_shape(frame.width, frame.height)), 7, transform.dtype)
        actual = transform.batch(array[1:2], render(renderer, frame, array[1]))
        assert actual.array.tobytes() == batch.array.tobytes()
        assert (array[::2] == 7).all()
        for name in ("shape", "infos", "layout", "channels", "quant"):
            assert getattr(actual, name) == getattr(batch, name)


@pytest.mark.parametrize("resize_name", RESIZES)
def test_a_run_gives_the_rows_of_its_frames(implementation, frames, resize_name):
    resize = RESIZES[resize_name]
    transform = transform_of("test", Format() if resize is None else resize | Format())
    for start in range(0, len(frames), 3):
        three = frames[start : start + 3]
        planes = [np.stack(each) for each in zip(*(f._planes for f in three), strict=True)]
        like, infos = three[0], Infos.alike(three[0].info, [4, 5, 6], [0.1, 0.2, 0.3], 9.0)
        run = FrameRun(Stack(planes, like._format, 3), like.color_matrix, like.color_range, infos)
        rows = np.empty((2, 3, *transform.row_shape(like.width, like.height)), np.float32)
        infos = Renderer(transform).render(run, rows[0])
        for n, frame in enumerate(three):
            (info,) = render(Renderer(transform), frame, rows[1, n])
            assert infos[n] == replace(info, index=4 + n, time=(n + 1) / 10, arrived=9.0)
        assert np.array_equal(*rows)


def test_a_run_is_cut_where_one_of_its_frames_would_keep_too_much_alive():
    planes = np.zeros((9, 8, 8), np.uint8), np.zeros((9, 4, 8), np.uint8)
    like = noise_frame(8, 8)
    run = FrameRun(Stack(planes, like._format, 9), "bt601", "full", Infos((like.info,) * 9))
    for side, lengths in {64: [9], 560: [4, 4, 1], 2000: [1] * 9}.items():
        renderer = Renderer(RenderSpec(ResizeSpec(side, side), None))
        assert list(map(len, renderer.pieces(run))) == lengths


def test_rows_match_the_float64_reference(implementation):
    renderer = Renderer(transform_of("test", Resize(32, 24)))
    for seed in range(3):
        frame, row = noise_frame(75, 43, seed), np.empty((24, 32, 3), np.uint8)
        render(renderer, planar(frame), row)
        expected = reference.to_rgb(*reference.resize(frame.y, frame.uv, 32, 24))
        assert reference.largest_error(row, expected) < 2.5


@pytest.mark.skipif(kernels.implementations()["resize"] == "numpy", reason="needs the C kernels")
@pytest.mark.parametrize("stages", [RESIZES["letterbox"], Format()], ids=repr)
def test_arguments_are_checked_once_for_each_input_format(monkeypatch, stages):
    checks = []
    for module in (_resize, _format):
        monkeypatch.setattr(module, "check_plane", lambda *_, **__: checks.append(1))
    transform = transform_of("test", stages)
    renderer = Renderer(transform)
    for width in (50, 60):
        counts = []
        for seed in range(4):
            frame = planar(noise_frame(width, 20, seed))
            render(renderer, frame, np.empty(transform.row_shape(width, 20), transform.dtype))
            if transform.resize is not None:
                renderer.resize(FrameRun.of(frame))
            counts.append(len(checks))
            checks.clear()
        assert counts[0] > 0
        assert counts[1:] == [0, 0, 0]


def test_a_renderer_outlives_the_caches_and_can_be_copied():
    renderer, frame = Renderer(transform_of("test", Resize(32, 24))), noise_frame(75, 43)
    rows = np.zeros((4, 24, 32, 3), np.uint8)
    render(renderer, frame, rows[0])
    for cached in (make_taps, _resizing._filters, _formatting.colour_table):
        cached.cache_clear()
    gc.collect()
    litter = [np.full(size, 255, np.uint8) for size in range(1, 1000)]
    twins = renderer, copy.deepcopy(renderer), pickle.loads(pickle.dumps(renderer))
    for twin, row in zip(twins, rows[1:], strict=True):
        render(twin, frame, row)
    del litter
    assert (rows == rows[0]).all()


@pytest.mark.parametrize("stages", [Resize(8, 8), Format(dtype="uint8")], ids=repr)
def test_bad_rows_and_planes_never_reach_c(stages):
    renderer, frame = Renderer(transform_of("test", stages)), noise_frame(8, 8)
    good = np.empty((8, 8, 3), np.uint8)
    read_only = good.copy()
    read_only.flags.writeable = False
    for row in (good[:4], good.astype(np.float32), good[::-1], good.swapaxes(0, 1), read_only):
        render(renderer, frame, good)
        with pytest.raises(InputError, match=r"the (rows|target) must be .*contiguous"):
            render(renderer, frame, row)
    for change in (
        np.asfortranarray,
        lambda plane: plane.view(np.int8),
        lambda plane: plane[:, ::-1],
    ):
        render(renderer, frame, good)
        for _ in range(2):
            with pytest.raises(InputError, match="plane must"):
                render(renderer, frame.map_arrays(change), good)


def test_a_missing_step_is_named():
    with pytest.raises(UsageError, match="no resize"):
        Renderer(RenderSpec(None, FormatSpec())).resize(FrameRun.of(noise_frame(4, 4)))
    with pytest.raises(UsageError, match="no format"):
        render(Renderer(RenderSpec(ResizeSpec(4, 4), None)), noise_frame(4, 4), np.empty(1))
