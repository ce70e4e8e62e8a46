"""Torch's tensors go into a video, and torchcodec reads what we write."""

import pytest

from stages import Decode, VideoReader, VideoSink, VideoWriter
from tests.support.films import CLOSED, assert_plays, number_in, picture, sound, write_film

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bfloat16"])
def test_tensors_are_written(tmp_path, dtype):
    pictures = torch.stack([torch.from_numpy(picture(n)) for n in range(20)]).permute(0, 3, 1, 2)
    if dtype != "uint8":
        pictures = (pictures / 255).to(getattr(torch, dtype)).requires_grad_()
    with VideoWriter(tmp_path / "a.mp4") as video:
        video.write(pictures[:19], layout="nchw")
        video.write(pictures[19])
        video.write_audio(torch.from_numpy(sound(20)), 48000)
    assert_plays(tmp_path / "a.mp4", range(20))


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_torchcodec_finds_each_frame_from_time_zero(tmp_path, ending):
    decoders = pytest.importorskip("torchcodec.decoders")
    more = [*CLOSED, "-vf", "settb=1001/30000,setpts=N", "-r", "30000/1001"]
    film = write_film(tmp_path / "in.mp4", 75, more=more)
    (Decode(film) | VideoSink(tmp_path / f"sunk.{ending}")).run_blocking()
    with VideoReader(film) as video:
        assert video.cut(tmp_path / f"copied.{ending}", video.keyframes()[1]).copied
        video.cut(tmp_path / f"coded.{ending}", 1.001)
    for name, first in (("sunk", 0), ("copied", 25), ("coded", 30)):
        decoder = decoders.VideoDecoder(tmp_path / f"{name}.{ending}")
        assert number_in(decoder.get_frame_played_at(0).data[1].numpy()) == first
        assert [number_in(frame[1].numpy()) for frame in decoder[:]] == list(range(first, 75))
        assert decoder.metadata.average_fps == pytest.approx(29.97, abs=0.02)
