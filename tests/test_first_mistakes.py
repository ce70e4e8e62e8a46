"""What users of torchcodec, OpenCV, decord and ffmpeg write first, and what each is told."""

import base64
import io
import re

import anyio
import numpy as np
import pytest

import stages
import streamkit
from stages import Decode, Frame, VideoReader
from tests.support.media import write_clip

MISTAKES = {
    "for frame in Decode(path): pass": "with pipeline.open_blocking() as run",
    "aiter(Decode(path))": "async with pipeline.open() as run",
    "with Decode(path): pass": "with pipeline.open_blocking() as run",
    "with Decode(path).open(): pass": "with pipeline.open_blocking() as run",
    "for frame in Decode(path).open(): pass": "with pipeline.open_blocking() as run",
    "aiter(Decode(path).open())": "async with pipeline.open() as run",
    "for frame in Decode(path).open_blocking(): pass": "with pipeline.open_blocking() as run",
    "from streamkit import Decode": "from stages import Decode",
    "from stages import Map": "from streamkit import Map",
    "frame[:8, :8]": "to_rgb()",
    "frame[:8] = 0": "with_rgb(array)",
    "Decode(path).read()": "open_blocking()",
    "(Resize(8, 8) | Format()).run_blocking()": "needs a source before it",
    "path | Resize(8, 8)": "such as Decode(path)",
    "Resize(8, 8) | Decode(path)": "a source comes first",
    "Merge([Decode(path)])": "Merge(*pipelines)",
    "Decode(path) | Infer(len)": "A TensorBatch comes from Format",
    "Decode(path) | SegmentSink('recordings')": "comes from Demux",
    "Demux(path) | Resize(8, 8)": "DecodePackets after Demux",
    "run(Decode(path) | Map(np.asarray) | Resize(8, 8))": "Frame.from_rgb",
    "run(Decode(path) | Map(lambda frame: None) | VideoSink('out.mp4'))": "must return",
    "run(Decode(path) | Format() | JsonLinesSink('out.jsonl'))": "NpySink",
    "Resize(224)": "shortest_edge=",
    "Resize(224, -1)": "shortest_edge=",
    "Resize((224, 224))": "Resize(320, 180)",
    "Resize(size=(224, 224))": "Resize(width, height",
    "Format('nchw')": "layout='nchw'",
    "run(Decode(path) | Format(mean=(124, 116, 104), std=58))": "divide both by 255",
    "video.frames([0], transform=Format(mean=128))": "divide both by 255",
    "video.frames_at([video.info.duration])": "start from 0 to 1.9 s; video[-1] is the last",
    "video.read()": "for frame in video",
    "video.set(1, 10)": "video[n]",
    "video.release()": "close()",
    "video.metadata": "video.info",
    "video.get_batch([1])": "video.frames(indices)",
    "video.get_frames_played_at([1])": "video.frames_at(times)",
    "video.info.num_frames": "frame_count",
    "video.frames([0]).data": "batch.array",
    "video.frames([0])[0]": "index its array",
    "video.frames([0]).to('cuda')": "torch.from_dlpack(batch)",
    "frame.shape": "to_rgb()",
    "frame.time": "info.time",
    "VideoReader(path, device='cuda')": "decoding is on the CPU",
    "VideoReader(path, width=8, height=8)": "transform=Resize(width, height)",
    "VideoReader(path, num_threads=1)": "threads=",
    "Decode(0)": "Decode('/dev/video0')",
    "Decode(video[0])": "Frame.from_rgb",
    "Decode(io.StringIO())": "'rb'",
    "Decode(path, start='00:01:30')": "as 90",
    "Decode(path, batch_size=8)": "go to a Resize",
    "Decode(path, options={'ss': 1})": "start=",
    "VideoReader(path, options={'-probesize': 32})": "leave out the dash",
    "probe(path, options={'framerat': 5})": "has the option 'framerat'",
    "run(Decode('*.mp4'))": "give Merge a Decode of each",
    "run(Decode('~/absent.mp4'))": "expanduser",
    "run(Decode('v4l2src ! appsink'))": "GStreamer",
    "run(Decode('abfs://box/a.mp4'))": "give read_videos a filesystem",
    "VideoWriter('out.mp4', 0x7634706D, 30, (8, 8))": "VideoWriter(path, fps=30)",
    "VideoWriter('out.mp4', crf=23)": "options={'crf': 23}",
    "VideoWriter('out.mp4', codec='mp4v')": "leave it out",
    "VideoWriter('out.mp4', options={'b:v': '1M'})": "did you mean 'b'?",
    "VideoSink('out.mp4', options={'vf': 'hflip'})": "VideoFilter",
    "VideoWriter.release": "close()",
    "video.cut('out.mp4', '00:01')": "as 90",
    "video.cut('out.mp4', codec='copy')": "copied wherever it can be",
    "VideoFilter('-vf hflip')": "what follows -vf",
    "ImageSink('out_%04d.png')": "needs a folder",
    "preprocessing('google/vit-base-patch16-224')": "AutoImageProcessor.from_pretrained",
    "preprocessing(224)": "must be an image processor",
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_clip(path := tmp_path_factory.mktemp("first") / "a.mp4", frames=20, size=(64, 48))
    return str(path)


@pytest.mark.parametrize(("code", "advice"), MISTAKES.items())
def test_the_error_says_what_to_do(code, advice, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with VideoReader(path) as video:
        names = {"path": path, "video": video, "frame": Frame.from_rgb(video[0]), "np": np}
        names |= {"run": lambda pipeline: anyio.run(pipeline.run), "io": io}
        with pytest.raises(Exception, match=re.escape(advice)):
            exec(code, vars(streamkit) | vars(stages) | names)


@pytest.mark.parametrize(("head", "size"), [("data:video/mp4;base64,", 900), ("", 600_000)])
def test_data_as_text_is_not_repeated_in_its_error(head, size):
    with pytest.raises(streamkit.ArgumentError, match="give its bytes") as caught:
        Decode(head + base64.b64encode(bytes(size)).decode())
    assert len(str(caught.value)) < 200


def test_names_that_only_give_advice_are_not_offered(path):
    with VideoReader(path) as video:
        assert not hasattr(video, "release")
        assert {"release", "close"} & set(dir(video)) == {"close"}


def test_a_type_error_inside_a_constructor_gets_no_advice_about_its_arguments():
    class Odd:
        def __fspath__(self):
            raise TypeError("its own")

    with pytest.raises(TypeError, match=r"^its own$"):
        Decode(Odd())


def test_options_of_any_format_device_or_protocol_are_taken(path):
    options = {"probesize": 64, "ignore_editlist": 1}
    assert len(Decode(path, options=options).collect_blocking()) == 20
    Decode(path, options={"rtsp_transport": "udp", "rw_timeout": 1, "video_size": "8x8"})
