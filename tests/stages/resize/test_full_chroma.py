import anyio
import numpy as np
import pytest
from PIL import Image

from stages import Decode, Format, Frame, FrameBatch, Resize
from streamkit import Device, InputError, Source, Take
from tests.support import reference
from tests.support.media import ffmpeg, flat_frame, noise_frame, real_video
from tests.support.reference import largest_error, psnr


def result(frame, stage, device=None):
    (batch,) = anyio.run((Source([frame]) | stage).collect, device)
    return batch


@pytest.mark.parametrize("target", [(30, 20), (75, 33), (200, 161)])
def test_chroma_is_resized_as_pillow_would_and_converted_pixel_by_pixel(implementation, target):
    frame, resize = noise_frame(120, 80, padding=3), Resize(*target, full_chroma=True)
    batch = result(frame, resize)
    assert (batch.subsampling, batch.uv.shape) == ("4:4:4", (1, target[1], 2 * target[0]))
    assert batch.nbytes == 3 * target[0] * target[1]
    for lane in (0, 1):
        image = Image.fromarray(frame.uv[:, lane::2].astype(np.float32))
        expected = np.asarray(image.resize(target, Image.Resampling.BILINEAR))
        assert largest_error(batch.uv[0, :, lane::2], expected) < 0.75
    doubled = reference.to_rgb(batch.y[0].repeat(2, 0).repeat(2, 1), batch.uv[0])
    for layout, axes in [("nhwc", (0, 1, 2)), ("nchw", (1, 2, 0))]:
        tensors = result(frame, resize | Format(layout=layout))
        assert largest_error(255 * tensors.array[0].transpose(axes), doubled[::2, ::2]) < 1e-3


def test_it_is_within_45_db_of_resizing_in_rgb_where_the_default_is_not():
    path = real_video("bench/street-1080p.mp4")
    options = ["-frames:v", 1, "-sws_flags", "accurate_rnd+full_chroma_int"]
    raw = ffmpeg("-i", path, *options, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    image = Image.frombytes("RGB", (1920, 1080), raw).resize((224, 224), Image.Resampling.BILINEAR)
    scores = []
    for full_chroma in (False, True):
        prepare = Resize(224, 224, full_chroma=full_chroma) | Format(dtype="uint8") | Take(1)
        (batch,) = anyio.run((Decode(path) | prepare).collect)
        scores.append(psnr(batch.array[0], np.asarray(image)))
    assert 40 < scores[0] < 45 <= scores[1]


@pytest.mark.parametrize("profile", ["host", "mlu", "fpga", "ascend"])
def test_a_letterbox_is_exact_on_odd_lines_on_any_device(profile):
    stage = Resize(20, 20, fit="letterbox", full_chroma=True) | Format(dtype="uint8")
    picture = result(flat_frame(40, 20, 120, 240, 20), stage, Device(profile)).array[0]
    assert np.flatnonzero(picture.any(axis=(1, 2))).tolist() == list(range(5, 15))
    assert len(np.unique(picture[5:15].reshape(-1, 3), axis=0)) == 1


def test_its_frames_are_nv12():
    batch = result(noise_frame(40, 40), Resize(7, 5, full_chroma=True))
    (frame,) = batch
    assert Frame(frame.y, frame.uv).width == 7
    assert frame.uv[0, 1] == int(batch.uv[0, :2, 1:4:2].mean() + 0.5)
    assert frame.uv[2, 6] == batch.uv[0, 4, 12]
    with pytest.raises(InputError, match="do not make 1 4:2:0 frames"):
        FrameBatch(batch.y, batch.uv, batch.infos, ["bt601"], ["full"])
