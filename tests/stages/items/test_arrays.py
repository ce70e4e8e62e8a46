"""Items as numpy sees them."""

import anyio
import av
import numpy as np
import pytest

from stages import Decode
from tests.support import reference
from tests.support.clips import write_moving
from tests.support.media import noise_frame, tensors


def test_a_frame_is_an_rgb_array():
    frame = noise_frame(7, 5, padding=2, color_matrix="bt709")
    rgb = np.asarray(frame)
    assert (rgb.shape, rgb.dtype) == ((5, 7, 3), np.uint8)
    assert reference.largest_error(rgb, reference.to_rgb(frame.y, frame.uv, "bt709")) < 0.501
    assert np.asarray(frame, np.float32).dtype == np.float32
    assert np.stack([frame, frame]).shape == (2, 5, 7, 3)
    with pytest.raises(ValueError, match="without a copy"):
        frame.__array__(copy=False)


def test_separate_chroma_planes_are_interleaved_as_ffmpeg_does(tmp_path):
    clip = write_moving(tmp_path / "h264.mp4", frames=1, size=(70, 38))
    (frame,) = anyio.run(Decode(clip).collect)
    with av.open(clip) as container:
        expected = next(container.decode()).to_ndarray(format="nv12")
    assert np.array_equal(frame.uv, expected[38:])


def test_a_tensor_batch_has_the_shape_of_its_array():
    assert tensors(np.zeros((2, 3, 4, 16)), channels=3).shape == (2, 3, 4, 16)
