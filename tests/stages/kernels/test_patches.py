import itertools

import numpy as np
import pytest

from stages.kernels._format import FormatJob, format_planes
from stages.kernels._patches import PatchJob, write_patches
from stages.transform._formatting import colour_table
from stages.transform._specs import FormatSpec
from streamkit import InputError
from tests.support.media import noise

COLOURS = colour_table(FormatSpec(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4)), "bt709", "limited")


def job_of(side, merge, full_chroma, frames=2):
    random, group = np.random.default_rng(side), side * merge
    height, width = 2 * group, 3 * group
    chroma = (height, 2 * width) if full_chroma else ((height + 1) // 2, width + width % 2)
    y, uv = noise(random, height, width, 5), noise(random, *chroma, 3)
    target = np.full((6 * merge**2, 3, frames, side, side), 7, np.float32)
    return PatchJob(y, uv, COLOURS, target, frames - 1, merge, full_chroma)


@pytest.mark.parametrize("full_chroma", [False, True])
def test_patches_are_the_format_kernels_values_in_groups(implementation, full_chroma):
    for side, merge, frames in itertools.product((1, 7, 8, 9, 14, 16, 22), (1, 2, 3), (1, 3)):
        write_patches(job := job_of(side, merge, full_chroma, frames))
        whole = np.empty((1, 3, *job.y.shape), np.float32)
        format_planes(FormatJob([job.y], [job.uv], [COLOURS], whole, full_chroma), planar=True)
        places = itertools.product(range(2), range(3), range(merge), range(merge))
        for patch, (row, column, down, across) in zip(job.target, places, strict=True):
            top, left = (row * merge + down) * side, (column * merge + across) * side
            assert np.array_equal(patch[:, -1], whole[0, :, top : top + side, left : left + side])
        assert (job.target[:, :, :-1] == 7).all()


def test_what_does_not_fit_never_reaches_the_kernel():
    job = job_of(14, 2, full_chroma=True)
    for change in (
        {"frame": 2},
        {"frame": -1},
        {"merge": 0},
        {"merge": 4},
        {"full_chroma": False},
        {"y": job.y[:, ::-1]},
        {"target": job.target[1:]},
        {"target": job.target[:, :, :1], "frame": 0},
        {"target": job.target.astype(np.float16)},
        {"colours": COLOURS[:1]},
    ):
        with pytest.raises(InputError):
            write_patches(job._replace(**change))
