"""`VideoSink` keeps the sound of its frames' source, cut to their span and in step."""

import io
import signal
import subprocess
import sys

import pytest

from stages import Decode, DecodePackets, Demux, Format, Frame, Resize, VideoSink
from stages.media import _source_sound
from streamkit import Fork, Map, Merge, PerSource, Take
from tests.stages.sinks.recordings import events_of, stored
from tests.support import ROOT
from tests.support.clips import Unseekable
from tests.support.films import (
    CLOSED,
    assert_plays,
    by_opencv,
    facts,
    has_beep,
    listen,
    watch,
    write_film,
)
from tests.support.media import ffmpeg
from tests.support.parts import Boom
from tests.support.servers import file_server
from tests.support.systems import posix_only

QUICK = {"options": {"preset": "superfast"}}


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("films") / "in.mp4", 150)


async def test_the_sound_is_copied_by_default(tmp_path, film):
    await (
        Decode(film) | Map(lambda f: f.with_rgb(f.to_rgb())) | VideoSink(tmp_path / "a.mp4")
    ).run()
    assert_plays(tmp_path / "a.mp4", range(150))
    assert stored([tmp_path / "a.mp4"], "audio") == stored([film], "audio")
    await (Decode(film, end=1) | VideoSink(tmp_path / "b.mp4", audio=False)).run()
    assert_plays(tmp_path / "b.mp4", range(25), with_sound=False)


SOURCES = {
    "aac.mp4": {},
    "aac.ts": {"rate": 16000},
    "aac.flv": {"rate": 44100},
    "opus.webm": {"audio": "libopus", "more": ["-g", 25, "-cpu-used", 8, "-deadline", "realtime"]},
    "vorbis.mkv": {"audio": "libvorbis"},
    "mp3.mp4": {"audio": "libmp3lame"},
    "ac3.mp4": {"audio": "ac3", "channels": 6},
    "flac.mkv": {"audio": "flac"},
    "alaw.mov": {"audio": "pcm_alaw", "rate": 8000},
    "adpcm.avi": {"audio": "adpcm_ms", "more": ["-g", 25, "-bf", 0]},
}


def offset_of(source):
    """Some containers hide no priming, so their own sound is a little late. It must stay so."""
    return listen(source)[0] - watch(source)[3]


@pytest.mark.parametrize("ending", ["mp4", "mkv", "webm"])
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.slow
def test_any_sound_is_cut_to_the_frames_and_in_step(tmp_path, name, ending):
    source = write_film(tmp_path / name, 110, **SOURCES[name])
    quick = {"options": {"cpu-used": 8}} if ending == "webm" else QUICK
    (
        Decode(source, start=2.84, end=4) | VideoSink(path := tmp_path / f"a.{ending}", **quick)
    ).run_blocking()
    shown, late = watch(path), offset_of(source)
    assert (list(shown), shown[71]) == (list(range(71, 100)), 0)
    beeps = [time + late for n, time in shown.items() if has_beep(n)]
    assert [t for t in listen(path) if t < 1.16] == pytest.approx(beeps, abs=0.005)


async def chunks(path):
    data = path.read_bytes()
    for at in range(0, len(data), 4096):
        yield data[at : at + 4096]


def with_index_first(film, folder):
    ffmpeg("-i", film, "-c", "copy", "-movflags", "faststart", folder / "fast.mp4")
    return (folder / "fast.mp4").read_bytes()


WAYS = {
    "bytes": lambda film, _, **some: Decode(film.read_bytes(), **some),
    "a pipe": lambda film, folder, **some: Decode(
        Unseekable(with_index_first(film, folder)), **some
    ),
    "an upload": lambda film, _, **some: Decode(chunks(film), **some),
    "packets": lambda film, _, **some: Demux(film) | DecodePackets(**some),
}


@pytest.mark.parametrize("way", WAYS)
async def test_every_way_in_has_its_sound(tmp_path, film, way):
    await (
        WAYS[way](film, tmp_path, start=3.2, end=5) | VideoSink(tmp_path / "a.mp4", **QUICK)
    ).run()
    assert_plays(tmp_path / "a.mp4", range(80, 125))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_url_has_its_sound_and_one_with_no_ranges_is_fetched_once(tmp_path, film, ranges):
    with file_server(film.parent, ranges=ranges) as server:
        (Decode(f"{server.url}/in.mp4") | VideoSink(tmp_path / "a.mp4", **QUICK)).run_blocking()
    assert_plays(tmp_path / "a.mp4", range(150))
    assert ranges or len(server.requests) == 1


async def test_each_sink_of_many_finds_its_own_sound(tmp_path, film):
    other = write_film(tmp_path / "other.mp4", 40, first=300)
    videos = Merge(Decode(film, name="a", end=1), Decode(chunks(other), name="b"))
    await (videos | PerSource(lambda name: VideoSink(tmp_path / f"{name}.mp4", **QUICK))).run()
    assert_plays(tmp_path / "a.mp4", range(25))
    assert_plays(tmp_path / "b.mp4", range(300, 340))
    both = Fork(VideoSink(tmp_path / "c.mp4", **QUICK), Take(9) | VideoSink(tmp_path / "d.mkv"))
    await (Demux(other) | DecodePackets() | both).run()
    assert_plays(tmp_path / "c.mp4", range(300, 340))
    assert_plays(tmp_path / "d.mkv", range(300, 309))


async def test_sampled_tensors_keep_their_times_and_sound(tmp_path, film):
    tensors = (
        Decode(film, fps=5, end=3) | Resize(48, 32, batch_size=4) | Format(layout="nchw", align=8)
    )
    await (tensors | VideoSink(tmp_path / "a.mp4")).run()
    await (tensors | VideoSink(tmp_path / "b.mkv", fps=5)).run()
    for name in ("a.mp4", "b.mkv"):
        assert_plays(tmp_path / name, range(0, 75, 5), step=5)


async def test_sound_that_cannot_match_is_left_out_and_reported(tmp_path, film):
    fast = Decode(film, fps=5) | VideoSink(tmp_path / "a.mp4", fps=25)
    bare = (
        Decode(film, fps=5)
        | Map(lambda f: Frame.from_rgb(f.to_rgb()))
        | VideoSink(tmp_path / "b.mp4")
    )
    for pipeline, name, why in ((fast, "a.mp4", "fps changes"), (bare, "b.mp4", "no info")):
        (message,) = (await events_of(pipeline))[1]["audio_left_out"]
        assert why in message
        assert_plays(tmp_path / name, range(0, 150, 5), with_sound=False)


async def test_sound_that_ran_too_far_ahead_is_reported(tmp_path, film, monkeypatch):
    monkeypatch.setattr(_source_sound, "_MOST_STORED", 20)
    pipeline = Demux(film) | DecodePackets(fps=0.5) | VideoSink(tmp_path / "a.mp4")
    assert "dropped" in (await events_of(pipeline))[1]["audio_left_out"][0]


@pytest.mark.parametrize("way", ["path", "pipe", "packets"])
def test_a_broadcast_whose_clock_and_sound_change_stays_in_step(tmp_path, way):
    parts = [
        write_film(tmp_path / "a.ts", 50, rate=48000),
        write_film(tmp_path / "b.ts", 50, rate=32000, channels=2, first=50),
    ]
    (both := tmp_path / "both.ts").write_bytes(
        data := b"".join(part.read_bytes() for part in parts)
    )
    ways = {
        "path": Decode(both),
        "pipe": Decode(Unseekable(data)),
        "packets": Demux(both) | DecodePackets(),
    }
    (ways[way] | VideoSink(tmp_path / "a.mp4", **QUICK)).run_blocking()
    assert_plays(tmp_path / "a.mp4", range(100))


async def test_an_error_leaves_the_sound_in_the_partial_file(tmp_path, film):
    def fail(frame):
        if frame.info.index == 40:
            raise Boom
        return frame

    with pytest.raises(Boom):
        await (Decode(film) | Map(fail) | VideoSink(tmp_path / "a.mp4", **QUICK)).run()
    assert_plays(tmp_path / "a.mp4.partial", range(40))


@pytest.mark.parametrize("ending", ["mp4", "mkv", "webm"])
@pytest.mark.parametrize("source", ["in.mp4", "in.mkv"])
def test_ntsc_video_states_its_rate_starts_at_zero_and_has_its_length(tmp_path, source, ending):
    more = [*CLOSED, "-vf", "settb=1001/30000,setpts=N", "-r", "30000/1001"]
    film = write_film(tmp_path / source, 60, None, more)
    (Decode(film) | VideoSink(path := tmp_path / f"a.{ending}")).run_blocking()
    found = facts(path)
    assert (found["video"]["r_frame_rate"], found["video"]["start_time"]) == (
        "30000/1001",
        "0.000000",
    )
    assert float(found["file"]["duration"]) == pytest.approx(2.002, abs=0.001)
    assert by_opencv(path) == (list(range(60)), pytest.approx(29.97, abs=0.02))
    ffmpeg("-i", path, tmp_path / "converted.mp4")
    assert list(watch(tmp_path / "converted.mp4")) == list(range(60))


async def test_it_writes_to_a_binary_file(tmp_path, film):
    await (Decode(film, end=1) | VideoSink(buffer := io.BytesIO(), format="mkv")).run()
    (tmp_path / "a").write_bytes(buffer.getvalue())
    assert_plays(tmp_path / "a", range(25))


KILLED = """
import os, signal, sys
from stages import Decode, VideoSink
from streamkit import Map

def watch(frame):
    if frame.info.index == 45:
        os.kill(os.getpid(), signal.SIGTERM)
    return frame

(Decode(sys.argv[1], live=True, backlog=99) | Map(watch) | VideoSink(sys.argv[2])).run_blocking()
"""


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_killed_sink_leaves_a_file_that_plays(tmp_path, film, name):
    result = subprocess.run([sys.executable, "-c", KILLED, film, tmp_path / name], cwd=ROOT)
    assert result.returncode == -signal.SIGTERM
    numbers = sorted(watch(partial := tmp_path / f"{name}.partial"))
    assert numbers[:10] == list(range(10))
    assert listen(partial)
