import contextlib
import gc
import random
from dataclasses import replace

import anyio
import numpy as np
import pytest

from stages import (
    Activation,
    CallbackSink,
    Concat,
    Decode,
    Dequantize,
    Format,
    MluResize,
    NpySink,
    Pad,
    Quantize,
    Reorder,
    Resize,
    ResizeAttr,
    Split,
    Tile,
    TopK,
)
from streamkit import (
    ArgumentError,
    Buffer,
    Cost,
    Device,
    DeviceCopyError,
    DeviceError,
    DeviceLaunchError,
    DeviceLostError,
    DeviceMemoryError,
    Faults,
    Fork,
    Inlet,
    Map,
    Merge,
    Profile,
    Source,
    Take,
    Unbatch,
    Window,
    Zip,
)
from streamkit.tensor import Quant
from streamkit.testing import assert_no_leaks
from tests.support.clocks import settle, virtual
from tests.support.media import noise_frame, write_clip
from tests.support.parts import Boom, assert_balanced, then_silent

CARDS = ["mlu", "ascend", "fpga", "npu"]
FRAMES = [noise_frame(*size, n) for n, size in enumerate([(854, 480), (300, 300), (62, 90)] * 3)]
SOURCE, QUANT = Source(FRAMES), Quant.asymmetric("uint8", 0.02, 100)


def small(batch_size=4, **keywords):
    return Resize(50, 38, batch_size=batch_size, **keywords)


def card(**changes):
    return replace(Profile.named("mlu"), **changes)


PIPELINES = {
    "frames": SOURCE | small(fit="letterbox", cores=8, channel=3),
    "zip": Zip(SOURCE | small(3) | Format(align=4), SOURCE | small(2, fit="crop") | Format())
    | Concat(align="fpga"),
    "fork": SOURCE
    | small(fit="letterbox")
    | Fork(
        Format(quant=QUANT, layout="nchw"),
        Format(quant=Quant.asymmetric("uint8", 0.01, 0), layout="nchw"),
    )
    | Concat(align=8),
    "tensors": SOURCE
    | small()
    | Format(dtype="float16", align=4)
    | Quantize(QUANT)
    | Pad.same(3)
    | Reorder("nchw", channels=[2, 0])
    | Activation("tanh")
    | Split(2)
    | Concat()
    | Dequantize()
    | Format(align="fpga")
    | TopK(1),
    "host between": Merge(SOURCE | Tile(200, 200) | small())
    | Unbatch()
    | Map(lambda f: f)
    | Format(dtype="uint8")
    | Buffer(2)
    | Window(2)
    | Take(9),
    "arrays": Source([np.ones((3, 5, 7), "f4")]) | Format(align="fpga", mean=2),
}


def values(item):
    if isinstance(item, tuple | list):
        return [values(member) for member in item]
    arrays = [item.array] if hasattr(item, "array") else [item.y, item.uv]
    assert all(type(array) is np.ndarray for array in arrays)
    return [(a.shape, a.tobytes()) for a in arrays], [i.geometry for i in item.infos]


@pytest.mark.parametrize("profile", CARDS)
@pytest.mark.parametrize("name", PIPELINES)
async def test_the_built_in_stages_pass_clean_with_the_hosts_values(name, profile):
    device = Device(profile)
    async with assert_no_leaks(device):
        results = await PIPELINES[name].collect(device)
    assert values(results) == values(await PIPELINES[name].collect()) != []
    assert device.stats().host_to_device > 0 < device.stats().device_to_host


@pytest.mark.parametrize("profile", CARDS)
async def test_from_a_video_to_a_file_with_one_copy_each_way(tmp_path, profile):
    prepare = Decode(write_clip(tmp_path / "a.mp4", 16)) | small(8) | Format()
    device = Device(profile)
    await (prepare | NpySink(tmp_path / "card.npy")).run(device)
    await (prepare | NpySink(tmp_path / "host.npy")).run()
    assert (tmp_path / "card.npy").read_bytes() == (tmp_path / "host.npy").read_bytes()
    stats = device.stats()
    assert (stats.host_to_device, stats.launches, stats.device_to_host) == (2, 4, 2)
    assert stats.copied_bytes == 16 * (64 * 48 * 3 // 2 + 50 * 38 * 3 * 4)


@pytest.mark.parametrize("profile", CARDS)
async def test_mlu_resize_on_a_card(profile):
    attr = ResizeAttr(src_w=854, src_h=480, dst_w=300, dst_h=300)
    outputs = []
    for device, into in [
        (Device(), ()),
        (Device(profile), ()),
        (Device(profile), np.zeros((2, 90000), "u1")),
    ]:
        async with MluResize(attr, device=device) as op:
            await op.batch_up(FRAMES[0].y, FRAMES[0].uv)
            outputs.append(b"".join(a.tobytes() for a in await op.sync_one_output(*into)))
    assert len(set(outputs)) == 1


@pytest.mark.parametrize(
    ("profile", "nbytes"), [("ascend", 622080), ("mlu", 645120), ("fpga", 622592)]
)
async def test_planes_take_the_devices_strides_and_alignment(profile, nbytes):
    device = Device(profile)
    planes = await device.empty(((480, 854), "u1"), ((240, 854), "u1"))
    assert device.stats().memory == nbytes
    assert all(device.native(p).ctypes.data % device.profile.alignment == 0 for p in planes)


async def test_copies_of_each_kind_are_queued_and_counted():
    device = Device("mlu")
    async with device.queue() as queue:
        first, second = await device.empty(((5,), "i4"), ((5,), "i4"))
        result = np.zeros(5, "i4")
        for target, source in [
            (first, np.arange(5, dtype="i4")),
            (second, first),
            (result, second),
        ]:
            event = await queue.copy(target, source)
        await event
        with pytest.raises(ArgumentError, match=r"the source is int32 \(4,\)"):
            await queue.copy(first, result[1:])
    stats = device.stats()
    assert result.tolist() == [0, 1, 2, 3, 4]
    assert (
        stats.host_to_device,
        stats.device_to_device,
        stats.device_to_host,
        stats.copied_bytes,
    ) == (1, 1, 1, 60)


@pytest.mark.parametrize(
    ("source", "target", "rule"),
    [
        ((8, 8), (10, 10), "at least 10x6"),
        ((33, 32), (16, 16), "even"),
        ((400, 32), (10, 10), "factor"),
        ((8194, 16), (800, 16), "at most"),
    ],
)
async def test_a_resize_that_the_card_cannot_do_is_refused(source, target, rule):
    with pytest.raises(DeviceError, match=f"the 'ascend' device cannot resize .*{rule}"):
        await (Source([noise_frame(*source)]) | Resize(*target)).run(Device("ascend"))


def test_profiles_are_data_to_query_and_extend():
    device = Device(card(name="mine", version=(1, 1, 30), features=frozenset({"int4"})))
    assert (1, 1, 7) < device.profile.version < (1, 2, 0)
    assert "int4" in device.profile.features - Device("mlu").profile.features
    for bad in ({"memory": 0}, {"alignment": 12}, {"cores": 0}, {"kernels": {"a": 1}}):
        with pytest.raises(ArgumentError, match=r"^Profile: "):
            card(**bad)
    for make in (lambda: Cost(-1), lambda: Faults(copy=2)):
        with pytest.raises(ArgumentError):
            make()


@virtual
async def test_a_full_device_makes_allocation_wait():
    device = Device(card(memory=128))
    first, _second = await device.allocate(1), await device.allocate(64)
    with anyio.move_on_after(1) as scope:
        await device.allocate(1)
    assert scope.cancelled_caught
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(device.allocate, 64)
        await settle()
        first.free()
    with pytest.raises(
        DeviceMemoryError, match=r"192 bytes .* can never fit: .* has 128 bytes, and holds 64 from"
    ):
        await device.allocate(129)


ONE = noise_frame(64, 64)
TO_TENSORS = Source([ONE] * 60) | Resize(64, 64) | Format()  # 6,144 bytes twice, and 49,152


@virtual
async def test_little_memory_is_back_pressure_for_a_slow_consumer():
    device = Device(card(memory=200_000))
    async with TO_TENSORS.open(device, keep_on_device=True) as run:
        count = 0
        async for batch in run:
            await anyio.sleep(5)
            count += len(batch)
            del batch
    assert (count, device.stats().device_to_host) == (60, 0)
    assert 150_000 < device.stats().peak_memory <= 200_000


@pytest.mark.parametrize("memory", [60_000, 70_000, 100_000])
@virtual
async def test_a_budget_that_holds_one_step_at_a_time_is_enough(memory):
    assert len(await TO_TENSORS.collect(Device(card(memory=memory)))) == 60


@pytest.mark.parametrize("source", [Source([ONE] * 60), Source(lambda: then_silent([ONE]))])
@virtual
async def test_a_budget_too_small_to_move_names_the_sizes_and_the_holders(source):
    device = Device(card(memory=50_000))
    message = r"49,152 bytes for 'Format' would wait for ever.* 50,000 bytes, .* from 'Resize'"
    async with assert_no_leaks(device):
        with pytest.raises(DeviceMemoryError, match=message):
            await (source | Resize(64, 64) | Format()).run(device)


@virtual
async def test_results_kept_on_the_device_count_against_it():
    with pytest.raises(DeviceMemoryError, match="from the app"):
        async with TO_TENSORS.open(Device(card(memory=400_000)), keep_on_device=True) as run:
            _ = [batch async for batch in run]


@pytest.mark.parametrize("profile", ["host", "mlu"])
@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("allocate", DeviceMemoryError),
        ("copy", DeviceCopyError),
        ("launch", DeviceLaunchError),
        ("lost", DeviceLostError),
    ],
)
@pytest.mark.sweep
async def test_injected_faults_end_in_the_stages_policy_with_nothing_leaked(profile, kind, error):
    if (profile, kind) == ("host", "copy"):
        pytest.skip("the host makes no copies")
    stages, failures = Resize(16, 16, batch_size=2) | Format(), []

    def handler(failure):
        failures.append(type(failure.error))

    async def run(**policy):
        device = Device(profile, faults=Faults(seed=3, **{kind: 0.2}))
        async with assert_no_leaks(device):
            stats = None
            with contextlib.suppress(error):
                stats = await (Source([ONE] * 40) | stages.configure(**policy)).run(device)
            if profile == "host":  # where an error's traceback may keep arrays, as any variable may
                gc.collect()
        return stats

    assert await run() is None
    skipped, handled = await run(on_error="skip"), await run(on_error=handler)
    assert set(failures) == {error}
    assert_balanced(skipped, "Source")
    assert skipped["consumer"].consumed + sum(s.failed for s in skipped.stages) == 40
    assert skipped["consumer"].consumed < 40
    if kind != "lost":
        assert [s.failed for s in skipped.stages] == [s.failed for s in handled.stages]
        assert (await run(retries=9))["consumer"].consumed == 40


async def test_a_failed_copy_frees_what_it_allocated():
    device = Device("mlu", faults=Faults(copy=1))
    async with device.queue() as queue:
        with pytest.raises(DeviceCopyError, match="could not complete the copy") as caught:
            await queue.upload(np.zeros(9))
    assert (device.stats().peak_memory, device.stats().memory, caught.value.status) == (128, 0, 2)


async def test_callers_and_callbacks_get_host_arrays():
    seen = []
    await (Source([ONE]) | Format() | CallbackSink(seen.append)).run(Device("mlu"))
    async with (Inlet() | Format()).open(Device("mlu")) as run:
        assert values(await run.call(ONE)) == values(seen[0])


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep
@virtual
async def test_any_budget_ends_in_the_hosts_values_or_in_an_error_and_ample_ones_work(seed):
    pick = random.Random(seed).choice
    source = Source([noise_frame(32, 32, n) for n in range(pick([3, 25]))])

    def view():
        return (
            Resize(16, 16, batch_size=pick([1, 2, 5]))
            | Format()
            | pick([Buffer(3), Activation("relu")])
        )

    pipeline = pick(
        [
            source | view(),
            source | view() | Map(lambda batch: batch) | Dequantize(),
            source | Fork(view(), view()) | Concat(),
            Zip(source | view(), source | view()) | Concat(align=8),
        ]
    )
    expected = values(await (pipeline | Unbatch()).collect())
    for memory in (5_000, 20_000, 45_000, 70_000, 150_000):
        device = Device(card(memory=memory, launch=0, transfer=Cost()))
        async with assert_no_leaks(device):
            try:
                assert values(await (pipeline | Unbatch()).collect(device)) == expected
            except DeviceMemoryError:
                assert memory < 150_000


@pytest.mark.parametrize("ending", ["break", "cancel", "drain", "error"])
@pytest.mark.parametrize("profile", ["mlu", "fpga"])
@pytest.mark.sweep
async def test_stopping_at_any_moment_leaves_no_buffer_and_trips_no_check(profile, ending):
    def check(batch):
        if ending == "error" and batch.infos[0].source:
            raise Boom

    view = Resize(16, 16, batch_size=3) | Format()
    pipeline = Source([ONE] * 99) | Fork(view, view | Buffer(4)) | Concat() | Map(check)
    for steps in range(0, 400, 23):
        device = Device(replace(Profile.named(profile), memory=300_000))
        async with assert_no_leaks(device):
            with contextlib.suppress(Boom), anyio.CancelScope() as scope:
                async with pipeline.open(device) as run:
                    for _ in range(steps):
                        await anyio.sleep(0)
                    if ending == "cancel":
                        scope.cancel()
                    if ending != "break":
                        await (run.wait() if ending == "cancel" else run.drain())
        assert_balanced(run.stats(), "Source")


async def test_a_shared_queue_must_be_on_the_runs_card():
    device = Device("mlu")
    pipeline = Source([ONE]) | (Resize(8, 8) | Format()).configure(queue=device.queue())
    assert len(await pipeline.collect(device)) == 1
    with pytest.raises(ArgumentError, match="its queue is on another device"):
        await pipeline.run()
