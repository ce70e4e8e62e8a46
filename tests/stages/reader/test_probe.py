import dataclasses
import json
import subprocess
from fractions import Fraction

import pytest
from PIL import Image

from stages import Decode, DecodeError, SourceNotFoundError, VideoReader, probe, video_inputs
from stages.media.codec._codec import Codec
from streamkit import Map
from tests.stages.decode.test_decode import samples
from tests.support import oddities
from tests.support.clips import CODINGS, Unseekable, packet_places, write_moving
from tests.support.media import ffmpeg, real_video
from tests.support.servers import file_server, web_server


def check(path):
    """Compare both kinds of probe with a whole read, and return them."""
    infos = (Decode(path, on_damage="skip") | Map(lambda frame: frame.info)).collect_blocking()
    first, quick, exact = infos[0], probe(path), probe(path, exact=True, on_damage="skip")
    for facts in (quick, exact):
        for name in ("width", "height", "pixel_aspect", "hdr"):
            assert getattr(facts, name) == getattr(first, name), name
    assert exact.frame_count == len(infos)
    assert quick.frame_count in (None, len(infos))
    assert infos[-1].time < exact.duration <= infos[-1].time + 2
    measured = {"frame_count": len(infos), "duration": exact.duration, "fps": exact.fps}
    assert dataclasses.replace(quick, **measured) == exact
    assert exact.fps == quick.fps or exact.fps == pytest.approx(len(infos) / exact.duration, 0.05)
    return quick, exact


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.sweep
def test_every_coding(tmp_path, name):
    quick, exact = check(write_moving(tmp_path / name, frames=50))
    assert (exact.fps, exact.duration, exact.has_audio) == (25, pytest.approx(2), False)
    assert quick.frame_count == (50 if name.endswith("mp4") else None)
    assert quick.duration is None if name.endswith("h264") else abs(quick.duration - 2) < 0.15


@pytest.mark.parametrize("name", samples())
@pytest.mark.sweep
def test_real_videos_against_a_whole_read_and_ffprobe(name):
    path = real_video(name)
    if name.endswith((".mp3", ".flac")):
        with pytest.raises(DecodeError, match="it has no video stream"):
            probe(path)
        return
    facts, _ = check(path)
    ffmpeg("-version")
    command = ["ffprobe", "-v", "quiet", "-of", "json", "-show_streams", path]
    streams = json.loads(subprocess.check_output(command))["streams"]
    video = [each for each in streams if each["codec_type"] == "video"][facts.stream]
    assert facts.codec == video["codec_name"]
    assert facts.pixel_format.replace("j", "") == video["pix_fmt"].replace("j", "")
    sounds = [(int(s["sample_rate"]), s["channels"]) for s in streams if s["codec_type"] == "audio"]
    assert (facts.audio_rate, facts.audio_channels) in (sounds or [(None, 0)])


def test_a_count_is_given_only_where_it_is_sure(tmp_path):
    for path in (
        oddities.two_edits(tmp_path, "open.mp4"),
        oddities.hidden_frames(tmp_path, "mp4"),
        oddities.spliced_hevc(tmp_path, "mp4"),
    ):
        assert check(path)[0].frame_count is None
    path = write_moving(tmp_path / "no-b.mp4", movflags="faststart")
    ffmpeg("-ss", 0.7, "-i", path, "-c", "copy", tmp_path / "edited.mp4")
    assert check(tmp_path / "edited.mp4")[0].frame_count == 82
    path.write_bytes(path.read_bytes()[: packet_places(path)[30][0]])
    assert [facts.frame_count for facts in check(path)] == [None, 30]
    Image.new("RGB", (9, 7)).save(tmp_path / "a.png")
    assert check(tmp_path / "a.png")[0].frame_count == 1


def test_rotation_start_and_a_placeholder_length(tmp_path, clip):
    turned = probe(oddities.rotated_by_sei(write_moving(tmp_path / "h264.mp4", frames=5)))
    assert (turned.width, turned.height) == (64, 96)
    ffmpeg("-i", clip, "-c", "copy", "-output_ts_offset", 7.5, tmp_path / "late.mkv")
    assert [(f.start_time, f.duration) for f in check(tmp_path / "late.mkv")] == [(7.5, 4)] * 2
    piped = ffmpeg("-i", clip, "-f", "avi", "-")
    assert (probe(piped).duration, probe(piped, exact=True).duration) == (None, 4)


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4"])
def test_no_picture_of_an_mp4_is_decoded(tmp_path, name, monkeypatch):
    path, sent, send = write_moving(tmp_path / name, 5, (640, 480)), [], Codec._send
    monkeypatch.setattr(Codec, "_send", lambda s, p: sent.append(p.size if p else 0) or send(s, p))
    assert probe(path).pixel_format == "yuv420p"
    assert 0 < sum(sent) < packet_places(path)[0][1] / 5


def test_every_kind_of_source(tmp_path, clip):
    facts = probe(clip)
    with file_server(clip.parent) as server, VideoReader(clip) as video:
        assert probe(f"{server.url}/{clip.name}") == probe(clip.read_bytes()) == facts == video.info
    stream = write_moving(tmp_path / "h264.ts").read_bytes()
    assert probe(Unseekable(stream)).width == 96
    assert probe(Unseekable(stream), exact=True).frame_count == 100
    with web_server(tmp_path) as server:
        camera = probe(f"{server.url}/mjpeg")
        assert (camera.width, camera.duration, camera.frame_count) == (64, None, None)
        with pytest.raises(DecodeError, match=r"probe cannot read .* it is live"):
            probe(f"{server.url}/mjpeg", exact=True)
    with pytest.raises(SourceNotFoundError):
        probe(tmp_path / "absent.mp4")
    with pytest.raises(DecodeError, match="Is a directory"):
        probe(tmp_path)


@pytest.mark.parametrize("name", ["h264.mkv", "h264.flv"])
def test_the_exact_rate_is_the_average_and_an_even_one_is_the_headers(tmp_path, name):
    times = [round(1000 * (n + n // 2 * 2) / 60) for n in range(30)]  # in pairs, on a grid of 60
    path = write_moving(tmp_path / name, rate=60, times=times)
    config = {"video_processor_type": "VideoMAEVideoProcessor"}
    (metadata,) = video_inputs(config, path, num_frames=1, return_metadata=True)["video_metadata"]
    assert probe(path, exact=True).fps == metadata.fps == pytest.approx(31, abs=0.6)
    even = write_moving(tmp_path / name, 30, rate=Fraction(30000, 1001))
    assert probe(even, exact=True).fps == 30000 / 1001
