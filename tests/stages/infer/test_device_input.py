"""Models that are given a device's own arrays."""

import numpy as np
import pytest

from stages import Clips, Format, Infer, Resize
from streamkit import ArgumentError, Backend, Device, Profile, Source
from tests.support.media import noise_frame

FRAMES = Source([noise_frame(24, 16, seed) for seed in range(7)])
PREPARED = FRAMES | Resize(8, 6, batch_size=3) | Format(layout="nchw")


class SharedArray:
    """Like CuPy's arrays, this is not numpy's, and has DLPack."""

    def __init__(self, values):
        self.values = values
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class SharingBackend(Backend):
    profile = Profile(name="sharing", memory=1 << 20)

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def view(self, memory, shape, dtype, offset, strides):
        return SharedArray(np.ndarray(shape, dtype, memory, offset, strides))

    def copy(self, queue, target, source):
        np.copyto(getattr(target, "values", target), getattr(source, "values", source))


def collected(pipeline, *device, **options):
    with pipeline.open_blocking(*device, **options) as run:
        return list(run)


@pytest.mark.parametrize("profile", ["host", "mlu", "fpga"])
@pytest.mark.parametrize("fixed", [None, 2, 5])
async def test_a_model_of_any_batch_size_reads_the_device(profile, fixed):
    def model(array):
        assert len(array) == (fixed or len(array))
        # The second output would show padding that is not zero.
        return array.sum(axis=(2, 3)), np.full(len(array), array.max())

    def pipeline(memory):
        return PREPARED | Infer(model, input_shape=(fixed, 3, 6, 8), input_memory=memory)

    device = Device(profile)
    results = await pipeline("device").collect(device)
    for actual, expected in zip(results, await pipeline("host").collect(), strict=True):
        np.testing.assert_equal(actual.outputs, expected.outputs)
    assert (device.stats().device_to_host, device.stats().memory) == (0, 0)


def test_a_torch_module_shares_the_devices_memory():
    torch = pytest.importorskip("torch")
    device, module = Device(SharingBackend()), torch.nn.AdaptiveMaxPool2d(1)
    results = collected(PREPARED | Infer(module, input_memory="device"), device)
    for actual, batch in zip(results, collected(PREPARED), strict=True):
        assert np.array_equal(actual.outputs["output"], batch.array.max((2, 3), keepdims=True))
    assert device.stats().device_to_host == 0


@pytest.mark.parametrize("pipeline", [PREPARED, PREPARED | Clips(2)], ids=["tensors", "clips"])
async def test_a_batch_has_the_dlpack_of_its_back_end(pipeline):
    device, expected = Device(SharingBackend()), (await pipeline.collect())[0]
    async with device.queue() as queue:
        batch = await queue.upload(expected)
    native = batch.map_arrays(device.native)
    rebuilt = type(batch)(native.array, batch.infos, layout=batch.layout)
    for each in (batch, native, rebuilt):
        assert np.array_equal(np.from_dlpack(each), expected.array)
        assert np.shares_memory(np.from_dlpack(each), native.array.values)


def test_what_cannot_take_device_memory_is_refused():
    with pytest.raises(ArgumentError, match="an ONNX model is given host memory"):
        Infer("model.onnx", input_memory="device")
    with pytest.raises(ArgumentError, match="input_memory must be one of 'host', 'device'"):
        Infer(abs, input_memory="gpu")
