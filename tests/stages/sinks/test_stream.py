"""`StreamSink` with HLS, and with RTSP servers that fail. test_with_mediamtx.py has a real one."""

import socket
import threading
from dataclasses import replace

import av
import pytest

from stages import FrameInfo, OutputExistsError, Resize, StreamSink
from stages.sinks._hls import HlsOutput
from stages.sinks._stream_output import OutputError
from streamkit import ArgumentError, Inlet, InputError, Source
from tests.stages.sinks.recordings import checksums, data_of, events_of, later, sample, stored
from tests.support.media import flat_frame
from tests.support.parts import then_silent, until
from tests.support.servers import PASSWORD, USER


def frames(count, start=0):
    for n in range(start, start + count):
        info = FrameInfo(source="door", time=n / 10, width=32, height=32)
        yield flat_frame(32, 32, 16 + 4 * (n % 50), info=info)


def decoded(packets):
    decoder = av.CodecContext.create("h264", "r")
    decoder.extradata = packets[0].stream.extradata
    coded = [packet.to_av() for packet in packets if packet.kind == "video"]
    return [f.to_ndarray().tobytes() for each in [*coded, None] for f in decoder.decode(each)]


def played(playlist):
    with av.open(str(playlist)) as container:
        return list(container.decode(video=0))


async def test_packets_become_hls_as_they_are_with_their_sound(tmp_path):
    packets, playlist = sample(), tmp_path / "100%d live" / "front door.m3u8"
    stats, events = await events_of(Source(packets) | StreamSink(playlist))
    assert (stats.consumed, events["stream_connected"]) == (len(packets), [str(playlist)])
    assert [f.to_ndarray().tobytes() for f in played(playlist)] == decoded(packets)
    assert [data[7:] for data in stored([playlist], "audio")] == data_of(packets, "audio")
    assert playlist.read_text().endswith("#EXT-X-ENDLIST\n")


async def test_frames_are_encoded_with_their_times_and_a_keyframe_each_second(tmp_path):
    sink = StreamSink(playlist := tmp_path / "a.m3u8")
    stats = await (Source(frames(30)) | Resize(16, 16, batch_size=4) | sink).run()
    pictures = played(playlist)
    assert stats["StreamSink"].consumed == 30
    assert [round((p.to_ndarray()[:16].mean() - 16) / 4) for p in pictures] == list(range(30))
    assert [round(10 * (p.time - pictures[0].time)) for p in pictures] == list(range(30))
    assert [n for n, picture in enumerate(pictures) if picture.key_frame] == [0, 10, 20]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_playlist_goes_on_after_a_change_and_keeps_few_segments(tmp_path):
    playlist = tmp_path / "a.m3u8"
    (tmp_path / "a-live-notes.ts").touch()
    small, large = sample(20, sound=None), later(sample(4, "96x64", None), 20)
    await (Source([*small, *large]) | StreamSink(playlist)).run()
    await (Source(small[:20]) | StreamSink(playlist)).run()
    lines = playlist.read_text().splitlines()
    names = [line for line in lines if not line.startswith("#")]
    assert names == [f"a-live-{n}.ts" for n in range(7, 13)]
    assert [lines[lines.index(f"a-live-{n}.ts") - 2] for n in (10, 12)] == [
        "#EXT-X-DISCONTINUITY"
    ] * 2
    assert lines.count("#EXT-X-ENDLIST") == 1
    assert [len(checksums(tmp_path / name)) for name in names[2:4]] == [20, 20]
    assert (tmp_path / "a-live-notes.ts").exists()
    assert len(list(tmp_path.iterdir())) <= 9


@pytest.fixture
def output(monkeypatch):
    """Notes the times written. A write waits for `go`, and fails at the `failing` times."""

    def write(output, packet, count):
        write.waiting = True
        write.go.wait()
        if round(packet.time, 1) in write.failing:
            raise OutputError("Broken pipe")
        output._outbox.count("consumed", count)
        write.times.append(round(packet.time, 1))

    vars(write).update(go=threading.Event(), waiting=False, failing=(), times=[])
    monkeypatch.setattr(HlsOutput, "write", write)
    yield write
    write.go.set()


@pytest.mark.parametrize("kind", ["frames", "packets"])
async def test_a_stuck_output_holds_nothing_up_and_the_oldest_are_dropped(tmp_path, output, kind):
    items = list(frames(200) if kind == "frames" else sample(20, sound=None))
    # Packets go by whole GOPs, and the one that is being sent is finished.
    kept = items[-25:] if kind == "frames" else items[1:10] + items[-10:]
    async with (Inlet() | StreamSink(tmp_path / "a.m3u8", backlog=25)).open() as run:
        await run.send(items[0])
        await until(lambda: output.waiting)
        for item in items[1:]:
            await run.send(item)
        await until(lambda: run.stats()["StreamSink"].dropped == 199 - len(kept))
        output.go.set()
        await run.drain()
    assert output.times == [0, *(round(getattr(i, "info", i).time, 1) for i in kept)]
    assert run.stats()["StreamSink"].consumed == 1 + len(kept)


@pytest.mark.parametrize(("kind", "lost"), [("frames", 1), ("packets", 6)])
async def test_after_a_failure_the_stream_starts_again_at_a_keyframe(tmp_path, output, kind, lost):
    items = list(frames(20) if kind == "frames" else sample(20, sound=None)[:20])
    output.failing = [round(getattr(items[4], "info", items[4]).time, 1)]
    output.go.set()
    async with (Inlet() | StreamSink(tmp_path / "a.m3u8", backoff=(0.001, 1))).open() as run:
        for count, item in enumerate(items, 1):
            await run.send(item)
            await until(
                lambda count=count: len(output.times) == count - min(lost, max(0, count - 4))
            )
        await run.drain()
        kinds = [event.kind async for event in run.events() if event.kind.startswith("stream")]
    assert kinds == ["stream_connected", "stream_disconnected", "stream_connected"]
    assert (run.stats()["StreamSink"].consumed, run.stats()["StreamSink"].dropped) == (
        20 - lost,
        lost,
    )


async def test_what_waited_during_a_failure_is_not_sent_late(tmp_path, output):
    packets, output.failing = sample(20, sound=None)[:51], [0]
    sink = StreamSink(tmp_path / "a.m3u8", backoff=(0.001, 1))
    async with (Source(then_silent(packets)) | sink).open() as run:
        await until(lambda: run.stats()["Source"].emitted == 51)
        await until(lambda: output.waiting and not run.stats()["StreamSink"].queue_depth)
        output.go.set()
        await until(lambda: output.times)
        await run.drain()
    assert (output.times, run.stats()["StreamSink"].dropped) == ([5], 50)


@pytest.mark.slow
async def test_a_silent_server_stops_neither_the_program_nor_its_end(caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{server.getsockname()[1]}/a"
        connections = []

        def has_connected():
            try:
                connections.append(server.accept()[0])
            except BlockingIOError:
                return False
            return True

        # Had FFmpeg's wait held the GIL, or the run's end waited for it, this would time out.
        async with (Source(then_silent(frames(100))) | StreamSink(url, timeout=999)).open() as run:
            await until(has_connected)
            await until(lambda: run.stats()["StreamSink"].dropped >= 67)
        connections[0].close()
    stats = run.stats()["StreamSink"]
    assert (stats.dropped + stats.discarded, stats.abandoned, caplog.text) == (100, 0, "")


async def test_what_it_refuses(tmp_path):
    for target in ("rtmp://me:secret@host/a", "https://me:secret@host/a.m3u8", "me:secret@host/a"):
        with pytest.raises(ArgumentError, match="target must be an rtsp://") as caught:
            StreamSink(target)
        assert "secret" not in str(caught.value)
    playlist = tmp_path / "a.m3u8"
    wrong = {"codec": "png", "backlog": 0, "backoff": 1, "timeout": 0, "verify": 3}
    for name, value in wrong.items():
        with pytest.raises(ArgumentError, match=f"StreamSink: {name} must"):
            StreamSink(playlist, **{name: value})
    packet = sample()[0]
    for items, keywords, message in [
        ([packet, replace(packet, source="yard")], {}, "takes one source.*PerSource"),
        (frames(1), {"options": {"preset": "hasty"}}, "cannot start libx264"),
        ([1], {}, "StreamSink"),
    ]:
        with pytest.raises(InputError, match=message):
            await (Source(items) | StreamSink(playlist, **keywords)).run()
    playlist.write_text("#EXTM3U\n#EXTINF:2,\nwedding0.ts\n")
    with pytest.raises(OutputExistsError, match="StreamSink did not write it"):
        await (Source([packet]) | StreamSink(playlist)).run()
