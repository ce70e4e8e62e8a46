"""Video stages for streamkit: sources, resize, format, tensor stages and sinks."""

from stages._errors import (
    DecodeError,
    OutputExistsError,
    SourceNotFoundError,
    SourceTimeoutError,
    TruncatedError,
)
from stages._format import Format
from stages._frame import Frame
from stages._frame_batch import FrameBatch
from stages._info import FrameInfo, Geometry
from stages._raw import RawFrames, RawTensors
from stages._synthetic import Synthetic
from stages._tensor_batch import TensorBatch
from stages._tile import Tile
from stages.decode._stage import Decode
from stages.resize._mlu import MluResize, ResizeAttr
from stages.resize._stage import Resize
from stages.sinks._callback import CallbackSink
from stages.sinks._npy import NpySink
from stages.tensors._arranging import Pad, Reorder, Split
from stages.tensors._concat import Concat
from stages.tensors._values import Activation, Dequantize, Quantize, TopK

__all__ = [
    "Activation",
    "CallbackSink",
    "Concat",
    "Decode",
    "DecodeError",
    "Dequantize",
    "Format",
    "Frame",
    "FrameBatch",
    "FrameInfo",
    "Geometry",
    "MluResize",
    "NpySink",
    "OutputExistsError",
    "Pad",
    "Quantize",
    "RawFrames",
    "RawTensors",
    "Reorder",
    "Resize",
    "ResizeAttr",
    "SourceNotFoundError",
    "SourceTimeoutError",
    "Split",
    "Synthetic",
    "TensorBatch",
    "Tile",
    "TopK",
    "TruncatedError",
]
