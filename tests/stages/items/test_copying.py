"""Every item is a plain value: it can be kept, copied and pickled."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

from stages import (
    Decode,
    Format,
    Frame,
    FrameBatch,
    FrameInfo,
    Resize,
    Result,
    ResultBatch,
    Synthetic,
    TensorBatch,
)
from stages.items._info import Infos
from streamkit import Device, DeviceCheckError, Fork, Map, Source
from streamkit.tensor import Quant
from tests.support import ROOT
from tests.support.clips import write_moving
from tests.support.media import noise_frame, tensors
from tests.support.parts import same


def pickled(protocol):
    return lambda item: pickle.loads(pickle.dumps(item, protocol))


def pickled_out_of_band(item):
    buffers = []
    data = pickle.dumps(item, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytearray(buffer.raw()) for buffer in buffers])


WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "out of band": pickled_out_of_band}
WAYS |= {f"protocol {n}": pickled(n) for n in range(pickle.HIGHEST_PROTOCOL + 1)}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4", frames=300)


def first(pipeline):
    with pipeline.open_blocking() as run:
        return next(iter(run))


def make_items(clip):
    resize = Resize(33, 21, batch_size=4, fit="letterbox")
    kept = first(Decode(clip, keep_frame=True))
    quantised = first(Decode(clip) | resize | Format(quant=Quant.symmetric("int8", 0.01), align=4))
    assert quantised.fpga_scale.shape == (4, 2)
    results = ResultBatch(
        {"score": np.arange(4.0), "boxes": np.broadcast_to(np.arange(5), (4, 5))}, [kept.info] * 4
    )
    return {
        "planar frame": first(Decode(clip)),
        "padded frame": noise_frame(7, 5, padding=3, color_matrix="bt709", color_range="full"),
        "broadcast frame": first(Synthetic(6, 4, seconds=1)),
        "crop": kept.crop((10, 10, 31, 20)),
        "kept frame": kept,
        "info": kept.info,
        "batch of two runs": first(Decode(clip) | Resize(33, 21, batch_size=50, fit="letterbox")),
        "fused batch": first(Decode(clip) | resize),
        "slice of a fused batch": first(Decode(clip) | resize)[1:3],
        "empty batch": first(Decode(clip) | resize)[:0],
        "4:4:4 batch": first(Decode(clip) | Resize(9, 9, full_chroma=True)),
        "batch": first(Decode(clip, keep_frame=True) | resize),
        "tensors": quantised,
        "forked tensors": first(Decode(clip) | resize | Format() | Fork(Map(same), Map(same)))[0],
        "results": results,
        "result": next(iter(results)),
    }


def facts(value):
    """Return all that the public attributes tell, with each array's bytes and writability."""
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), value.tobytes(), value.flags.writeable
    if isinstance(value, tuple | Infos):
        return [facts(member) for member in value]
    if isinstance(value, dict):
        return {key: facts(member) for key, member in value.items()}
    if not type(value).__module__.startswith("stages"):
        return value
    public = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return type(value), {name: facts(v) for name, v in public.items() if not callable(v)}


@pytest.mark.parametrize("way", WAYS)
def test_every_item_survives(clip, way):
    items = make_items(clip)
    twins = {name: WAYS[way](item) for name, item in items.items()}
    assert {Frame, FrameBatch, FrameInfo, Result, ResultBatch, TensorBatch} == {
        type(twin) for twin in twins.values()
    }
    # Format goes first, since reading `y` or `uv` may copy the planes.
    for name, item in items.items():
        if isinstance(item, Frame) or (isinstance(item, FrameBatch) and len(item)):
            ours, theirs = (first(Source([each]) | Format()) for each in (twins[name], item))
            assert np.array_equal(ours, theirs), name
        assert facts(twins[name]) == facts(item), name


def test_what_is_read_only_and_what_is_not(clip):
    """The comparison above would prove little if all arrays were alike."""
    items = pickled(4)(make_items(clip))
    assert items["tensors"].array.flags.writeable
    assert items["result"].outputs["score"].flags.writeable
    assert not items["result"].outputs["boxes"].flags.writeable
    assert not items["forked tensors"].array.flags.writeable
    assert not items["info"].frame.y.flags.writeable


@pytest.mark.parametrize("way", ["deepcopy", "protocol 4", "protocol 5"])
async def test_a_copy_keeps_its_pixels_when_the_memory_of_the_original_is_reused(clip, way):
    resize = Resize(16, 16)
    expected = await (Decode(clip) | Map(same) | resize | Format()).collect()
    async with (Decode(clip) | resize).open(Device(threads=1)) as run:
        twins = [WAYS[way](batch) async for batch in run]
    actual = await (Source(twins) | Format()).collect()
    assert np.array_equal(np.concatenate(actual), np.concatenate(expected))


def test_items_reach_another_process(clip):
    program = """
import pickle, sys, anyio
from stages import Format
from streamkit import Source
items = pickle.load(sys.stdin.buffer)
(tensors,) = anyio.run((Source([items["fused batch"]]) | Format()).collect)
pickle.dump((items, tensors), sys.stdout.buffer)
"""
    items = make_items(clip)
    reply = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps(items), cwd=ROOT
    )
    returned, formatted = pickle.loads(reply)
    assert np.array_equal(formatted, first(Source([items["fused batch"]]) | Format()))
    assert facts(returned) == facts(items)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickle_holds_only_the_pixels_of_its_item(tmp_path, protocol):
    clip = write_moving(tmp_path / "h264.mp4", frames=8, size=(322, 240))
    frame = first(Decode(clip))
    resize = Resize(99, 99, batch_size=8)
    batches = first(Decode(clip) | resize), first(Decode(clip) | Map(same) | resize)
    rows = tensors(np.zeros((8, 50, 50, 3)))
    results = ResultBatch({"mask": rows.array}, rows.infos)
    views = [frame, frame.crop((8, 8, 40, 40)), rows[2:3], results[1:2], next(iter(results))]
    for batch in batches:
        views += [batch[3:4], next(iter(batch))]
    for view in views:
        assert view.nbytes < len(pickle.dumps(view, protocol)) < view.nbytes + 1500
    kept = first(Decode(clip, keep_frame=True))
    assert len(pickle.dumps(kept, protocol)) < kept.nbytes + 1500


async def test_a_copy_of_device_memory_stays_on_the_device():
    pipeline = Source([noise_frame(16, 16)]) | Format()
    async with pipeline.open(device := Device("npu"), keep_on_device=True) as run:
        (batch,) = [batch async for batch in run]
    assert copy.copy(batch).array is batch.array
    twin = copy.deepcopy(batch)
    assert twin.shape == (1, 16, 16, 3)
    with pytest.raises(DeviceCheckError, match="the host's read"):
        np.asarray(twin.array)
    async with device.queue() as queue:
        await queue.run(np.copyto, batch.array, 0, writes=batch.array)
        (expected,) = await pipeline.collect()
        assert np.array_equal(await queue.download(twin.array), expected.array)


def shapes_seen(item):
    seen = []
    item.map_arrays(lambda array: seen.append(array.shape) or array)
    return seen


def test_map_arrays_sees_y_and_uv_whatever_the_source(clip):
    for make in (lambda: clip, lambda: io.BytesIO(clip.read_bytes())):
        assert shapes_seen(first(Decode(make()))) == [(64, 96), (32, 96)]
        assert shapes_seen(first(Decode(make())).crop((0, 0, 10, 6))) == [(6, 10), (3, 10)]
        for extra in ([], [Map(same)]):
            pipeline = Decode(make())
            for stage in [*extra, Resize(33, 21, batch_size=4)]:
                pipeline |= stage
            assert shapes_seen(first(pipeline)) == [(4, 21, 33), (4, 11, 34)]
    assert shapes_seen(noise_frame(96, 64)) == [(64, 96), (32, 96)]


def test_map_arrays_leaves_nothing_stale(clip):
    def top_left(array):
        return array[..., : array.shape[-2] // 2, : array.shape[-1] // 2]

    for item in (first(Decode(clip)), first(Decode(clip) | Resize(96, 64))):
        cut = item.map_arrays(top_left)
        assert (cut.width, cut.height, cut.nbytes) == (48, 32, 48 * 32 * 3 // 2)
        assert item.map_arrays(np.float32).nbytes == 4 * item.nbytes
        (whole,), (part,) = (anyio.run((Source([each]) | Format()).collect) for each in (item, cut))
        assert np.array_equal(part.array, whole.array[:, :32, :48])

    batch = tensors(np.full((1, 2, 2, 4), 127.0), channels=3)
    assert batch.fpga_scale.tolist() == [[1, 1]]
    assert batch.map_arrays(lambda array: 2 * array).fpga_scale.tolist() == [[2, 0.5]]
    assert [batch.map_arrays(lambda a, n=n: a[..., :n]).channels for n in (4, 3, 1)] == [3, 3, 1]
    assert batch.map_arrays(np.ravel).array.shape == (16,)


def test_the_pickles_of_format_version_2_still_open():
    """That release also stored what it made of each item: its `y`, and its tensors."""
    with (Path(__file__).parent / "stored" / "version-2.pickle").open("rb") as file:
        cases, results = pickle.load(file)
    for name, (item, y, is_writable, expected) in cases.items():
        actual = first(Source([item]) | Format())
        assert (actual.tobytes(), actual.infos) == (expected.tobytes(), expected.infos), name
        assert (item.y.tobytes(), item.y.flags.writeable) == (y.tobytes(), is_writable), name
    assert len(cases) == 6
    assert [(each.info.index, each.outputs["score"]) for each in results[1:]] == [(1, 1), (2, 2)]
    assert results.infos[2].frame.width == 16


def test_infos_act_as_a_tuple_and_are_built_once(clip):
    batch = first(Decode(clip) | Resize(8, 8, batch_size=40) | Format())
    infos = batch.infos
    assert batch[30:35].infos[4] is infos[34] is infos[-6]
    plain = tuple(infos)
    assert [(info.index, info.time) for info in plain] == [(n, n / 25) for n in range(40)]
    assert (infos, hash(infos), repr(infos)) == (plain, hash(plain), repr(plain))
    assert infos[:2] + infos[2:] == plain[:2] + infos[2:] == plain != infos[::-1]
    assert (infos[:1] * 2, infos.index(plain[7])) == (plain[:1] * 2, 7)
    assert type(pickle.loads(pickle.dumps(infos))) is tuple
