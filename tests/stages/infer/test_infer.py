import sys
import threading

import anyio
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from stages import Format, Infer, ModelError, Resize, ResultBatch
from stages.infer._models import keep_sessions
from streamkit import ArgumentError, Batcher, Device, Fork, Inlet, InputError, Map, Source, Unbatch
from streamkit.tensor import Quant
from tests.support.media import noise_frame, tensors
from tests.support.models import means
from tests.support.parts import Boom, Gate, until

FRAMES = Source([noise_frame(24, 16, seed) for seed in range(7)])
KEPT = []  # the leak check must pass while these are alive


def prepared(batch_size=3, size=(8, 6), **keywords):
    return FRAMES | Resize(*size, batch_size=batch_size) | Format(**{"layout": "nchw"} | keywords)


async def expected():
    return np.concatenate([b.array for b in await prepared().collect()]).mean((2, 3), np.float64)


@pytest.mark.parametrize("fixed", ["n", 1, 2, 5])
@pytest.mark.parametrize("concurrency", [1, 3])
async def test_any_batch_fits_a_model_of_any_batch_size(tmp_path, fixed, concurrency):
    (tmp_path / "m.onnx").write_bytes(means((fixed, 3, 6, 8)))
    batches = await (prepared() | Infer(tmp_path / "m.onnx", concurrency=concurrency)).collect()
    assert [len(batch) for batch in batches] == [3, 3, 1]
    results = [result for batch in batches for result in batch]
    assert np.allclose([r.outputs["logits"] for r in results], await expected(), atol=1e-6)
    assert [r.outputs["peak"] for r in results] == [r.outputs["logits"].max() for r in results]
    assert (len(batches[0][1:]), batches[0][1:].infos) == (2, batches[0].infos[1:])


async def test_a_session_and_a_card_give_the_same():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(means(), options)
    for device in (None, Device("mlu")):
        batches = await (prepared() | Infer(session)).collect(device)
        assert np.allclose(np.concatenate([b.outputs["logits"] for b in batches]), await expected())


@pytest.mark.parametrize(
    ("shape", "kind", "advice"),
    [
        (("n", 6, 8, 3), "FLOAT", 'Format(layout="nhwc", dtype="float32")'),
        (("n", "h", "w", 3), "UINT8", 'Format(layout="nhwc", dtype="uint8")'),
        ((1, 3, 32, 48), "FLOAT", 'Resize(48, 32) | Format(layout="nchw", dtype="float32")'),
        ((1, 1, 6, 8), "FLOAT16", 'Format(color="gray", layout="nchw", dtype="float16")'),
        (
            (1, 20, 20, 16),
            "FLOAT",
            'Resize(20, 20) | Format(layout="nhwc", align=16, dtype="float32")',
        ),
        ((1, 3, 6, 8), "INT8", 'Format(layout="nchw", quant=Quant.symmetric("int8", scale))'),
    ],
)
async def test_a_misfit_names_the_stages_that_fit_and_they_do(shape, kind, advice):
    infer = Infer(means(shape, kind=getattr(TensorProto, kind)), threads=1)
    with pytest.raises(ModelError, match=r"given float32 nchw of shape \(3, 3, 6, 8\)") as caught:
        await (prepared() | infer).run()
    assert str(caught.value).endswith(f"; {advice} would fit")
    assert "in stage 'Infer'" in caught.value.__notes__[0]
    fitting = eval(advice, {"Resize": Resize, "Format": Format, "Quant": Quant, "scale": 0.01})
    source = FRAMES if advice.startswith("Resize") else FRAMES | Resize(8, 6)
    assert len(await (source | fitting | infer).collect()) == 7


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent.onnx", "'absent.onnx': there is no such file"),
        (b"junk", "cannot load the model's bytes"),
        (means(inputs=("pixels", "mask")), "one input of four axes, and has pixels .*, mask"),
        (means(kind=TensorProto.INT64), "no Format gives that"),
        (lambda array: array.sum(), r"output 'output' has shape \(\) for a batch of 3"),
    ],
    ids=range(5),
)
async def test_models_that_cannot_serve(model, message):
    with pytest.raises(ModelError, match=message):
        await (prepared() | Infer(model, threads=1)).run()


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="extra 'onnx'"):
        await (prepared() | Infer(means())).run()


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda a: a[:, 0], ["output"]),
        (lambda a: (a[:, 0], a[:, 1]), ["output_0", "output_1"]),
        (lambda a: {"x": a[:, 0], "unset": None}, ["x"]),
        (lambda a: [np.zeros((n, 4)) for n in range(len(a))], ["output"]),
    ],
)
async def test_a_function_is_padded_for_and_its_outputs_are_named(model, names):
    seen = []
    infer = Infer(lambda a: seen.append(a.shape) or model(a), input_shape=(2, 3, None, None))
    batches = await (prepared() | infer).collect()
    assert set(seen) == {(2, 3, 6, 8)}
    assert [[(n, len(a)) for n, a in b.outputs.items()] for b in batches] == [
        [(name, count) for name in names] for count in (3, 3, 1)
    ]


async def outputs_of(model, frames, **keywords):
    batch = tensors(np.arange(frames * 12, dtype="f4").reshape(frames, 3, 2, 2), layout="nchw")
    (results,) = await (Source([batch]) | Infer(model, **keywords)).collect()
    return batch.array, results.outputs


@pytest.mark.parametrize("frames", [1, 2, 3])
@pytest.mark.parametrize(
    ("model", "factors"),
    [
        (lambda a: {"x": a, "states": (a * 2, a * 3)}, {"x": 1, "states_0": 2, "states_1": 3}),
        (lambda a: (a, (a * 2,)), {"output_0": 1, "output_1_0": 2}),
        (
            lambda a: {"past": ((a, a * 2), (None, a))},
            {"past_0_0": 1, "past_0_1": 2, "past_1_1": 1},
        ),
        (lambda a: {"heads": {"depth": a * 2}}, {"heads_depth": 2}),
    ],
)
async def test_each_layer_is_an_output_whatever_the_batch_size(model, factors, frames):
    array, outputs = await outputs_of(model, frames)
    assert {name: value.tolist() for name, value in outputs.items()} == {
        name: (array * factor).tolist() for name, factor in factors.items()
    }


async def test_a_tuple_of_numbers_or_words_is_rows_and_a_doubtful_one_is_refused():
    _, outputs = await outputs_of(lambda a: {"label": ("cat", "dog")}, 2)
    assert outputs["label"].tolist() == ["cat", "dog"]
    for model in (lambda a: {"x": tuple(a)}, lambda a: {"x": ({"a": a}, {})}):
        with pytest.raises(ModelError, match="the tuple 'x' may hold an entry for each frame, or"):
            await outputs_of(model, 2)
    with pytest.raises(ModelError, match="would both be named 'x_0'"):
        await outputs_of(lambda a: {"x_0": a, "x": (a * 2,)}, 2)


async def test_an_onnx_models_bfloat16_becomes_float32():
    nodes = [
        helper.make_node("Neg", ["x"], ["plain"]),
        helper.make_node("Cast", ["plain"], ["half"], to=TensorProto.BFLOAT16),
    ]
    x, plain = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("x", "plain"))
    half = helper.make_tensor_value_info("half", TensorProto.BFLOAT16, None)
    graph = helper.make_graph(nodes, "negate", [x], [plain, half])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    array, outputs = await outputs_of(model.SerializeToString(), 2, threads=1)
    assert [(a.dtype, a.tolist()) for a in outputs.values()] == [("f4", (-array).tolist())] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_torchs_types_that_numpy_lacks_become_float32(dtype):
    torch = pytest.importorskip("torch")
    values = torch.tensor([[1.5, -0.25], [4096, 0]]).to(getattr(torch, dtype))
    _, outputs = anyio.run(outputs_of, lambda a: {"x": values, "layers": (values, values)}, 2)
    expected = ("f4", [[1.5, -0.25], [4096, 0]])
    assert [(array.dtype, array.tolist()) for array in outputs.values()] == [expected] * 3


async def test_providers_get_their_options_and_a_kept_session_is_only_for_the_same(monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    class Session(real):
        def __init__(self, *arguments, providers):
            asked.append(providers)
            super().__init__(*arguments, providers=providers)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    keep_sessions(device := Device())
    choices = [[("CPUExecutionProvider", {"use_arena": n})] for n in (0, 1)]
    for providers in (*choices, [list(choices[0][0])]):
        batches = await (prepared() | Infer(means(), threads=1, providers=providers)).collect(
            device
        )
        assert np.allclose(np.concatenate([b.outputs["logits"] for b in batches]), await expected())
    assert asked == choices
    with pytest.raises(ArgumentError, match=r"Infer: providers must be a list of names or \(name"):
        Infer(means(), providers=choices[0][0])


async def test_tensors_reach_a_model_and_other_libraries_with_no_copy():
    batch = tensors(np.ones((2, 4, 4, 3), np.float32))
    (results,) = await (Source([batch]) | Infer(lambda array: array)).collect()
    for array in (results.outputs["output"], np.asarray(batch), np.from_dlpack(batch)):
        assert np.shares_memory(array, batch.array)
    assert not np.shares_memory(np.array(batch), batch.array)
    assert np.asarray(batch, np.float64).dtype == np.float64


async def test_it_overlaps_with_what_comes_before_and_keeps_to_the_budget():
    gate, before = Gate(), []
    pipeline = prepared(1) | Map(lambda batch: before.append(1) or batch) | Infer(gate, threads=1)
    async with pipeline.open(Device(threads=2)) as run:
        await until(lambda: len(before) == 7)
        gate.opened.set()
        assert len([batch async for batch in run]) == 7
    lock = threading.Lock()

    def alone(array):
        assert lock.acquire(blocking=False)
        threading.Event().wait(0.002)
        lock.release()
        return array

    await (prepared(1) | Fork(Infer(alone, threads=2), Infer(alone))).run(Device(threads=2))


async def test_callers_get_their_own_results_and_a_run_keeps_none_of_the_models_threads():
    KEPT.append(infer := Infer(means(), threads=2))
    stages = Resize(8, 6, batch_size=4, batch_timeout=0) | Format(layout="nchw") | infer
    async with (Inlet() | stages | Unbatch()).open() as run:
        result = await run.call(noise_frame(24, 16, 1))
    assert np.allclose(result.outputs["logits"], (await expected())[1])
    with pytest.raises(ModelError) as caught:
        await (prepared(layout="nhwc") | infer).run()
    KEPT.append(caught.value)


async def test_a_models_own_error_arrives_as_itself_and_bad_input_is_named():
    def failing(array):
        raise Boom

    with pytest.raises(Boom):
        await (prepared() | Infer(failing)).run()
    with pytest.raises(InputError, match="Infer takes a TensorBatch, not list"):
        await (Source([1]) | Batcher(1) | Map(lambda x: x) | Infer(failing)).run()
    with pytest.raises(InputError, match="for 0 frames"):
        ResultBatch({"x": np.zeros(1)}, [])
    for bad in ({"model": 5}, {"input_shape": (1, 2)}, {"input_dtype": "x"}, {"threads": 0}):
        with pytest.raises(ArgumentError, match=f"Infer: {next(iter(bad))} "):
            Infer(**{"model": failing} | bad)


async def test_a_call_of_onnx_runtime_is_stopped_with_the_run_and_not_abandoned():
    def info(name, kind):
        return helper.make_tensor_value_info(name, kind, None if kind == real else [])

    real, flag = TensorProto.FLOAT, TensorProto.BOOL
    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])]
    given = [info("n", TensorProto.INT64), info("go", flag), info("a", real)]
    body = helper.make_graph(steps, "body", given, [info("on", flag), info("b", real)])
    turns = helper.make_tensor("turns", TensorProto.INT64, [], [10**12])
    go = helper.make_tensor("yes", flag, [], [True])
    loop = helper.make_node("Loop", ["turns", "yes", "x"], ["y"], body=body)
    graph = helper.make_graph([loop], "endless", [info("x", real)], [info("y", real)], [turns, go])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    async with (prepared() | Infer(model.SerializeToString())).open() as run:
        await until(lambda: run.stats()["Infer"].entered)
        await anyio.sleep(0.1)
    assert run.stats()["Infer"].abandoned == 0
