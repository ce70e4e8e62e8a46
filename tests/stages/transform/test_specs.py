import pickle

import numpy as np
import pytest

from stages import Activation, Format, Resize, Tile
from stages.transform._from_stages import transform_of
from stages.transform._specs import FormatSpec, RenderSpec, ResizeSpec
from streamkit import ArgumentError, Fork, Map
from streamkit.tensor import Quant


def test_stages_give_their_pixel_settings_and_no_others():
    resize = Resize(8, 6, fit="crop", batch_size=4, cores=2, channel=1)
    format_stage = Format(layout="nchw", mean=np.array([1, 2, 3]), batch_size=2)
    specs = ResizeSpec(8, 6, "crop"), FormatSpec(layout="nchw", mean=(1, 2, 3))
    assert transform_of("Owner", resize | format_stage) == RenderSpec(*specs)
    assert transform_of("Owner", (resize | format_stage).configure(retries=1)) == RenderSpec(*specs)
    assert transform_of("Owner", format_stage) == RenderSpec(None, specs[1])
    assert transform_of("Owner", resize) == RenderSpec(specs[0], FormatSpec(dtype="uint8"))


def test_a_transform_is_a_plain_value():
    quant = Quant.symmetric("int8", [1, 2, 3])
    transform = transform_of("Owner", Resize(8, 6) | Format(std=[1, 2, 3], quant=quant, align=4))
    assert {pickle.loads(pickle.dumps(transform, n)) for n in range(6)} == {transform}
    assert (transform.row_shape(100, 50), transform.dtype) == ((6, 8, 4), np.int8)
    with pytest.raises(AttributeError):
        transform.resize.width = 9


@pytest.mark.parametrize(
    "stages",
    [
        None,
        Resize,
        "Resize",
        Tile(8, 8),
        Tile(8, 8) | Resize(8, 8),
        Resize(8, 8) | Map(abs),
        Resize(8, 8) | Format() | Activation("relu"),
        Format() | Format(),
        Fork(Resize(8, 8), Format()),
        [Resize(8, 8), Format()],
    ],
    ids=repr,
)
def test_other_stages_are_refused(stages):
    with pytest.raises(ArgumentError, match=r"^Owner: transform must be Resize\(...\), Format"):
        transform_of("Owner", stages)


def test_stages_that_cannot_work_are_refused():
    with pytest.raises(ArgumentError, match=r"^Owner: quant has 2 scales, for 3 channels"):
        transform_of("Owner", Format(quant=Quant.symmetric("int8", [1, 2])))
    with pytest.raises(ArgumentError, match=r"^Owner: one frame's tensor would take"):
        transform_of("Owner", Resize(32768, 32768) | Format())
