"""Video stages for streamkit: decode, resize, format, concat and sinks."""

from stages._concat import Concat
from stages._errors import DecodeError, OutputExistsError, SourceNotFoundError
from stages._format import Format
from stages._frame import Frame, FrameBatch
from stages._info import FrameInfo, Geometry
from stages._tensor_batch import TensorBatch
from stages.decode._stage import Decode
from stages.resize._mlu import MluResize, ResizeAttr
from stages.resize._stage import Resize
from stages.sinks._callback import CallbackSink
from stages.sinks._npy import NpySink

__all__ = [
    "CallbackSink",
    "Concat",
    "Decode",
    "DecodeError",
    "Format",
    "Frame",
    "FrameBatch",
    "FrameInfo",
    "Geometry",
    "MluResize",
    "NpySink",
    "OutputExistsError",
    "Resize",
    "ResizeAttr",
    "SourceNotFoundError",
    "TensorBatch",
]
