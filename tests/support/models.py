"""Tiny ONNX models, and folders that look like exported ones."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper

COLOURS = ["red", "<b>green</b>", "blue"]
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}


def _model(nodes, shape, outputs, constants=(), kind=TensorProto.FLOAT, inputs=("pixels",)):
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(name, kind, shape) for name in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in dict(constants).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def means(shape=("n", 3, "h", "w"), axes=(2, 3), **keywords):
    """Its "logits" are each channel's mean, and its "peak" their largest."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["logits"], axes=axes, keepdims=0),
        helper.make_node("ReduceMax", ["logits"], ["peak"], axes=[-1], keepdims=0),
    ]
    return _model(nodes, shape, ["logits", "peak"], **keywords)


def detector():
    """It is sure of one box, over the middle half of the width and quarter of the height."""
    constants = {
        "zero": np.zeros((), np.float32),
        "axis": np.array([1]),
        "classes": np.array([[[9, 0, 0], [0, 0, 9]]], np.float32),
        "boxes": np.array([[[0.5, 0.5, 0.5, 0.25], [0.2, 0.5, 0.1, 0.1]]], np.float32),
    }
    nodes = [
        helper.make_node("ReduceMean", ["pixels"], ["mean"], axes=[1, 2, 3]),
        helper.make_node("Squeeze", ["mean", "axis"], ["rows"]),
        helper.make_node("Mul", ["rows", "zero"], ["zeros"]),
        helper.make_node("Add", ["zeros", "classes"], ["logits"]),
        helper.make_node("Add", ["zeros", "boxes"], ["pred_boxes"]),
    ]
    return _model(nodes, ("n", 3, "h", "w"), ["logits", "pred_boxes"], constants)


def write_folder(folder, detects=False):
    folder.mkdir()
    (folder / "model.onnx").write_bytes(detector() if detects else means())
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(COLOURS))}))
    processor = {"image_processor_type": "ViTImageProcessor", "size": 32}
    if detects:
        processor = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 800}}
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | processor))
    return folder
