"""Video stages for streamkit: sources, resize, format, tensor stages, models and sinks.

Every item can be kept, copied and pickled. A deep copy or a pickle holds only the item's own
pixels, and those of any `info.frame`. Arrays that were read-only stay so. Download an item from a
card before pickling it. A batch takes slices, and its `len` is its real frames, since a short one
is never padded.

Limits:
    What is past a limit is refused before it is allocated, and the error names the limit.

    - A decoded frame: 8192 x 8192 pixels, in any shape. In FLV and MPEG-PS, FFmpeg decodes one
      frame to learn the size.
    - A side given to `Resize`, `MluResize`, `RawFrames` or `Synthetic`: 32,768 pixels.
    - One frame's tensor, with its padding: 8 GiB.
    - Any result or batch: what the process has left of the machine's memory, of its container's,
      and under `ulimit -v` and `-d`. A batch is judged by the frames that it really holds, so a
      very large `batch_size` takes a short video whole. On a card, the card's memory is the limit.
    - The limits that can be raised are arguments: `max_bytes`, `max_pixels` and `spool_bytes`.
"""

from typing import TYPE_CHECKING

import streamkit as _runtime
from stages._errors import (
    DecodeError,
    ModelError,
    OutputExistsError,
    SourceNotFoundError,
    SourceTimeoutError,
    TruncatedError,
)
from stages.decode._audio import DecodeAudio
from stages.decode._demux import Demux
from stages.decode._packets import DecodePackets
from stages.decode._stage import Decode
from stages.detect._stage import Detect
from stages.filters._stage import VideoFilter
from stages.infer._preprocessing import preprocessing
from stages.infer._stage import Infer
from stages.items._clip_batch import ClipBatch, ClipInfo
from stages.items._detections import Detections
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._info import FrameInfo, Geometry
from stages.items._packet import Packet, StreamInfo
from stages.items._results import Result, ResultBatch
from stages.items._shot import Shot
from stages.items._sound import Sound
from stages.items._tensor_batch import TensorBatch
from stages.media._video_info import VideoInfo
from stages.media.write._cutting import Cut
from stages.motion._stage import Motion, is_moving
from stages.prompting._inputs import async_video_inputs, video_inputs
from stages.prompting._metadata import VideoMetadata
from stages.reader._async_reader import AsyncVideoReader
from stages.reader._probe import probe
from stages.reader._reader import VideoReader
from stages.resize._augment import RandomFlip, RandomResizedCrop
from stages.resize._mlu import MluResize, ResizeAttr
from stages.resize._stage import Resize
from stages.resize._tile import Tile
from stages.shots._stage import Shots
from stages.sinks._callback import CallbackSink
from stages.sinks._clips import ClipSink
from stages.sinks._images import ImageSink
from stages.sinks._json_lines import JsonLinesSink
from stages.sinks._npy import NpySink
from stages.sinks._recorder import Recording
from stages.sinks._recordings import Recordings, Span
from stages.sinks._segments import SegmentSink
from stages.sinks._stream import StreamSink
from stages.sinks._video import VideoSink
from stages.sinks._writer import VideoWriter
from stages.sources._raw import RawFrames, RawTensors
from stages.sources._synthetic import Synthetic
from stages.tensors._arranging import Pad, Reorder, Split
from stages.tensors._clips import Clips
from stages.tensors._concat import Concat
from stages.tensors._format import Format
from stages.tensors._values import Activation, Dequantize, Quantize, TopK

__all__ = [
    "Activation",
    "AsyncVideoReader",
    "CallbackSink",
    "ClipBatch",
    "ClipInfo",
    "ClipSink",
    "Clips",
    "Concat",
    "Cut",
    "Decode",
    "DecodeAudio",
    "DecodeError",
    "DecodePackets",
    "Demux",
    "Dequantize",
    "Detect",
    "Detections",
    "Format",
    "Frame",
    "FrameBatch",
    "FrameInfo",
    "Geometry",
    "ImageSink",
    "Infer",
    "JsonLinesSink",
    "MluResize",
    "ModelError",
    "Motion",
    "NpySink",
    "OutputExistsError",
    "Packet",
    "Pad",
    "Quantize",
    "RandomFlip",
    "RandomResizedCrop",
    "RawFrames",
    "RawTensors",
    "Recording",
    "Recordings",
    "Reorder",
    "Resize",
    "ResizeAttr",
    "Result",
    "ResultBatch",
    "SegmentSink",
    "Shot",
    "Shots",
    "Sound",
    "SourceNotFoundError",
    "SourceTimeoutError",
    "Span",
    "Split",
    "StreamInfo",
    "StreamSink",
    "Synthetic",
    "TensorBatch",
    "Tile",
    "TopK",
    "TruncatedError",
    "VideoFilter",
    "VideoInfo",
    "VideoMetadata",
    "VideoReader",
    "VideoSink",
    "VideoWriter",
    "async_video_inputs",
    "is_moving",
    "preprocessing",
    "probe",
    "video_inputs",
]

if not TYPE_CHECKING:  # Type checkers must go on refusing unknown names.

    def __getattr__(name):
        # An `import` statement would replace the message of an AttributeError with its own.
        if name in _runtime.__all__:
            raise ImportError(f"{name} is part of the runtime: `from streamkit import {name}`")
        raise AttributeError(f"module 'stages' has no attribute {name!r}")
