import itertools

import anyio
import numpy as np
import pytest

from stages import Format, Frame, Resize, kernels
from stages.kernels._format import FormatJob, format_planes
from streamkit import InputError, Source
from streamkit.tensor import Quant
from tests.support import reference
from tests.support.media import flat_frame, noise_frame
from tests.support.reference import largest_error

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZES = [(1, 1), (2, 2), (5, 3), (8, 4), (37, 21), (64, 2)]


def formatted(frames, **keywords):
    with (Source(frames) | Format(**keywords)).open_blocking() as run:
        return [batch.array[0] for batch in run]


@pytest.mark.parametrize("color_range", ["limited", "full"])
@pytest.mark.parametrize("matrix", reference.LUMA_SHARES)
def test_every_matrix_and_range(implementation, matrix, color_range):
    tags = {"color_matrix": matrix, "color_range": color_range}
    frames = [noise_frame(*size, padding=5, **tags) for size in SIZES]
    for frame, actual in zip(frames, formatted(frames), strict=True):
        expected = reference.to_rgb(frame.y, frame.uv, matrix, color_range)
        assert largest_error(actual * 255, expected) < 1e-3


@pytest.mark.parametrize("wrong", [("bt709", "limited"), ("bt601", "full")])
def test_the_same_check_fails_for_the_wrong_tags(implementation, wrong):
    frame = noise_frame(37, 21)
    assert (
        largest_error(formatted([frame])[0] * 255, reference.to_rgb(frame.y, frame.uv, *wrong)) > 9
    )


@pytest.mark.parametrize(
    ("align", "lanes"), [(1, (3, 1)), (4, (4, 4)), (5, (5, 5)), ("fpga", (16, 16))]
)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("color", ["rgb", "bgr", "gray"])
def test_every_output_form(implementation, color, dtype, layout, align, lanes):
    channels = 1 if color == "gray" else 3
    mean, std = (None, None) if dtype == "uint8" else (MEAN[:channels], STD[:channels])
    frames = [noise_frame(*size, padding=3) for size in SIZES]
    arrays = formatted(
        frames, color=color, dtype=dtype, layout=layout, align=align, mean=mean, std=std
    )
    for frame, array in zip(frames, arrays, strict=True):
        uv = np.full_like(frame.uv, 128) if color == "gray" else frame.uv
        expected = reference.to_rgb(frame.y, uv)[..., :: -1 if color == "bgr" else 1][
            ..., :channels
        ]
        if mean is not None:
            expected = (expected / 255 - mean) / std
        actual = array if layout == "nhwc" else array.transpose(1, 2, 0)
        assert (actual.dtype, actual.shape[2]) == (dtype, lanes[color == "gray"])
        tolerance = {"float32": 1e-5, "float16": 1e-3, "uint8": 0.501}[dtype]
        assert largest_error(actual[..., :channels], expected) < tolerance
        assert not any(actual[..., channels:].tobytes())


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(
    "quant",
    [
        Quant.asymmetric("uint8", 0.015, 114),
        Quant.symmetric("int8", (0.01, 0.02, 1e-30)),
        Quant.fixed_point("int16", 14),
        Quant.asymmetric("uint16", 5e-5, 30000),
        Quant.fixed_point("int4", 2),
        Quant.asymmetric("uint4", 0.25, 8),
    ],
    ids=str,
)
def test_quantising_in_the_kernel_equals_quantising_its_floats(implementation, quant, layout):
    frames = [noise_frame(*size, padding=3) for size in SIZES]
    (letterboxed,) = anyio.run((Source(frames[4:5]) | Resize(37, 27, fit="letterbox")).collect)
    keywords = {"layout": layout, "mean": MEAN, "std": STD}
    floats = formatted([*frames, letterboxed], **keywords)
    stored = formatted([*frames, letterboxed], **keywords, quant=quant, align=4)
    axis = layout.index("c") - 1
    for real, actual in zip(floats, stored, strict=True):
        assert actual.dtype == quant.storage
        assert np.array_equal(actual.take(range(3), axis), quant.quantize(real, axis))
        assert not actual.take(3, axis).any()


def test_black_and_white_are_exact(implementation):
    black, white = formatted([flat_frame(9, 2, 16), flat_frame(9, 2, 255, color_range="full")])
    assert ({*black.flat}, {*white.flat}) == ({0}, {1})


@pytest.mark.parametrize("std", [1, 0.229, 1e-5, 3e3, 1e5, 1e7])
def test_every_implementation_gives_the_same_bits(std):
    """The extremes of std reach float16's infinities and subnormals."""
    frames = [noise_frame(203, 77, color_matrix="bt709")]
    for dtype, layout in itertools.product(["float32", "float16", "uint8"], ["nhwc", "nchw"]):
        scaling = {} if dtype == "uint8" else {"mean": 0.3, "std": std}
        results = set()
        for name in kernels.available():
            with kernels.force(name):
                results.add(formatted(frames, dtype=dtype, layout=layout, **scaling)[0].tobytes())
        assert len(results) == 1


def test_chroma_rows_may_be_one_row_repeated(implementation):
    frame = noise_frame(16, 6)
    uv = np.broadcast_to(frame.uv[0], frame.uv.shape)
    assert (
        largest_error(formatted([Frame(frame.y, uv)])[0] * 255, reference.to_rgb(frame.y, uv))
        < 1e-3
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [np.zeros((3, 4), np.uint8)]}, "the Y plane"),
        ({"uv": [np.zeros((2, 2), np.uint8)]}, "the UV plane"),
        ({"full_chroma": True}, "the UV plane"),
        ({"colours": [np.zeros((4, 10), np.float32)]}, "does not fit 3 lanes"),
        ({"colours": [np.zeros((3, 10))]}, "float64"),
        ({"target": np.zeros((1, 4, 4, 3))}, "must be 4-D, .* of float32"),
        ({"target": np.zeros((2, 4, 4, 3), np.float32)}, "a row for each frame"),
        ({"target": np.zeros((1, 4, 4, 6), np.float32)[..., ::2]}, "contiguous"),
    ],
)
def test_bad_arrays_never_reach_c(change, message):
    frame, colours = noise_frame(4, 4), np.zeros((3, 10), np.float32)
    job = FormatJob([frame.y], [frame.uv], [colours], np.zeros((1, 4, 4, 3), np.float32))
    with pytest.raises(InputError, match=message):
        format_planes(job._replace(**change), planar=False)
