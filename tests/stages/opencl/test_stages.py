"""Pipelines give on an OpenCL device what they give on the host."""

import anyio
import numpy as np
import pytest

from stages import (
    Activation,
    Clips,
    Concat,
    Decode,
    Dequantize,
    Format,
    FrameBatch,
    Infer,
    MluResize,
    ModelError,
    Pad,
    Quantize,
    Reorder,
    Resize,
    ResizeAttr,
    Split,
    Synthetic,
    TensorBatch,
    Tile,
    TopK,
)
from stages.opencl._grid import SLOTS
from streamkit import Device, Fork, InputError, Map, Source, Stage
from streamkit.tensor import Quant
from streamkit.testing import check_backend
from tests.support.clips import write_moving
from tests.support.media import noise_frame, tensors
from tests.support.planes import HLG, write_noise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INT8 = Quant.symmetric("int8", 0.01)
FRAMES = [
    noise_frame(30, 20, 1, padding=3),
    noise_frame(17, 41, 2, color_matrix="bt709", color_range="full"),
    noise_frame(64, 9, 3, color_matrix="bt2020"),
]
PREPARED = Source(FRAMES) | Resize(12, 10, batch_size=3) | Format(mean=MEAN, std=STD, align=4)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4", frames=10)


def contents(item):
    if isinstance(item, tuple):
        return [contents(member) for member in item]
    if isinstance(item, FrameBatch):
        arrays = [item.y, item.uv, *(plane for frame in item for plane in frame.planes)]
    else:
        arrays = item.outputs.values() if hasattr(item, "outputs") else [item.array]
    assert all(type(array) is np.ndarray for array in arrays)
    return [(a.dtype, a.shape, a.tobytes()) for a in arrays], [i.geometry for i in item.infos]


async def check(pipeline, device, *, fallbacks=0):
    expected = [contents(item) for item in await pipeline.collect()]
    assert expected
    assert [contents(item) for item in await pipeline.collect(device)] == expected
    assert device.stats().fallbacks == fallbacks
    return device.stats()


class OnDevice(Stage):
    """Passes each item through `fn`, with its arrays in device memory."""

    input_memory = "device"

    def __init__(self, fn):
        self.fn = fn

    async def work(self, context):
        async def call(item):
            return await self.fn(context, item)

        await context.map(call)


async def test_the_main_job_is_one_launch_for_each_stage_and_batch(device, clip, monkeypatch):
    queues, launch = {}, device.backend.launch

    def note(queue, details):
        event = launch(queue, details)
        assert event.command_queue.int_ptr == queue.int_ptr
        queues.setdefault(details.kernel, set()).add(queue.int_ptr)
        return event

    monkeypatch.setattr(device.backend, "launch", note)
    prepare = Resize(33, 33, batch_size=4, fit="letterbox") | Format(mean=MEAN, std=STD)
    stats = await check(Decode(clip) | prepare, device)
    assert (stats.launches, stats.host_to_device, stats.device_to_host) == (6, 3, 3)
    assert len(queues["Resize"]) == len(queues["Format"]) == 1
    assert queues["Resize"] != queues["Format"]


async def test_branches_are_joined_on_the_device(device, clip):
    def branch(fit, color):
        return Resize(20, 20, batch_size=5, fit=fit) | Format(color=color, dtype="float16")

    joined = Fork(branch("crop", "bgr"), branch("letterbox", "gray")) | Concat(align=8)
    stats = await check(Decode(clip) | joined, device)
    assert (stats.launches, stats.device_to_host) == (10, 2)


@pytest.mark.parametrize(
    ("pipeline", "fallbacks"),
    [
        (Source(FRAMES) | Resize(21, 15, batch_size=3, fit="letterbox"), 0),
        (Source(FRAMES) | Resize(shortest_edge=8, full_chroma=True) | Format(quant=INT8), 0),
        (Source(FRAMES) | Format(layout="nchw", dtype="uint8"), 0),
        (Source(FRAMES[:1] * 2) | Format(batch_size=2), 0),
        (Source(FRAMES[:1]) | Tile(16, 16) | Resize(8, 8, batch_size=4), 0),
        (Synthetic(16, 16, seconds=0.1) | Resize(8, 8, batch_size=2) | Format(), 0),
        (PREPARED | Split(2, axis="w") | Concat(), 0),
        (PREPARED | Split(3) | Concat(quant=INT8), 1),
        (PREPARED | Format(layout="nchw", mean=0.5), 1),
        (PREPARED | Quantize(INT8) | Activation("relu") | Dequantize(), 3),
        (PREPARED | Reorder("nchw", channels=(2, 0)) | Pad.same(3) | TopK(1), 3),
        (PREPARED | Clips(2, step=1) | Infer(lambda clips: clips.sum(axis=1)), 0),
    ],
)
async def test_every_built_in_stage_works(device, pipeline, fallbacks):
    await check(pipeline, device, fallbacks=fallbacks)


@pytest.mark.parametrize(
    ("pixel_format", "tone_map", "resizes_on_host", "formats_on_host"),
    [
        ("yuv420p10le", False, 0, 0),
        ("yuv422p12le", False, 0, 0),
        ("yuv444p", False, 0, 0),
        ("gbrp", False, 1, 0),  # Only the resize that makes YUV of it.
        ("gbrp16le", False, 1, 0),
        ("gray16le", False, 3, 0),
        ("yuv420p10le", True, 3, 1),
    ],
)
async def test_a_source_keeps_its_depth_and_chroma(
    device, tmp_path, pixel_format, tone_map, resizes_on_host, formats_on_host
):
    name, tags = ("noise.mkv", HLG) if tone_map else ("noise.nut", {})
    path, _ = write_noise(tmp_path / name, pixel_format, frames=2, **tags)
    branches = Fork(
        Resize(18, 18, fit="letterbox", batch_size=2) | Format(mean=MEAN, std=STD),
        Resize(20, 11, interpolation="nearest", batch_size=2) | Format(dtype="uint16"),
        Resize(50, 9, interpolation="bicubic", full_chroma=True, batch_size=2),
        Format(dtype="uint16", layout="nchw", batch_size=2),
    )
    pipeline = Decode(path, tone_map=tone_map) | branches
    await check(pipeline, device, fallbacks=resizes_on_host + formats_on_host)


async def test_the_back_end_conforms(device, clip, driver_objects):
    def held():
        return sum(getattr(each, "size", 0) for each in driver_objects)

    branches = [Resize(9, 7, batch_size=4) | Format(color=color) for color in ("rgb", "gray")]
    pipeline = Decode(clip) | Fork(*branches) | Concat()
    await check_backend(device.backend, [pipeline], memory_in_use=held)


async def test_frames_that_are_each_in_a_buffer_of_their_own_share_a_batch(device):
    async def keep(context, frame):
        return frame

    frames = [noise_frame(6, 4, seed) for seed in range(SLOTS + 1)]
    await check(Source(frames) | OnDevice(keep) | Resize(3, 3, batch_size=len(frames)), device)


async def test_a_batch_that_fills_slowly_and_is_retried_by_rows_stays_on_the_device(device):
    async def slowly():
        for item in [*FRAMES, "no frame"]:
            await anyio.wait_all_tasks_blocked()
            yield item

    resize = Resize(4, 4, batch_size=4).configure(on_error="skip")
    expected = [contents(item) for item in await (Source(FRAMES) | Resize(4, 4)).collect()]
    assert [
        contents(item) for item in await (Source(slowly()) | resize).collect(device)
    ] == expected
    assert (device.stats().launches, device.stats().fallbacks) == (3, 0)


async def test_the_queued_resize_works(device):
    frame, results = FRAMES[0], []
    for each in (device, Device()):
        async with MluResize(ResizeAttr(src_w=30, src_h=20, dst_w=9, dst_h=7), device=each) as op:
            await op.batch_up(frame.y, frame.uv)
            results.append([plane.tobytes() for plane in await op.sync_one_output()])
    assert results[0] == results[1]
    assert (device.stats().launches, device.stats().fallbacks) == (1, 0)


async def test_a_device_that_divides_inexactly_leaves_quantising_to_the_host(device, monkeypatch):
    (program,) = device.backend.kernels["Format"].args
    monkeypatch.setattr(program, "divides_exactly", False)
    await check(Source(FRAMES[:1]) | Fork(Format(), Format(quant=INT8)), device, fallbacks=1)


async def test_a_stage_proved_on_the_simulator_runs_unchanged(device):
    def negate(source, target):
        np.negative(source, out=target)

    async def stage(context, batch):
        (out,) = await context.device.empty((batch.shape, batch.array.dtype))
        # A stage may use a built-in kernel's name for a function of its own.
        await context.queue.run(negate, batch.array, out, writes=out, kernel="Resize")
        await (await context.queue.copy(out[1:], out[:-1]))
        return TensorBatch(out[:, ::2], batch.infos)

    await check(PREPARED | OnDevice(stage), Device("mlu"))
    await check(PREPARED | OnDevice(stage), device, fallbacks=1)


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (Source(FRAMES), lambda plane: plane[:4], Resize(8, 8)),
        (Source(FRAMES), lambda plane: plane.astype(np.float32), Format()),
        (Source(FRAMES) | Resize(8, 8), lambda plane: plane[:, :2], Format()),
        (Source(FRAMES) | Resize(8, 8, batch_size=3), lambda plane: plane[:1], Format()),
    ],
)
async def test_planes_that_do_not_fit_never_reach_a_kernel(device, before, change, after):
    pipeline = before | Map(lambda item: item.map_arrays(change)) | after
    with pytest.raises((InputError, ValueError)) as on_host:
        await pipeline.collect()
    with pytest.raises(on_host.type) as on_device:
        await pipeline.collect(device)
    assert str(on_device.value) == str(on_host.value)
    assert device.stats().fallbacks


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("batch_size", [None, 2, 4])
async def test_a_model_is_given_pyopencl_arrays(cl, device, batch_size, concurrency):
    seen = []

    def model(array):
        seen.append((type(array), array.shape[0]))
        return {"same": array, "sums": [len(array)] * len(array)}

    shape = batch_size, 10, 12, 4
    infer = Infer(model, input_shape=shape, input_memory="device", concurrency=concurrency)
    stats = await check(PREPARED | infer, device)
    assert seen[-1] == (cl.array.Array, batch_size or 3)
    assert stats.device_to_host == 0


async def test_a_model_that_cannot_use_the_device_says_why(device):
    with pytest.raises(ModelError, match=r"cannot copy the model's pyopencl\.array\.Array of"):
        await (PREPARED | Infer(lambda x: x[:, 0], input_memory="device")).collect(device)


def test_torch_is_refused_for_want_of_dlpack(device):
    torch = pytest.importorskip("torch")
    pipeline = PREPARED | Infer(torch.nn.Identity(), input_memory="device")
    with pytest.raises(ModelError, match="has no DLPack"), pipeline.open_blocking(device) as run:
        next(run)


async def test_results_can_stay_on_the_device(cl, device):
    (expected,) = await PREPARED.collect()
    async with PREPARED.open(device, keep_on_device=True) as run:
        (batch,) = [batch async for batch in run]
    assert device.holds(batch.array)
    assert device.stats().device_to_host == 0
    native = batch.map_arrays(device.native)
    assert np.array_equal(native[1:].array.get(), expected.array[1:])
    assert repr(native).startswith("<TensorBatch nhwc pyopencl.array.Array of float32")
    for each in (batch, native):
        with pytest.raises(BufferError, match="no DLPack"):
            np.from_dlpack(each)
    with pytest.raises(TypeError, match="copy that to the host first"):
        np.asarray(native)
    for stage in (Dequantize(), Format(), Clips(1), Infer(abs)):
        with pytest.raises(InputError, match=r"Device\.empty, not pyopencl"):
            await (Source([tensors(native.array)]) | stage).collect()
