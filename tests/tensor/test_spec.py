import numpy as np
import pytest
from onnx import TensorProto, helper

from streamkit import ArgumentError
from streamkit.tensor import TensorSpec, pack4, unpack4


@pytest.mark.parametrize(
    ("shape", "dtype", "strides", "nbytes"),
    [
        ((1, 3, 224, 224), "uint8", (150528, 50176, 224, 1), 150528),
        ((2, 3, 4), np.float16, (24, 8, 2), 48),
        ((3, 4), "int4", (2, 0), 6),
        ((2, 3, 5), "int4", (9, 3, 0), 18),
        ((5,), "uint4", (0,), 3),
        ((7,), np.dtype("int64"), (8,), 56),
    ],
)
def test_strides_and_sizes(shape, dtype, strides, nbytes):
    spec = TensorSpec(shape, dtype)
    assert (spec.strides, spec.nbytes) == (strides, nbytes)
    array = pack4(np.zeros(shape, int)) if spec.bits == 4 else np.zeros(shape, dtype)
    assert (array.strides[:-1], array.nbytes) == (strides[:-1], nbytes)


def test_a_spec_is_a_readable_value():
    assert str(TensorSpec([3, 224, 224], "float32")) == "float32[3, 224, 224] (602,112 bytes)"
    assert {TensorSpec([2], np.uint8)} == {TensorSpec((2,), "uint8")}
    for shape, dtype in [((), "int8"), ((-1,), "int8"), (5, "int8"), ((1,), "int5")]:
        with pytest.raises(ArgumentError, match=r"^TensorSpec: "):
            TensorSpec(shape, dtype)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3, 4], "21 43"),
        ([[1, 2, 3], [4, 5, 6]], "21 03 54 06"),
        ([-1, -8, 7], "8f 07"),
        ([[9], [10]], "09 0a"),
        ([17, 18], "21"),
    ],
)
def test_packing_worked_values(values, expected):
    assert pack4(values).tobytes().hex(" ") == expected


def test_unpacking_extends_the_sign_only_when_signed():
    byte = np.array([0x8F], np.uint8)
    assert [unpack4(byte, 2, signed=s).tolist() for s in (True, False)] == [[-1, -8], [15, 8]]
    with pytest.raises(ArgumentError, match="3 values take 2 bytes a row"):
        unpack4(byte, 3, signed=True)
    with pytest.raises(ArgumentError, match="integers"):
        pack4([0.5])


@pytest.mark.parametrize("length", range(1, 8))
@pytest.mark.parametrize("signed", [True, False])
def test_each_row_is_packed_as_onnx_packs_it_and_comes_back(length, signed):
    values = np.random.default_rng(length).integers(0, 16, (9, length)) - 8 * signed
    kind = TensorProto.INT4 if signed else TensorProto.UINT4
    rows = [list(helper.make_tensor("row", kind, [length], row).int32_data) for row in values]
    assert pack4(values).tolist() == rows
    assert np.array_equal(unpack4(pack4(values), length, signed=signed), values)
