import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from streamkit import ArgumentError
from streamkit.tensor import Quant


@pytest.mark.parametrize(
    ("quant", "cases"),
    [
        (
            Quant.asymmetric("uint8", 0.5, 128),
            {0.25: 128, 0.75: 130, 1.25: 130, -0.75: 126, 100: 255},
        ),
        (Quant.fixed_point("int8", 4), {1.0: 16, 0.09375: 2, 0.15625: 2, -8.5: -128, 10: 127}),
        (Quant.asymmetric("uint4", 0.5, 8), {1.25: 10, -5: 0, 9: 15}),
        (Quant.asymmetric("uint8", 1, 1), {0.5: 1, np.inf: 255, -np.inf: 0, np.nan: 1, 1e300: 255}),
        (Quant.symmetric("int8", 1e-30), {-1e30: -127, 1e30: 127}),
    ],
)
def test_worked_values(quant, cases):
    assert quant.quantize(list(cases)).tolist() == list(cases.values())
    assert [int(quant.quantize(value)) for value in cases] == list(cases.values())


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (Quant.asymmetric("uint8", 1, 128), (-128, 127)),
        (Quant.asymmetric("uint8", 1, 3), (-3, 252)),
        (Quant.asymmetric("int8", 1, -10), (-118, 137)),
        (Quant.fixed_point("int8", 3), (-128, 127)),
        (Quant.symmetric("int8", 1), (-127, 127)),
        (Quant.symmetric("int16", 1), (-32768, 32767)),
        (Quant.asymmetric("uint16", 1, 5), (-5, 65530)),
        (Quant.symmetric("int4", 1), (-8, 7)),
        (Quant.asymmetric("uint4", (1, 2), (0, 8)), ((0, -8), (15, 7))),
    ],
)
def test_the_clamp_range_is_what_the_converter_reaches(quant, expected):
    assert quant.clamp_range == expected
    reached = quant.quantize([[-1e9] * 2, [1e9] * 2]).astype(int) - quant.zero_point
    assert (reached == np.reshape(expected, (2, -1))).all()


def test_scales_and_zero_points():
    assert [Quant.fixed_point("int8", bits).scale for bits in (7, 0, -2)] == [0.0078125, 1, 4]
    assert Quant.symmetric("int8", np.array([1, 2, 4])).select([2, 0]) == Quant.symmetric(
        "int8", [4, 1]
    )
    assert Quant.asymmetric("uint8", [1, 2], 7).zero_point == (7, 7)
    assert Quant.symmetric("int8", [1, 1]) != Quant.symmetric("int8", [1, 1, 1])
    assert Quant.symmetric("int8", 0.1) == Quant.symmetric(np.int8, np.float32(0.1))


def through_onnx(quant, values):
    """Return what QuantizeLinear stores, and what DequantizeLinear makes of that."""
    shape = np.shape(quant.scale)
    constants = [
        helper.make_tensor("scale", TensorProto.FLOAT, shape, np.ravel(quant.scale)),
        helper.make_tensor(
            "zero", getattr(TensorProto, quant.dtype.upper()), shape, np.ravel(quant.zero_point)
        ),
    ]
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], axis=1),
        helper.make_node("Cast", ["q"], ["stored"], to=TensorProto.INT32),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["real"], axis=1),
    ]
    x, *outputs = map(helper.make_empty_tensor_value_info, ["x", "stored", "real"])
    graph = helper.make_graph(nodes, "quantise", [x], outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return ReferenceEvaluator(model).run(None, {"x": values})


@pytest.mark.parametrize(
    "quant",
    [
        *(
            Quant.asymmetric(t, 0.037, 5)
            for t in ("int4", "uint4", "int8", "uint8", "int16", "uint16")
        ),
        *(Quant.fixed_point(t, 3) for t in ("int4", "int8", "int16")),
        Quant.asymmetric("uint8", (0.5, 0.01, 3), (0, 255, 9)),
        Quant.symmetric("int16", (0.25, 1e-4, 7)),
        Quant.symmetric("int8", (0.25, 0.003, 7)),
    ],
    ids=str,
)
def test_against_onnx(quant):
    random = np.random.default_rng(0)
    steps = random.normal(0, quant.limits[1], (2, 3, 500))
    steps[0] = steps[0].round() + 0.5
    if quant.limits[0] == -127:  # ONNX has no narrow range
        steps = steps.clip(-127, None)
    values = (steps * np.reshape(quant.scale, (-1, 1))).astype(np.float32)
    stored, real = through_onnx(quant, values)
    ours = quant.quantize(values, axis=1)
    assert (ours.dtype, ours.max()) == (quant.storage, quant.limits[1])
    assert np.array_equal(ours, stored)
    assert np.array_equal(quant.dequantize(ours, axis=1), real)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quant.symmetric("uint8", 1), "dtype must be one of int4, int8, int16"),
        (lambda: Quant.asymmetric("float16", 1, 0), "dtype must be"),
        (lambda: Quant.symmetric("int8", 0), "scale must be"),
        (lambda: Quant.symmetric("int8", []), "scale must be"),
        (lambda: Quant.symmetric("int8", np.nan), "scale must be"),
        (lambda: Quant.asymmetric("uint4", 1, 16), "from 0 to 15"),
        (lambda: Quant.asymmetric("uint8", 1, 0.5), "zero_point must be"),
        (lambda: Quant.asymmetric("uint8", (1, 2, 3), (0, 0)), "2 zero points do not fit 3"),
        (lambda: Quant.fixed_point("int8", 0.5), "fraction_bits must be"),
        (lambda: Quant.symmetric("int8", (1, 2)).quantize(np.zeros(3)), "2 scales do not fit"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
