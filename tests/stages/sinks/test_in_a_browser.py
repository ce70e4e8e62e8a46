"""Chromium plays what we write."""

import time

import pytest

from stages import Demux, Recordings, SegmentSink, StreamSink, VideoReader, VideoWriter
from streamkit import Source
from tests.stages.sinks.recordings import files_in, later, packets_in
from tests.support.films import picture, sound, write_film
from tests.support.servers import file_server
from tests.support.web import browser_page

pytestmark = pytest.mark.slow

PAGE = """<video muted></video><canvas width=96 height=64></canvas><script>
const video = document.querySelector("video"), seen = [];
const canvas = document.querySelector("canvas").getContext("2d", {willReadFrequently: true});
function number() {
  canvas.drawImage(video, 0, 0, 96, 64);
  let n = 0;
  for (let bit = 0; bit < 12; bit++)
    n |= (canvas.getImageData(8 * bit + 4, 16, 1, 1).data[1] > 125) << bit;
  return n;
}
const next = (name) => new Promise((good, bad) => {
  video.addEventListener(name, good, {once: true});
  video.onerror = () => bad(video.error.message);
});
async function look(url) {
  video.src = url;
  await next("loadeddata");
  await new Promise((good) => video.requestVideoFrameCallback(good));
  const first = number(), red = [...canvas.getImageData(12, 56, 1, 1).data];
  video.playbackRate = 4;
  video.play();
  await next("ended");
  video.currentTime = video.duration - 0.03;
  await next("seeked");
  await new Promise((good) => setTimeout(good, 200));
  const sound = video.webkitAudioDecodedByteCount;
  return {first, red, sound, last: number(), seconds: video.duration};
}
function follow(url) {
  video.src = url;
  video.play();
  setInterval(() => video.readyState > 1 && seen.push(number()), 40);
}
</script>"""


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.html").write_text(PAGE)
    with (
        file_server(tmp_path, headers={"Content-Type": "text/html"}) as server,
        browser_page() as page,
    ):
        page.goto(f"{server.url}/page.html")
        yield page


def test_written_cut_and_recorded_files_play_with_their_sound(tmp_path, page):
    for name in ("a.mp4", "a.webm"):
        with VideoWriter(tmp_path / name) as video:
            video.write(picture(n) for n in range(50))
            video.write_audio(sound(50), 48000)
    with VideoReader(film := write_film(tmp_path / "in.ts", 100)) as video:
        video.cut(tmp_path / "copied.mp4", 1, 3)
        video.cut(tmp_path / "coded.mp4", 1.2, 3.2)
    (Demux(film, name="door") | SegmentSink(tmp_path / "all", seconds=2)).run_blocking()
    (span,) = (recordings := Recordings(tmp_path / "all")).spans("door")
    recordings.export("door", span.start + 1, span.start + 3, tmp_path / "export.mp4")
    segment = files_in(tmp_path / "all")[0].relative_to(tmp_path).as_posix()
    firsts = {
        "a.mp4": 0,
        "a.webm": 0,
        "copied.mp4": 25,
        "coded.mp4": 30,
        "export.mp4": 25,
        segment: 0,
    }
    for name, first in firsts.items():
        found = page.evaluate("look", name)
        assert (found["first"], found["last"]) == (first, first + 49), name
        assert found["seconds"] == pytest.approx(2, abs=0.03), name
        assert found["sound"] > 0, name
        assert name[0] != "a" or found["red"][:3] == pytest.approx([200, 40, 40], abs=6), name


def test_live_hls_goes_on_after_an_outage_without_waiting_it_out(tmp_path, page):
    if not page.evaluate("video.canPlayType('application/vnd.apple.mpegurl')"):
        pytest.skip("this Chromium plays no HLS")
    before = packets_in(write_film(tmp_path / "before.mp4", 225))
    after = later(
        packets_in(write_film(tmp_path / "after.mp4", 250, first=1000)), 600, connection=1
    )

    def camera():
        yield from before
        while not watching:
            time.sleep(0.05)
        yield from after

    watching = False
    with (Source(camera()) | StreamSink(tmp_path / "a.m3u8", backlog=9999)).open_blocking():
        try:
            while not (tmp_path / "a-live-3.ts").exists():
                time.sleep(0.05)
            page.evaluate("follow", "a.m3u8")
            page.wait_for_function("seen.some((n) => n > 0)", timeout=30_000)
        finally:
            watching = True
        page.wait_for_function("seen.some((n) => n > 1025)", timeout=60_000)
    assert any(0 < n < 225 for n in page.evaluate("seen"))
