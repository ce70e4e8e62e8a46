import pytest

from stages import Decode
from streamkit import Device
from tests.support.clips import Unseekable, digest, read_plainly, remux, write_moving


async def times_of(source, **keywords):
    return [frame.info.time for frame in await Decode(source, **keywords).collect()]


def steady(count, rate=25):
    return [n / rate for n in range(count)]


def shifted(seconds):
    def change(n, packet):
        ticks = int(seconds / packet.time_base)
        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
        return True

    return change


@pytest.mark.parametrize("shift", [0, 1, 3600], ids=["back", "overlap", "leap"])
@pytest.mark.parametrize("name", ["h264.ts", "open.ts", "mpeg2.ts"])
async def test_a_new_clock_in_a_broadcast_runs_on_from_the_old(tmp_path, name, shift):
    first = write_moving(tmp_path / name, frames=50)
    data = first.read_bytes() + remux(first, tmp_path / "second.ts", shifted(shift)).read_bytes()
    assert await times_of(data) == steady(100)
    assert await times_of(Unseekable(data)) == steady(100)
    assert await times_of(data, start=3, every=10) == [3, 3.4, 3.8]


async def test_a_leap_within_a_gop_is_closed_too(tmp_path):
    def leap(n, packet):
        return n < 17 or shifted(500)(n, packet)

    path = remux(write_moving(tmp_path / "no-b.mp4", frames=40), tmp_path / "leap.ts", leap)
    assert await times_of(path) == steady(40)


async def test_a_long_pause_in_a_recording_is_kept(tmp_path):
    path = write_moving(tmp_path / "h264.mkv", times=[9000, 9040, 69040, 69080])
    assert await times_of(path) == [0, 0.04, 60.04, 60.08]


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4"])
async def test_timestamps_in_the_order_of_storage(tmp_path, name):
    """Some muxers give B-frames no times of display."""

    def flatten(n, packet):
        packet.pts = packet.dts = n * packet.duration
        return True

    good = write_moving(tmp_path / name, frames=60)
    data = remux(good, tmp_path / "flat.mp4", flatten, movflags="faststart").read_bytes()
    expected = [(float(f.time), f.digest) for f in read_plainly(good)]
    for source, every in [(data, 1), (data, 7), (Unseekable(data), 1)]:
        frames = await Decode(source, every=every if every > 1 else None).collect()
        assert [(f.info.time, digest(f)) for f in frames] == expected[::every]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["h264.mp4", "no-b.mp4"])
async def test_timestamps_that_are_swapped_or_repeated_lose_no_frame(tmp_path, name, threads):
    def spoil(n, packet):
        packet.dts -= 9 * packet.duration
        packet.pts += int({16: 2.5, 29: -2}.get(n, 0) * packet.duration)
        return True

    good = write_moving(tmp_path / name, frames=60)
    frames = await Decode(remux(good, tmp_path / "bad.mp4", spoil)).collect(Device(threads=threads))
    assert [digest(frame) for frame in frames] == [f.digest for f in read_plainly(good)]
    times = [frame.info.time for frame in frames]
    assert times == [0, *sorted(times[1:])]
