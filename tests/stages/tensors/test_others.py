import numpy as np
import pytest

from stages import Activation, Concat, Dequantize, Format, Pad, Quantize, Reorder, Split, TopK
from streamkit import ArgumentError, InputError, Source
from streamkit.tensor import Quant
from tests.support.media import tensors

PER_CHANNEL = Quant.asymmetric("uint8", (0.5, 0.25, 1, 2, 4, 8), (1, 2, 3, 4, 5, 6))
VALUES = np.random.default_rng(0).normal(0, 9, (2, 6, 4, 4)).astype(np.float32)


@pytest.fixture(params=["nhwc", "nchw"])
def batch_of(request):
    """Makes a batch from NCHW values, with two lanes of padding that no stage may read."""

    def make(values, quant=None):
        array = np.pad(values, ((0, 0), (0, 2), (0, 0), (0, 0)), constant_values=99)
        if request.param == "nhwc":
            array = array.transpose(0, 2, 3, 1).copy()
        return tensors(array, layout=request.param, channels=values.shape[1], quant=quant)

    return make


def through(stage, item):
    with (Source([item]) | stage).open_blocking() as run:
        (result,) = run
    return result


def nchw(batch):
    array = batch.array if batch.layout == "nchw" else batch.array.transpose(0, 3, 1, 2)
    assert not array[:, batch.channels :].any()
    return array[:, : batch.channels]


def test_quantize_and_back(batch_of):
    quantised = through(Quantize(PER_CHANNEL), batch_of(VALUES))
    assert (quantised.quant, quantised[:1].quant) == (PER_CHANNEL, PER_CHANNEL)
    assert np.array_equal(nchw(quantised), PER_CHANNEL.quantize(VALUES, axis=1))
    real = through(Dequantize(), quantised)
    assert (real.quant, real.array.dtype, real.infos) == (None, np.float32, quantised.infos)
    assert np.array_equal(nchw(real), PER_CHANNEL.dequantize(nchw(quantised), axis=1))
    assert np.array_equal(quantised.fpga_scale, real.fpga_scale)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("none", [-3, 0, 1, 7, -1000]),
        ("relu", [0, 0, 1, 7, 0]),
        ("relu6", [0, 0, 1, 6, 0]),
        ("tanh", [-0.9951, 0, 0.7616, 1, -1]),
        ("sigmoid", [0.0474, 0.5, 0.7311, 0.9991, 0]),
        ("hard_sigmoid", [0, 0.5, 0.7, 1, 0]),
    ],
)
def test_activations(batch_of, function, expected):
    values = np.array([-3, 0, 1, 7, -1000], np.float32).reshape(1, -1, 1, 1)
    assert nchw(through(Activation(function), batch_of(values))).ravel() == pytest.approx(
        expected, abs=1e-4
    )
    quant = Quant.fixed_point("int16", 5)
    stored = nchw(through(Activation(function), batch_of(quant.quantize(values), quant)))
    assert stored.ravel().tolist() == [round(value * 32) for value in expected]


@pytest.mark.parametrize(
    ("values", "dtype", "order"),
    [
        ([30, 10, 50, 20, 40], "float16", [2, 4, 0, 3, 1]),
        ([2, 2, 1, 5, 5], "float32", [3, 4, 0]),
        ([np.nan, -np.inf, 1], "float32", [2, 1, 0]),
        ([0, 255, 1], "uint8", [1, 2]),
        ([-128, 127, 0], "int8", [1, 2, 0]),
    ],
)
def test_top_k(batch_of, values, dtype, order):
    array = np.array(values, dtype).reshape(1, -1, 1, 1)
    top, indices = through(TopK(len(order)), batch_of(array))
    assert (nchw(indices).ravel().tolist(), indices.array.dtype) == (order, np.int32)
    assert nchw(top).tobytes() == array[:, order].tobytes()


def test_top_k_ranks_real_values_at_every_position(batch_of):
    stored = PER_CHANNEL.quantize(VALUES, axis=1)
    top, indices = through(TopK(1), batch_of(stored, PER_CHANNEL))
    real = PER_CHANNEL.dequantize(stored, axis=1)
    assert np.array_equal(nchw(top)[:, 0], real.max(axis=1))
    assert np.array_equal(nchw(indices)[:, 0], real.argmax(axis=1))


@pytest.mark.parametrize("groups", [1, 3])
def test_split_gives_views_with_their_own_scales_that_concat_joins_again(batch_of, groups):
    stored = PER_CHANNEL.quantize(VALUES, axis=1)
    batch = batch_of(stored, PER_CHANNEL)
    parts = through(Split(groups), batch)
    assert all(np.shares_memory(part.array, batch.array) for part in parts)
    assert [part.quant.scale for part in parts] == [
        *map(tuple, np.reshape(PER_CHANNEL.scale, (groups, -1)))
    ]
    whole = through(Split(groups) | Concat(), batch)
    assert np.array_equal(nchw(whole), stored)
    assert whole.quant == PER_CHANNEL


def test_split_across_the_picture_keeps_the_scales_and_moves_the_geometry(batch_of):
    stored = PER_CHANNEL.quantize(VALUES, axis=1)
    for axis, piece, corner in (("h", stored[:, :, 2:], [0, 2]), ("w", stored[..., 2:], [2, 0])):
        _, second = through(Split(2, axis=axis), batch_of(stored, PER_CHANNEL))
        assert np.array_equal(nchw(second), piece)
        assert (second.quant, second.infos[0].geometry.to_source([0, 0]).tolist()) == (
            PER_CHANNEL,
            corner,
        )


@pytest.mark.parametrize("layout", [None, "nhwc", "nchw"])
@pytest.mark.parametrize("channels", [None, (5, 4, 3, 2, 1, 0), (2, 2, 0)])
def test_reorder(batch_of, layout, channels):
    batch = batch_of(PER_CHANNEL.quantize(VALUES, axis=1), PER_CHANNEL)
    out = through(Reorder(layout, channels=channels) | Dequantize(), batch)
    assert out.layout == (layout or batch.layout)
    assert np.array_equal(nchw(out), nchw(through(Dequantize(), batch))[:, channels or range(6)])


@pytest.mark.parametrize(
    ("pad", "sides", "value"),
    [
        (Pad(top=1, left=3, right=2, value=8), ((1, 0), (3, 2)), 8),
        (Pad.same((3, 7), 2), ((0, 1), (2, 3)), 0),
    ],
)
def test_pad_adds_a_real_value_and_moves_the_geometry(batch_of, pad, sides, value):
    for quant in (None, PER_CHANNEL):
        batch = batch_of(quant.quantize(VALUES, axis=1) if quant else VALUES, quant)
        out, before = (through(s, batch) for s in (pad | Dequantize(), Dequantize()))
        expected = np.pad(nchw(before), ((0, 0), (0, 0), *sides), constant_values=value)
        assert np.array_equal(nchw(out), expected)
        assert out.infos[0].geometry.to_source([sides[1][0], sides[0][0]]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("ratio", "given", "expected"),
    [
        (0.5, [100, 3, -3, -100], [50, 2, -2, -50]),
        (1, [-5, -1], [-5, -1]),
        (2, [100, -100], [127, -127]),
    ],
)
def test_concat_requantises_with_even_rounding_and_saturation(batch_of, ratio, given, expected):
    target = Quant.symmetric("int8", 0.25)
    stored = np.array(given, np.int8).reshape(1, -1, 1, 1)
    inputs = batch_of(stored, Quant.symmetric("int8", 0.25 * ratio)), batch_of(stored / 4.0)
    out = through(Concat(quant=target, align="fpga"), inputs)
    assert (out.quant, nchw(out).ravel().tolist()) == (target, expected + given)


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        (Quant.symmetric("int8", 0.1), Quant.symmetric("int8", 0.1), Quant.symmetric("int8", 0.1)),
        (Quant.symmetric("int8", 0.1), Quant.symmetric("int8", 0.7), Quant.symmetric("int8", 0.7)),
        (Quant.fixed_point("int4", 0), Quant.fixed_point("int4", 2), Quant.fixed_point("int4", 0)),
        (
            Quant.symmetric("int8", [0.3]),
            Quant.symmetric("int8", 2),
            Quant.symmetric("int8", [0.3, 2]),
        ),
        (Quant.asymmetric("uint8", 0.1, 0), Quant.asymmetric("uint8", 0.13, 250), None),
        (Quant.asymmetric("int4", 1, -8), Quant.symmetric("int4", 0.3), None),
    ],
)
def test_concat_chooses_a_quantisation_that_clips_no_input(batch_of, a, b, common):
    ends = [np.array(q.limits, q.storage).reshape(1, 1, 1, 2) for q in (a, b)]
    out = through(Concat(), (batch_of(ends[0], a), batch_of(ends[1], b)))
    assert out.quant == common or (common is None and out.quant.kind == "asymmetric")
    expected = np.concatenate([a.dequantize(ends[0], 1), b.dequantize(ends[1], 1)], axis=1)
    assert (
        np.abs(nchw(through(Dequantize(), out)) - expected).max() <= np.max(out.quant.scale) * 0.501
    )


def test_format_quantises_tensors_too():
    out = through(Format(quant=PER_CHANNEL, align="fpga", std=2), VALUES)
    assert np.array_equal(nchw(out), PER_CHANNEL.quantize(VALUES / 2, axis=1))


BYTES = tensors(np.zeros((1, 4, 4, 6), np.uint8))


@pytest.mark.parametrize(
    ("stage", "item", "message"),
    [
        (Split(4), BYTES, "6 entries, which do not make 4 equal groups"),
        (TopK(7), BYTES, "k is 7, but there are 6 channels"),
        (Reorder(channels=[6]), BYTES, "no channel 6 among 6"),
        (Pad(top=1, value=-1), BYTES, "uint8 cannot hold the value -1"),
        (Activation("relu"), BYTES, "not uint8"),
        (Quantize(Quant.symmetric("int8", (1, 2))), BYTES, "2 scales, for 6 channels"),
        (Dequantize(), VALUES, "takes a TensorBatch, not ndarray"),
        (Concat(), (BYTES, tensors(BYTES.array, quant=PER_CHANNEL)), "dtype quantised uint8, but"),
    ],
)
def test_bad_items_are_refused(stage, item, message):
    with pytest.raises(InputError, match=message):
        through(stage, item)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Split(0), "Split: groups"),
        (lambda: Split(2, axis="n"), "Split: axis"),
        (lambda: TopK(0), "TopK: k"),
        (lambda: Reorder("chw"), "Reorder: layout"),
        (lambda: Reorder(channels=[]), "Reorder: channels"),
        (lambda: Pad(left=-1), "Pad: left"),
        (lambda: Pad.same(3, 0), "stride must be"),
        (lambda: Activation("gelu"), "Activation: function"),
        (lambda: Quantize("int8"), "Quantize: quant"),
        (lambda: Format(quant=PER_CHANNEL, dtype="float16"), "Format: quant"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
