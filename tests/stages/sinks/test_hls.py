"""`StreamSink`'s playlists, against RFC 8216, and the tracks that it has to convert."""

import errno
import re
import time
from pathlib import Path

import av
import pytest

from stages import Frame, StreamSink
from stages.sinks._hls import _Playlist
from streamkit import Source
from tests.stages.sinks.recordings import checksums, events_of, later, packets_in
from tests.support.films import CLOSED, facts, has_beep, listen, picture, watch, write_film
from tests.support.media import ffmpeg


@pytest.fixture(scope="module")
def packets(tmp_path_factory):
    return packets_in(write_film(tmp_path_factory.mktemp("films") / "in.mp4", 100))


@pytest.fixture
def versions(monkeypatch):
    """Each text that the playlist has had, with the files that were there at the time."""
    seen, add = [], _Playlist.add

    def add_and_look(playlist, *arguments, **keywords):
        add(playlist, *arguments, **keywords)
        seen.append((playlist._path.read_text(), {f.name for f in playlist._path.parent.iterdir()}))

    monkeypatch.setattr(_Playlist, "add", add_and_look)
    return seen


def send(items, playlist):
    return (Source(items) | StreamSink(playlist, backlog=9999)).run_blocking()["StreamSink"]


def tag(text, name):
    return int(re.search(rf"#EXT-X-{name}:(\d+)", text)[1])


def segments(text):
    """Give the name, the length and the discontinuity number of each."""
    number = tag(text, "DISCONTINUITY-SEQUENCE")
    for before, seconds, name in re.findall(r"(#EXT-X-DISCONTINUITY\n)?#EXTINF:(.*),\n(.*)", text):
        number += bool(before)
        yield name, float(seconds), number


def assert_in_step(playlist, numbers):
    shown = watch(playlist)
    assert list(shown) == list(numbers)
    assert listen(playlist) == pytest.approx(
        [t for n, t in shown.items() if has_beep(n)], abs=0.005
    )


@pytest.mark.parametrize("connection", [0, 1])
def test_an_outage_is_a_discontinuity_and_changes_nothing_else(
    tmp_path, packets, versions, connection
):
    after = [
        p
        for n in range(8)
        for p in later(packets, 24 + 4 * n, connection=connection)
        if p.time >= 24 + 4 * n
    ]
    stats = send([*packets, *after], tmp_path / "a.m3u8")
    assert stats.dropped <= 1
    assert {tag(text, "TARGETDURATION") for text, _ in versions} == {2}
    known = {each for text, _ in versions for each in segments(text)}
    assert sorted(known) == sorted((f"a-live-{n}.ts", 2, int(n > 1)) for n in range(18))
    for n, (text, files) in enumerate(versions):
        assert tag(text, "MEDIA-SEQUENCE") == max(0, n - 5)
        # A segment stays for its own length and the playlist's, after it was last listed.
        assert {f"a-live-{old}.ts" for old in range(max(0, n - 12), n + 1)} <= files
        assert len(files) <= 15


def test_a_gop_longer_than_the_target_duration_is_divided(tmp_path, versions):
    more = ["-g", 999, "-sc_threshold", 0, "-force_key_frames", "0,2,9"]
    send(
        packets_in(write_film(tmp_path / "in.mp4", 250, more=more)), playlist := tmp_path / "a.m3u8"
    )
    lengths = [seconds for _, seconds, _ in segments(playlist.read_text())]
    assert max(lengths) < 2.5
    assert sum(lengths) == pytest.approx(10, abs=0.001)
    assert_in_step(playlist, range(250))


def test_hevc_goes_into_fragments_of_mp4(tmp_path):
    more = ["-c:v", "libx265", "-x265-params", "log-level=none:keyint=25:open-gop=0"]
    film = write_film(tmp_path / "in.ts", 125, more=more)
    send(packets_in(film), playlist := tmp_path / "a.m3u8")
    assert playlist.read_text().count('#EXT-X-MAP:URI="a-live-0.mp4"') == 1
    assert b"hvc1" in (tmp_path / "a-live-0.mp4").read_bytes()
    assert (tmp_path / "a-live-2.m4s").read_bytes()[4:8] == b"moof"
    assert checksums(playlist) == checksums(film)
    assert_in_step(playlist, range(125))


@pytest.mark.parametrize(("audio", "rate"), [("pcm_mulaw", 8000), ("ac3", 48000)])
def test_other_sound_is_converted(tmp_path, audio, rate):
    given = packets_in(write_film(tmp_path / "in.mov", 75, audio, rate=rate))
    playlist = tmp_path / "a.m3u8"
    assert send(given, playlist).consumed >= len(given) - 1
    assert facts(playlist)["audio"]["codec_name"] == "aac"
    assert_in_step(playlist, range(75))


def test_a_rotated_source_is_sent_upright(tmp_path):
    sideways = write_film(tmp_path / "plain.mp4", 50, more=[*CLOSED, "-vf", "transpose=clock"])
    ffmpeg("-i", sideways, "-c", "copy", "-metadata:s:v", "rotate=90", film := tmp_path / "in.mp4")
    send(packets_in(film), playlist := tmp_path / "a.m3u8")
    assert list(watch(film)) == list(watch(playlist)) == list(range(50))
    assert facts(playlist)["video"]["width"] == 96


def test_frames_with_no_times_are_timed_as_they_arrive(tmp_path):
    arrivals = []

    def frames():
        for n in range(3):
            time.sleep(0.2)
            arrivals.append(time.monotonic())
            yield Frame.from_rgb(picture(n))

    send(frames(), playlist := tmp_path / "a.m3u8")
    shown = watch(playlist)
    assert shown[2] - shown[0] > 0.2  # At 25 frames a second, it would be 0.08.


async def test_a_full_disk_is_counted_and_leaves_the_playlist_whole(tmp_path, packets, monkeypatch):
    write_bytes, playlist = Path.write_bytes, tmp_path / "a.m3u8"

    def write(path, data):
        is_full = playlist.exists() and "m3u8" in path.name
        write_bytes(path, b"" if is_full else data)
        if is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write)
    stats, events = await events_of(Source(packets) | StreamSink(playlist))
    assert [name for name, *_ in segments(playlist.read_text())] == ["a-live-0.ts"]
    with av.open(str(tmp_path / "a-live-0.ts")) as container:
        assert stats.consumed == sum(bool(packet.size) for packet in container.demux())
    assert stats.dropped == len(packets) - stats.consumed
    assert "No space left" in events["stream_disconnected"][0]
