"""RGB to YUV 4:2:0, against the standards' formulas."""

import numpy as np
import pytest

from stages.items._picture import Picture
from stages.items._pixel_format import YUV420, rgb_format
from stages.kernels._to_yuv import rgb_to_yuv
from streamkit import InputError

VIEWS = {
    "packed": lambda rgb: rgb,
    "planar": lambda rgb: rgb.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "from BGR": lambda rgb: rgb[..., ::-1].copy()[..., ::-1],
    "flipped": lambda rgb: rgb[::-1, ::-1].copy()[::-1, ::-1],
    "bottom up": lambda rgb: rgb[::-1].copy()[::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("matrix", "red", "blue", "levels"),
    [("bt601", 0.299, 0.114, "limited"), ("bt709", 0.2126, 0.0722, "full")],
)
def test_it_rounds_the_formulas(implementation, view, matrix, red, blue, levels):
    rgb = np.random.default_rng(0).integers(0, 256, (6, 530, 3), np.uint8)
    rgb[:2, :4] = [(0, 0, 255)] * 2 + [(255, 0, 0)] * 2  # In full range, these need the limits.
    planes = tuple(VIEWS[view](rgb)[:, :, channel] for channel in (1, 2, 0))
    picture = Picture(planes, rgb_format(8), matrix, levels)
    y, uv = picture.as_yuv(YUV420).planes

    luma = rgb @ [red, 1 - red - blue, blue] / 255
    black, white, span = (16, 219, 224) if levels == "limited" else (0, 255, 255)
    assert abs(y - (black + white * luma)).max() <= 0.501
    for lane, (channel, weight) in enumerate([(2, blue), (0, red)]):
        difference = (rgb[:, :, channel] / 255 - luma) / (2 - 2 * weight)
        means = difference.reshape(3, 2, -1, 2).mean((1, 3))
        assert abs(uv[:, lane::2] - (128 + span * means).clip(0, 255)).max() <= 0.501
    assert np.array_equal(y, picture.luma(YUV420))
    assert np.array_equal(uv, picture.chroma(YUV420))


@pytest.mark.parametrize(("size", "chroma"), [((3, 4), (1, 2)), ((4, 4), (2, 1))])
def test_planes_that_do_not_fit_are_refused(size, chroma):
    targets = [np.empty(shape, np.uint8) for shape in (size, chroma, chroma)]
    with pytest.raises(InputError):
        rgb_to_yuv([np.zeros(size, np.uint8)] * 3, np.zeros((3, 4), np.float32), targets)
