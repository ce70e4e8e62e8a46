"""The kernels against their numpy forms, with no back end or pipeline in between."""

import random
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from stages import Frame, FrameBatch, FrameInfo, kernels
from stages.items._color import MATRICES
from stages.items._info import moved
from stages.items._pixel_format import PixelFormat, rgb_format
from stages.kernels._checks import chroma_shape
from stages.kernels._concat import concat_channels
from stages.opencl._backend import Program
from stages.opencl._grid import SLOTS, kernel_source
from stages.opencl._jobs import concat_grids, format_grids, resize_grids
from stages.tensors._format import format_batch
from stages.transform._cropping import Rectangle
from stages.transform._resizing import resize_batch, resize_step, resized_format
from stages.transform._specs import FormatSpec, RenderSpec, ResizeSpec
from streamkit.tensor import Quant
from tests.support.media import noise_frame, tensors

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNWRITTEN = 0xA5


@pytest.fixture(autouse=True)
def _numpy_is_the_reference():
    with kernels.force("numpy"):
        yield


@pytest.fixture(scope="module")
def run(cl):
    """Carry out `make_grids(*arguments)` on copies of the arrays' memory, and copy that back."""
    context = cl.create_some_context(interactive=False)
    queue, program = cl.CommandQueue(context), Program(cl, context)

    def run(make_grids, *arguments):
        mirrors = {}

        def locate(array):
            owner = array
            while owner.base is not None:
                owner = owner.base
            if id(owner) not in mirrors:
                buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=owner)
                mirrors[id(owner)] = owner, buffer
            return mirrors[id(owner)][1], array.ctypes.data - owner.ctypes.data

        grids = make_grids(locate, *arguments)
        for grid in grids:
            program.enqueue(queue, grid)
        for owner, buffer in mirrors.values():
            cl.enqueue_copy(queue, owner, buffer)
        return len(grids)

    return run


def blank(shape, dtype=np.uint8):
    """Return an array with unwritten elements all around it, which `same` looks at too."""
    whole = np.empty([side + 2 for side in shape], dtype)
    whole.view(np.uint8).fill(UNWRITTEN)
    return whole[(slice(1, -1),) * len(shape)]


def same(actual, expected):
    wanted = blank(expected.shape, expected.dtype)
    wanted[...] = expected
    return actual.base.tobytes() == wanted.base.tobytes()


def random_frame(chance, size=None):
    return noise_frame(
        *size or (chance.randint(1, 70), chance.randint(1, 50)),
        seed=chance.getrandbits(32),
        padding=chance.randint(0, 5),
        color_matrix=chance.choice(MATRICES),
        color_range=chance.choice(["limited", "full"]),
    )


def random_planes(chance, own, size):
    """Return a frame of noise in the pixel format `own`. Some have stray high bits."""
    generator, (width, height) = np.random.default_rng(chance.getrandbits(32)), size
    rows, columns = -(-height // own.pitch_y), -(-width // own.pitch_x)
    chroma = chance.choice([[(rows, 2 * columns)], [(rows, columns)] * 2])
    bits = chance.choice([own.bits] * 4 + [8 * own.dtype.itemsize])
    planes = [
        generator.integers(0, 1 << bits, (down, across + 3), own.dtype)[:, :across]
        for down, across in [(height, width), *([] if own.model == "gray" else chroma)]
    ]
    tags = chance.choice(MATRICES), chance.choice(["limited", "full"])
    info = FrameInfo(source="noise", width=width, height=height)
    return Frame._from_planes(planes, *tags, info, own)


def random_format(chance):
    bits = chance.choice([8, 9, 10, 12, 14, 16])
    if chance.random() < 0.25:
        return rgb_format(bits)
    return PixelFormat("yuv", bits, chance.randint(1, 2), chance.randint(1, 2))


def random_resize(chance):
    fit = chance.choice(["stretch", "letterbox", "crop"])
    return ResizeSpec(
        chance.randint(1, 45),
        chance.randint(1, 21),
        fit,
        1.0 if fit == "letterbox" else chance.choice([1.0, 0.875]),
        chance.choice(["bilinear", "bicubic", "nearest"]),
        antialias=chance.random() < 0.5,
        full_chroma=chance.random() < 0.3,
        flip_x=chance.random() < 0.2,
        flip_y=chance.random() < 0.2,
    )


def resized_on_host(spec, frames):
    y, uv = (np.empty((len(frames), *s), np.uint8) for s in (spec.luma_shape, spec.chroma_shape))
    resize_batch(spec, frames, y, uv)
    infos = [moved(frame.info, resize_step(spec, frame)) for frame in frames]
    tags = [f.color_matrix for f in frames], [f.color_range for f in frames]
    return FrameBatch(y, uv, infos, *tags, subsampling=spec.subsampling)


def check_resize(run, spec, frames):
    expected = resized_on_host(spec, frames)
    y, uv = blank(expected.y.shape), blank(expected.uv.shape)
    launches = run(resize_grids, spec, frames, y, uv)
    assert same(y, expected.y), spec
    assert same(uv, expected.uv), spec
    return launches


def check_format(run, spec, frames):
    is_batch = isinstance(frames, FrameBatch)
    sized, infos = (frames, frames.infos) if is_batch else (frames[0], [f.info for f in frames])
    expected = np.empty((len(infos), *spec.row_shape(sized.width, sized.height)), spec.storage)
    format_batch(spec, frames, SimpleNamespace(array=expected))
    out = RenderSpec(None, spec).batch(blank(expected.shape, expected.dtype), infos)
    assert run(format_grids, spec, frames, out) == 1
    assert same(out.array, expected), spec


def test_frames_of_any_sizes_and_ranges_are_resized_in_one_launch(run):
    chance = random.Random(1)
    for _ in range(80):
        frames = [random_frame(chance) for _ in range(3)]
        assert check_resize(run, random_resize(chance), frames) == 1


def test_frames_of_any_depth_and_subsampling_are_resized_in_one_launch_and_formatted(run):
    chance = random.Random(6)
    for _ in range(80):
        spec = random_resize(chance)
        owns = [random_format(chance) for _ in range(3)]
        spec = replace(spec, full_chroma=spec.full_chroma or any(o.model == "rgb" for o in owns))
        frames = [
            random_planes(chance, own, (chance.randint(1, 70), chance.randint(1, 50)))
            for own in owns
        ]
        results = [resized_format(spec, own) for own in owns]
        y = [blank(spec.luma_shape, each.dtype) for each in results]
        uv = [blank(chroma_shape(*spec.luma_shape, not e.is_420), e.dtype) for e in results]
        expected = [[np.empty(plane.shape, plane.dtype) for plane in each] for each in (y, uv)]
        resize_batch(spec, frames, *expected)
        assert run(resize_grids, spec, frames, y, uv) == 1
        assert all(map(same, y + uv, expected[0] + expected[1])), (spec, owns)
        resized = [
            Frame._from_planes(
                planes, f.color_matrix, f.color_range, moved(f.info, resize_step(spec, f)), own
            )
            for f, own, *planes in zip(frames, results, *expected, strict=True)
        ]
        check_format(run, FormatSpec(mean=MEAN, std=STD), resized)


def test_a_window_of_the_picture_is_resized(run):
    chance = random.Random(2)
    for _ in range(15):
        window = Rectangle(
            *(chance.randint(0, 9) for _ in "xy"), *(chance.randint(1, 20) for _ in "wh")
        )
        spec = replace(random_resize(chance), window=window)
        check_resize(run, spec, [random_frame(chance, (29, 29))])


@pytest.mark.parametrize(("count", "launches"), [(SLOTS // 2 - 1, 1), (SLOTS // 2, 2)])
def test_only_more_buffers_than_a_kernel_takes_need_another_launch(run, count, launches):
    frames = [noise_frame(6, 4, seed) for seed in range(count)]  # Each plane is a buffer here.
    assert check_resize(run, ResizeSpec(3, 3), frames) == launches


@pytest.mark.parametrize(
    "spec",
    [
        FormatSpec(),
        FormatSpec(mean=MEAN, std=STD),
        FormatSpec(dtype="float16", mean=MEAN, std=STD),
        FormatSpec(dtype="float16", std=(1e-6, 1e4, 1e7)),  # Some overflow, and some are subnormal.
        FormatSpec(dtype="uint8", color="bgr"),
        FormatSpec(dtype="uint8", color="gray"),
        FormatSpec(dtype="uint16"),
        FormatSpec(mean=MEAN, std=STD, quant=Quant.asymmetric("uint8", 0.015, 114)),
        FormatSpec(mean=MEAN, quant=Quant.symmetric("int8", (0.01, 2 / 255, 1e-30))),
        FormatSpec(mean=MEAN, std=STD, quant=Quant.fixed_point("int16", 14)),
        FormatSpec(quant=Quant.asymmetric("uint16", 3e-5, 30000)),
        FormatSpec(mean=MEAN, std=STD, quant=Quant.fixed_point("int4", 2)),
    ],
)
def test_frames_with_any_tags_are_formatted_in_one_launch(run, spec):
    chance = random.Random(3)
    for layout in ("nhwc", "nchw"):
        for align in (1, 4, "fpga"):
            spec = replace(spec, layout=layout, align=align)
            size = chance.randint(1, 70), chance.randint(1, 20)
            frames = [random_frame(chance, size) for _ in range(3)]
            check_format(run, spec, frames)
            check_format(run, spec, resized_on_host(random_resize(chance), frames))
            owns = random_format(chance), random_format(chance), PixelFormat("gray", 16)
            others = [random_planes(chance, own, size) for own in owns]
            check_format(run, spec, [*others, frames[0]])


@pytest.mark.parametrize("colour", [(0, 0, 0), (200, 40, 90)])
def test_only_even_lines_beside_a_letterboxed_picture_lose_their_tint(run, colour):
    chance = random.Random(4)
    frames = [random_frame(chance, size) for size in [(36, 20), (20, 36), (36, 24), (24, 36)]]
    frames += [random_frame(chance, (36, 32))]  # Its bars have one line each.
    spec = ResizeSpec(18, 18, "letterbox", bar_color=colour)
    check_resize(run, spec, frames)
    batch = resized_on_host(spec, [*frames[2:], *frames])
    assert [(i.geometry.offset_x, i.geometry.offset_y) for i in batch.infos[:2]] == [(0, 3), (3, 0)]
    batch.y[0, 2, 17] = batch.y[1, 17, 15] = 99  # A stage has drawn on these lines.
    check_format(run, FormatSpec(mean=MEAN, std=STD), batch)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_tensors_are_joined_bit_for_bit_in_one_launch(run, layout, dtype):
    generator, axis = np.random.default_rng(5), layout.index("c")

    def shape(lanes):
        return [{"n": 2, "h": 5, "w": 37, "c": lanes}[name] for name in layout]

    def noise(lanes):
        size = np.prod(shape(lanes)) * np.dtype(dtype).itemsize
        return generator.integers(0, 256, size, np.uint8).view(dtype).reshape(shape(lanes))

    arrays = [(noise(3), 3), (noise(16), 2), (noise(4)[::-1, ::-1, ::-1, ::-1], 4)]
    batches = [tensors(array, layout=layout, channels=channels) for array, channels in arrays]
    for lanes in (9, 16):
        expected = np.empty(shape(lanes), dtype)
        concat_channels(arrays, expected, planar=axis == 1)
        out = tensors(blank(expected.shape, dtype), layout=layout, channels=9)
        assert run(concat_grids, batches, out) == 1
        assert same(out.array, expected)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_source_compiles_as_cuda_with_no_fused_multiply_add(tmp_path):
    (tmp_path / "kernels.cu").write_text(kernel_source())
    command = ["nvcc", "--cubin", "--keep", "--Werror", "all-warnings", "kernels.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ptx = (tmp_path / "kernels.ptx").read_text()
    assert re.findall(r"\.entry (\w+)", ptx) == [
        "resize_planes",
        "format_planes",
        "concat_channels",
    ]
    # The assembler may fuse a product that names no rounding mode.
    assert "mul.rn.f32" in ptx
    assert not re.search(r"fma\.|mul\.f32|div\.(approx|full)", ptx)
