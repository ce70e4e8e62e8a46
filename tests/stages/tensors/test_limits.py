"""Sizes that cannot work are refused before their memory is taken."""

import numpy as np
import pytest

from stages import (
    Concat,
    Decode,
    Format,
    MluResize,
    Pad,
    RawFrames,
    RawTensors,
    Resize,
    ResizeAttr,
    Synthetic,
    _limits,
)
from streamkit import ArgumentError, Device, Source
from streamkit.tensor import TensorSpec
from tests.support.media import noise_frame, tensors, write_clip

HUGE = 10**400
ONE_TENSOR = "one frame's tensor would take .* the limit is 8 GiB"


@pytest.fixture
def one_megabyte(monkeypatch):
    for name in ("total_memory", "memory_left"):
        monkeypatch.setattr(_limits, name, lambda: (10**6, "the machine's memory"))


@pytest.mark.parametrize(
    ("item", "stages", "owner"),
    [
        (noise_frame(8, 8), Resize(32768, 32768) | Format(), r"Resize \| Format"),
        (noise_frame(64, 64), Format(align=10**7), "Format"),
        (np.zeros((3, 64, 64)), Format(align=10**7), "Format"),
        (tensors(np.zeros((1, 8, 8, 3))), Pad(top=10**5, left=10**5), "Pad"),
        (tensors(np.zeros((1, 8, 8, 3))), Pad.same(10**5), "Pad"),
        ((tensors(np.zeros((1, 64, 64, 3))),) * 2, Concat(align=10**7), "Concat"),
    ],
)
async def test_a_huge_tensor_is_refused_with_nothing_allocated(item, stages, owner):
    device = Device()
    with pytest.raises(ArgumentError, match=f"^{owner}: {ONE_TENSOR}"):
        await (Source([item]) | stages).run(device)
    assert device.stats().peak_memory == 0


async def test_a_decoder_does_not_start_on_a_size_that_is_refused(tmp_path, monkeypatch):
    buffers = []
    monkeypatch.setattr("stages.transform._renderer.empty_stack", lambda *a: buffers.append(a))
    with pytest.raises(ArgumentError, match=ONE_TENSOR):
        await (Decode(write_clip(tmp_path / "a.mp4")) | Resize(32768, 32768) | Format()).run()
    assert not buffers


async def test_a_huge_batch_size_takes_a_short_video_whole(tmp_path):
    frames = Source([noise_frame(8, 8)] * 5)
    (tmp_path / "a.bin").write_bytes(bytes(5))
    for pipeline in (
        frames | Resize(8, 8, batch_size=HUGE) | Format(),
        frames | Format(batch_size=HUGE),
        RawTensors(tmp_path / "a.bin", TensorSpec((1, 1, 1), "uint8"), batch_size=HUGE),
    ):
        assert list(map(len, await pipeline.collect())) == [5]


async def test_a_batch_beyond_the_memory_is_refused_as_soon_as_it_is(one_megabyte, tmp_path):
    endless = Synthetic(8, 8, seconds=1e300)
    with pytest.raises(ArgumentError, match=r"^Resize: a batch of 67 would take 1,005,000"):
        await (endless | Resize(100, 100, batch_size=HUGE)).run()
    with pytest.raises(ArgumentError, match=r"^Resize \| Format: a batch of 9 "):
        await (endless | Resize(100, 100, batch_size=HUGE) | Format()).run()
    with pytest.raises(ArgumentError, match=r"^Format: a batch of 9 "):
        await (Synthetic(100, 100, seconds=1) | Format(batch_size=9)).run()
    (tmp_path / "a.bin").write_bytes(bytes(3 * 10**6))
    with pytest.raises(ArgumentError, match=r"^RawTensors: a batch of 300 "):
        await RawTensors(
            tmp_path / "a.bin", TensorSpec((100, 100, 1), "uint8"), batch_size=999
        ).run()
    with pytest.raises(ArgumentError, match=r"^RawFrames: a batch of 1 would"):
        await RawFrames(tmp_path / "a.bin", 2, 2, width_stride=10**6).run()
    async with MluResize(ResizeAttr(src_w=2, src_h=2, dst_w=1000, dst_h=1000)) as resize:
        await resize.batch_up(bytes(4), bytes(2))
        with pytest.raises(ArgumentError, match=r"^MluResize: a batch of 1 would"):
            await resize.flush()


async def test_a_batch_that_just_fits_is_made(one_megabyte):
    batches = await (Synthetic(8, 8, seconds=4) | Resize(100, 100, batch_size=66)).collect()
    assert list(map(len, batches)) == [66, 34]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resize(32769, 8),
        lambda: Resize(8, 8, crop_fraction=1e-9),
        lambda: Resize(8, 8, crop_fraction=HUGE),
        lambda: Resize(8, 8, batch_timeout=HUGE),
        lambda: Format(align=HUGE),
        lambda: Format(mean=HUGE),
        lambda: Concat(align=HUGE),
        lambda: Pad(left=HUGE),
        lambda: Pad(value=HUGE),
        lambda: Pad.same(HUGE),
        lambda: Synthetic(8, 8, seconds=1e308, fps=1e308),
        lambda: Synthetic(8, 8, seconds=HUGE),
        lambda: Synthetic(8, 8, seconds=1, threads=10**9),
        lambda: RawFrames("a.yuv", 8, 8, fps=HUGE),
    ],
)
def test_numbers_that_can_never_work_are_refused_at_once(make):
    with pytest.raises(ArgumentError):
        make()
