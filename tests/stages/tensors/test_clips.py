import importlib.util
import itertools
import pickle

import numpy as np
import onnxruntime  # noqa: F401 - Importing it starts a thread, which no test may leave behind.
import pytest

from stages import Clips, Decode, Format, FrameInfo, Infer, ModelError, Resize, TensorBatch, Tile
from stages.corpus._rows import rows_of
from streamkit import ArgumentError, Device, InputError, Map, Merge, Source
from tests.support.media import write_clip
from tests.support.models import means


def numbered(numbers, batch_size=3, source="a", layout="nchw", width=5):
    """Frame n is at n / 10 seconds, and each of its values is 100 n plus its place in CHW."""
    numbers, batches = list(numbers), []
    for start in range(0, len(numbers), batch_size):
        part = numbers[start : start + batch_size]
        array = np.stack([planes_of(n, width) for n in part])
        infos = [FrameInfo(source=source, index=n, time=n / 10, width=5, height=4) for n in part]
        array = array if layout == "nchw" else array.transpose(0, 2, 3, 1).copy()
        batches.append(TensorBatch(array, infos, layout=layout))
    return batches


def planes_of(n, width=5):
    return 100 * n + np.arange(12 * width, dtype=np.float32).reshape(3, 4, width)


async def run(pipeline):
    async with pipeline.open() as running:
        items = [item async for item in running]
    return items, running.stats()["Clips"]


def indices_of(batches):
    return [info.indices for batch in batches for info in batch.infos]


async def test_clips_and_counts_are_those_of_a_plain_loop():
    for count, size, step, given, made in itertools.product(
        (2, 11), (1, 4), (1, 3, 4, 6), (1, 5), (1, 2)
    ):
        clips = Clips(size, step=step, batch_size=made)
        batches, stats = await run(Source(numbered(range(count), given)) | clips)
        expected = [tuple(range(n, n + size)) for n in range(0, count - size + 1, step)]
        assert indices_of(batches) == expected
        assert all(len(batch) == made for batch in batches[:-1])
        for clip, numbers in zip((c for b in batches for c in b), expected, strict=True):
            assert np.array_equal(clip.array[0], [planes_of(n) for n in numbers])
            assert clip.infos[0].span == (numbers[0] / 10, numbers[-1] / 10)
        used = len({n for numbers in expected for n in numbers})
        assert (stats.consumed, stats.filtered, stats.discarded) == (used, count - used, 0)


@pytest.mark.parametrize("given", ["nchw", "nhwc"])
@pytest.mark.parametrize("layout", [None, "ntchw", "ncthw", "nthwc"])
def test_layouts(given, layout):
    with (Source(numbered(range(2), layout=given)) | Clips(2, layout=layout)).open_blocking() as r:
        (clip,) = r
    assert clip.layout == (layout or f"nt{given[1:]}")
    expected = np.einsum(f"ntchw->{clip.layout}", np.array([[planes_of(0), planes_of(1)]]))
    assert np.array_equal(np.asarray(clip), expected)
    assert clip.array.flags.c_contiguous
    assert np.shares_memory(np.from_dlpack(clip), clip.array)
    twin = pickle.loads(pickle.dumps(clip))
    assert (twin.infos, twin.layout, twin.array.tobytes()) == (
        clip.infos,
        clip.layout,
        expected.tobytes(),
    )


async def test_a_clip_never_mixes_sources_sizes_or_passes_of_a_video():
    merged = Merge(*(Source(numbered(range(5), 1, name)) for name in "ab"))
    batches, stats = await run(merged | Clips(2))
    found = sorted((b.infos[0].source, b.infos[0].indices) for b in batches)
    assert found == [(name, pair) for name in "ab" for pair in [(0, 1), (2, 3)]]
    assert stats.filtered == 2
    changing = numbered(range(3)) + numbered(range(3, 6), width=6) + numbered(range(3), width=6)
    batches, stats = await run(Source(changing) | Clips(2, batch_size=4))
    assert (indices_of(batches), stats.filtered) == ([(0, 1), (3, 4), (0, 1)], 3)


async def test_each_tile_has_clips_of_its_own(tmp_path):
    frames = Decode(write_clip(tmp_path / "a.mp4", frames=5)) | Tile(32, 48)
    batches, stats = await run(frames | Resize(8, 8, batch_size=3) | Format() | Clips(2))
    found = [(batch.infos[0].region[0], batch.infos[0].indices) for batch in batches]
    assert found == [(left, pair) for pair in [(0, 1), (2, 3)] for left in (0, 32)]
    assert (stats.consumed, stats.filtered) == (8, 2)


async def test_frames_that_wait_for_a_clip_are_discarded_when_the_run_fails():
    def fail_at_the_end():
        yield from numbered(range(6))
        raise KeyError

    with pytest.raises(KeyError):
        async with (Source(fail_at_the_end()) | Clips(4)).open() as running:
            _ = [clip async for clip in running]
    stats = running.stats()["Clips"]
    assert (stats.consumed, stats.filtered + stats.discarded) == (4, 2)


@pytest.mark.parametrize("profile", ["host", "fpga"])
async def test_each_result_carries_its_span(tmp_path, profile):
    video = Decode(write_clip(tmp_path / "a.mp4", frames=11))
    prepare = Resize(16, 8, batch_size=4) | Format(dtype="float16")
    model = Infer(lambda clips: clips[..., 0].mean((2, 3)))
    pipeline = video | prepare | Clips(4, step=3, batch_size=2) | model
    results = [result for batch in await pipeline.collect(Device(profile)) for result in batch]
    assert [result.span for result in results] == [(0, 0.3), (0.3, 0.6), (0.6, 0.9)]
    for result in results:
        seen = np.rint(result.outputs["output"].astype(float) * 219 / 4)
        assert seen.tolist() == list(result.info.indices)
        assert result.input_size == (16, 8)


async def test_an_onnx_model_with_a_fixed_batch_of_clips():
    model = Infer(means((2, 3, 4, "h", "w"), axes=(2, 3, 4)))
    clips = Source(numbered(range(12))) | Clips(4, layout="ncthw", batch_size=3)
    (batch,) = await (clips | model).collect()
    assert batch.outputs["logits"][:, 0].tolist() == [159.5, 559.5, 959.5]
    (rows,) = rows_of(batch)
    assert rows.columns["span"].tolist() == [[0, 0.3], [0.4, 0.7], [0.8, 1.1]]
    assert (rows.indices, rows.times) == ([0, 4, 8], [0, 0.4, 0.8])


@pytest.mark.parametrize(
    ("shape", "clips", "advice"),
    [
        (("n", 3, 8, 4, 5), Clips(4), r'dtype="float32"\) \| Clips\(8, layout="ncthw"\) would'),
        (("n", "t", 8, 8, 3), Clips(4), r'Resize\(8, 8\) .*"nhwc".* Clips\(4, layout="nthwc"\)'),
        (("n", 16, 3, 4, 5), Map(lambda batch: batch), r'Clips\(16, layout="ntchw"\) would fit'),
        (("n", 3, 4, 5), Clips(4), "with no Clips, would fit"),
    ],
)
async def test_a_misfit_names_the_stages_that_would_fit(shape, clips, advice):
    with pytest.raises(ModelError, match=advice):
        await (Source(numbered(range(4))) | clips | Infer(means(shape))).run()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_a_torch_module_that_starts_with_a_3d_convolution():
    import torch

    model, frames = Infer(torch.nn.Conv3d(3, 2, (4, 4, 5))), Source(numbered(range(4)))
    with (frames | Clips(4, layout="ncthw") | model).open_blocking() as results:
        assert next(results).outputs["output"].shape == (1, 2, 1, 1, 1)
    with (
        pytest.raises(ModelError, match='layout="ncthw"'),
        (frames | Clips(4) | model).open_blocking() as results,
    ):
        next(results)


async def test_bad_input():
    for arguments in ({"size": 0}, {"step": 0}, {"layout": "nchw"}, {"batch_size": 1.5}):
        with pytest.raises(ArgumentError, match=f"Clips: {next(iter(arguments))} must be"):
            Clips(**{"size": 2} | arguments)
    with pytest.raises(InputError, match="Clips takes a TensorBatch, not int"):
        await (Source([1]) | Clips(2)).run()
    with pytest.raises(ArgumentError, match=r"Clips: .* leaves this process"):
        await (Source(numbered(range(1), width=10_000)) | Clips(1 << 30)).run()
    (batch,) = await (
        Source(numbered(range(2))) | Clips(2) | Infer(lambda x: {"span": x})
    ).collect()
    with pytest.raises(InputError, match="a result is named 'span'"):
        list(rows_of(batch))
