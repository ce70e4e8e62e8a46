import gc
import random

import av
import numpy as np
import pytest

from stages import AsyncVideoReader, DecodeError, VideoReader
from stages.media.codec._sound import SoundReader
from streamkit import ArgumentError
from streamkit.testing import assert_no_leaks
from tests.support.clips import overwrite
from tests.support.media import ffmpeg, real_video


def flash_and_beep(path, codec, video_start, sound_start):
    """Both come 4 s into the file, whose two streams start at different times."""
    flash, beep = 4 - video_start, 4 - sound_start
    video = f"color=black:s=32x32:r=25:d=6,geq=lum='if(lt(abs(T-{flash}),0.01),235,16)'"
    sound = f"aevalsrc='0.5*sin(2*PI*1000*t)*between(t,{beep},{beep + 0.2})':s=48000:d=6"
    inputs = ["-itsoffset", video_start, "-f", "lavfi", "-i", video]
    inputs += ["-itsoffset", sound_start, "-f", "lavfi", "-i", sound]
    ffmpeg(*inputs, "-vsync", "passthrough", "-c:v", "libx264", "-g", 25, "-c:a", codec, path)
    return path


def onset(samples, rate):
    return np.flatnonzero(np.abs(samples[0]) > 0.2)[0] / rate


@pytest.mark.parametrize(("video_start", "sound_start"), [(0, 0.7), (1.2, 0), (0.4, 1.5)])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "aac"), ("a.mkv", "flac"), ("a.ts", "mp2"), ("a.mov", "pcm_s16le")],
)
@pytest.mark.sweep
def test_the_beep_comes_with_the_flash(tmp_path, name, codec, video_start, sound_start):
    with VideoReader(flash_and_beep(tmp_path / name, codec, video_start, sound_start)) as video:
        frames = video.frames(slice(None))
        flash = frames.infos[frames.array.mean((1, 2, 3)).argmax()].time
        assert flash == pytest.approx(4 - video_start)
        whole = video.audio()
        assert (whole.dtype, whole.shape) == (np.float32, (1, round(video.info.duration * 48000)))
        assert onset(whole, 48000) == pytest.approx(flash, abs=0.002)
        part = video.audio(flash - 0.5, flash + 0.5, rate=16000, channels=2)
        assert part.shape == (2, 16000)
        assert onset(part, 16000) == pytest.approx(0.5, abs=0.002)


def test_sound_follows_the_video_across_a_new_clock(tmp_path):
    data = flash_and_beep(tmp_path / "a.ts", "mp2", 0, 0.7).read_bytes()
    with VideoReader(data * 2) as video:
        frames = video.frames(range(150, 300))
        assert frames.infos[frames.array.mean((1, 2, 3)).argmax()].time == 10
        assert onset(video.audio(9, 11, rate=8000), 8000) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (16000, 1), (48000, 2)])
def test_the_samples_are_ffmpegs_and_a_part_is_that_of_the_whole(tmp_path, rate, channels):
    path, sound = tmp_path / "a.mov", "aevalsrc='sin(900*t*t)/2|cos(2000*t)/3':s=44100:d=5"
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=32x32:d=5", "-f", "lavfi", "-i", sound]
    ffmpeg(*inputs, "-c:a", "pcm_f32le", path)
    raw = ffmpeg("-i", path, "-ar", rate, "-ac", channels, "-f", "s16le", "-")
    theirs = np.frombuffer(raw, np.int16).reshape(-1, channels).T / 2**15
    with VideoReader(path) as video:
        whole = video.audio(rate=rate, channels=channels)
        part = video.audio(3.1234, 4.5, rate=rate, channels=channels)
    assert whole.shape == theirs.shape
    assert np.abs(whole - theirs)[:, 99:-99].max() < 1e-4
    assert np.abs(part - whole[:, round(3.1234 * rate) : round(4.5 * rate)]).max() < 1e-5


def test_real_sound():
    path = real_video("ordinary/tc_nasa_13013.mp4")
    with VideoReader(path) as video:
        ours = video.audio(5, 9)
        rate, channels = video.info.audio_rate, video.info.audio_channels
    theirs = np.frombuffer(ffmpeg("-i", path, "-f", "f32le", "-"), np.float32).reshape(-1, channels)
    error = ours - theirs.T[:, 5 * rate : 9 * rate]
    assert np.square(error).mean() < 0.01 * np.square(ours).mean()


def test_what_cannot_be_given(tmp_path, clip):
    with VideoReader(clip) as silent, pytest.raises(DecodeError, match=r"sound .* it has none"):
        silent.audio()
    with VideoReader(flash_and_beep(tmp_path / "a.mkv", "flac", 0, 1)) as video:
        assert video.audio(6, 7).shape == (1, 48000)  # The sound outlasts the picture.
        assert video.audio(2, 2).shape == (1, 0)
        for stretch in ((-1, 1), (5, 8), (9, None), (0, 1e300)):
            with pytest.raises(IndexError, match="its sound is from 0 to 7 s"):
                video.audio(*stretch)
        for bad in ({"start": 2, "end": 1}, {"rate": 0}, {"channels": 99}):
            with pytest.raises(ArgumentError, match=f"VideoReader: {next(iter(bad))} "):
                video.audio(**bad)


@pytest.mark.parametrize(
    ("name", "codec", "channels"),
    [
        ("a.mkv", "libopus", 2),
        ("a.avi", "pcm_s16le", 2),
        ("a.mkv", "pcm_s16le", 3),
        ("a.mp4", "ac3", 6),
    ],
)
async def test_any_layout_is_mixed_and_no_thread_is_left(tmp_path, name, codec, channels):
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=32x32:d=3", "-f", "lavfi", "-i", "sine=1000:d=3"]
    ffmpeg(*inputs, "-c:v", "mpeg4", "-c:a", codec, "-ac", channels, tmp_path / name)
    gc.disable()
    try:
        async with assert_no_leaks(), AsyncVideoReader(tmp_path / name) as video:
            assert len(await video.audio(0, 1)) == channels
            (mono,) = await video.audio(1.5, 2.5, rate=8000, channels=1)
    finally:
        gc.enable()
    assert np.abs(np.fft.rfft(mono)).argmax() == 1000


def with_noise(path, *options, seconds=25, sound=None):
    """The sound is noise, so that no shift of it goes unseen."""
    sound = sound or f"anoisesrc=r=44100:d={seconds}:seed=1"
    inputs = ["-f", "lavfi", "-i", f"color=s=16x16:r=5:d={seconds}", "-f", "lavfi", "-i", sound]
    ffmpeg(*inputs, "-c:v", "libx264", "-g", 5, *options, path)
    return path


AAC = "-c:a", "aac", "-aac_coder", "fast", "-aac_pns", 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", AAC),
        ("a.mp4", AAC),
        ("rounded.mp4", AAC),
        ("a.flv", ("-c:a", "libmp3lame")),
        ("a.ts", ("-c:a", "mp2")),
        ("a.mkv", ("-c:a", "libvorbis")),
        ("a.mkv", ("-c:a", "flac")),
        ("a.avi", ("-c:a", "pcm_s16le", "-bf", 0)),
    ],
)
def test_a_part_is_a_slice_of_the_whole_however_it_is_stamped(tmp_path, name, options):
    path = with_noise(tmp_path / name.replace("rounded.mp4", "a.mkv"), *options)
    if name == "rounded.mp4":
        ffmpeg("-i", path, "-c", "copy", path := tmp_path / name)
    with VideoReader(path) as video:
        whole = video.audio()
        with VideoReader(path) as fresh:  # It has counted no samples yet.
            for reader, start in [(video, 3.3), (video, 23.7), (fresh, 23.1), (fresh, 13.9)]:
                part = reader.audio(start, start + 0.5)
                assert np.abs(part - whole[:, round(start * 44100) :][:, :22050]).max() < 1e-3
    assert np.abs(whole[:, 44100:-44100]).reshape(-1, 20).max(axis=1).min() > 0.01  # no gaps


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_late_part_is_found_by_a_seek(tmp_path, name, monkeypatch):
    read, packets = [], SoundReader._packets
    with VideoReader(with_noise(tmp_path / name, *AAC)) as video:
        if name == "a.mkv":
            video.audio(24, 25)
        monkeypatch.setattr(
            SoundReader, "_packets", lambda *given: (read.append(p) or p for p in packets(*given))
        )
        video.audio(22, 23)
    assert 43 < len(read) < 6 * 43


@pytest.mark.parametrize("layout", ["stereo", "5.1", "7.1"])
def test_a_mix_is_no_louder_than_its_channels(tmp_path, layout):
    sound = f"aevalsrc=0.9*sin(2*PI*250*t):c={layout}:s=16000:d=1"
    with VideoReader(
        with_noise(tmp_path / "a.mkv", "-c:a", "flac", seconds=1, sound=sound)
    ) as video:
        assert video.audio(channels=1).max() == pytest.approx(0.9, abs=0.01)
        assert video.audio(rate=8000)[:, 99:-99].max() == pytest.approx(0.9, abs=0.01)


def test_sound_that_outlasts_a_broadcasts_picture_or_starts_late_in_it(tmp_path):
    long = with_noise(tmp_path / "a.ts", "-c:a", "mp2", seconds=1, sound="sine=d=4")
    with VideoReader(long) as video:
        assert video.audio(2.5, 3.5).max() > 0.1
        with pytest.raises(IndexError, match=r"its sound is from 0 to 4\.0"):
            video.audio(4, 5)
    inputs = ["-f", "lavfi", "-i", "color=s=16x16:d=20", "-itsoffset", 17, "-f", "lavfi"]
    ffmpeg(*inputs, "-i", "sine=d=2", *AAC, "-max_interleave_delta", 0, late := tmp_path / "b.ts")
    with VideoReader(late) as video:
        assert not video.info.audio_rate
        assert onset(2 * video.audio(rate=8000), 8000) == pytest.approx(17, abs=0.005)


def test_sound_that_changes_its_rate_and_layout_stays_in_step(tmp_path):
    parts = [flash_and_beep(tmp_path / "a.ts", "mp2", 0, 0), tmp_path / "b.ts"]
    ffmpeg("-i", parts[0], "-c:v", "copy", "-ar", 16000, "-ac", 2, "-output_ts_offset", 6, parts[1])
    with (
        VideoReader(b"".join(path.read_bytes() for path in parts)) as video,
        VideoReader(parts[1]) as alone,
    ):
        frames = video.frames(range(150, 300))
        flash = frames.infos[frames.array.mean((1, 2, 3)).argmax()].time
        expected = onset(alone.audio(3, 5, rate=48000, channels=1), 48000)
        assert onset(video.audio(flash - 1, flash + 1), 48000) == pytest.approx(expected, abs=5e-4)


def test_sound_that_is_cut_off_or_damaged(tmp_path):
    path = with_noise(
        tmp_path / "a.mp4", *AAC, "-movflags", "faststart", seconds=1, sound="anoisesrc=d=4"
    )
    data = path.read_bytes()
    with VideoReader(data[:-4000]) as video:
        assert len(video) == 5
        assert video.audio(1, 2).any()
        with pytest.raises(DecodeError, match=r"its sound|the sound of"):
            video.audio(3, 4)
    with VideoReader(data[:-4000], on_damage="skip") as video:
        assert not video.audio(3, 4)[:, -4800:].any()
    with av.open(path) as container:
        packet = [*container.demux(audio=0)][100]
    overwrite(path, packet.pos, b"\xff" * packet.size)
    with VideoReader(path) as video, pytest.raises(DecodeError, match=r"at 2\.1\d+ s: a packet"):
        video.audio(2, 3)
    with VideoReader(path, on_damage="skip") as video:
        assert video.audio(2, 3)[:, -4800:].any()


def test_seeded_damage_gives_sound_or_our_own_error(tmp_path):
    good = with_noise(tmp_path / "a.mp4", "-c:a", "libopus", seconds=4).read_bytes()
    chance, outcomes = random.Random(0), set()
    for _ in range(150):
        data = bytearray(good)
        data[chance.randrange(good.index(b"moov"), len(good))] = chance.randrange(256)
        try:
            with VideoReader(data) as video:
                outcomes.add(type(video.audio(2.5, 3, rate=8000)))
        except (DecodeError, IndexError) as error:
            outcomes.add(type(error))
    assert {np.ndarray, DecodeError} <= outcomes
