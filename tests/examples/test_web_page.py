"""The example web app's page, in Chromium, with a detector."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.extras import require
from tests.support.media import ffmpeg, write_colours
from tests.support.models import write_folder
from tests.support.servers import PASSWORD, CameraServer
from tests.support.web import browser_page, request, wait_for, web_app

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)>.mp4"
LONG = f"{'a_long_folder_' * 6}/door.mp4"
LIKE_SAFARI = "delete ReadableStream.prototype[Symbol.asyncIterator]"
PIXELS = "c => [c.width, ...c.getContext('2d').getImageData(0, 90, c.width, 1).data]"


def check_cameras(page):
    red, green = (page.locator(".camera").filter(has_text=name) for name in (LONG, NAME))
    expect(green.locator(".name")).to_have_text(NAME)
    expect(red.locator(".labels")).to_have_text("red: 1")
    expect(red.locator(".crossings")).to_contain_text("0 left, 0 right")
    expect(page.locator(".stopped")).to_contain_text("not a video")
    expect(page.locator(".camera:not(.stopped)")).to_have_count(2)
    assert "Error(" not in page.inner_text(".stopped")
    assert page.locator("img").count() == 0

    page.wait_for_function("document.querySelector('.camera').dataset.time")
    width, *values = red.locator("canvas").evaluate(PIXELS)
    row = np.reshape(values, (width, 4))
    assert row[20, :3] == pytest.approx([200, 0, 0], abs=8)
    assert (row[[80, 240], 1] > 128).all()  # The box's sides are at a quarter and three quarters.

    small = red.locator("canvas").bounding_box()["width"]
    red.locator(".picture").click()
    assert red.locator("canvas").bounding_box()["width"] > 2 * small
    red.locator(".picture").click()

    stop = green.get_by_role("button", name="Stop", exact=True)
    place = stop.bounding_box()
    stop.click()
    expect(green.locator(".waiting")).to_have_text("Stopped.")
    assert stop.bounding_box() == place
    expect(stop).to_be_disabled()
    expect(page.locator("#stages")).not_to_contain_text(NAME)
    green.get_by_role("button", name="Start").click()
    expect(green.locator(".labels")).to_have_text("red: 1")
    expect(page.locator("#stages")).to_contain_text(f"Demux({NAME})")


def check_uploads(page, folder):
    status = page.locator("#upload-status")
    for _ in range(2):
        page.evaluate("document.querySelector('#upload-status').textContent = ''")
        page.set_input_files("#upload", f"{folder}/upload.mp4")
        expect(status).to_have_text("Done: upload.mp4, 30 frames.")
        expect(status).to_be_in_viewport()
        assert page.inner_text("#results").count("red: 1") == 30
        assert page.input_value("#upload") == ""  # A browser reports no change otherwise.
    page.set_input_files("#upload", f"{folder}/bad.mp4")
    expect(status).to_contain_text("'the upload': it is not a video")
    expect(status).not_to_contain_text("format=")
    page.route("**/upload", lambda route: route.fulfill(status=503, json={"detail": "Busy."}))
    page.set_input_files("#upload", f"{folder}/bad.mp4")
    expect(status).to_have_text("bad.mp4: Busy.")


def check_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    is_cut = "names => names.some(name => name.scrollWidth > name.clientWidth)"
    assert not page.locator(".camera .name").evaluate_all(is_cut)


def check_made_up_states(page, port):
    """A server that has a long, slow past and one camera fewer, and then hangs."""
    state = json.loads(request(port, "GET", "/state")[1])
    state |= {"elapsed": 1000, "cameras": state["cameras"][:1], "stages": state["stages"][:1]}
    state["stages"][0] |= {"consumed": 3700, "rate": 3.7}

    def answer(route):
        state["elapsed"] += 0.25
        state["stages"][0]["consumed"] += 4
        route.fulfill(json=state)

    page.route("**/state", answer)
    expect(page.locator("#stages td").nth(1)).to_have_text("16.0")
    expect(page.locator(".camera")).to_have_count(1)
    page.route("**/state", lambda route: None)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.unroute("**/state")
    expect(page.locator("#status")).to_be_hidden()


def drive(port, folder):
    expect.set_options(timeout=30_000)
    with browser_page() as page:
        page.add_init_script(LIKE_SAFARI)
        page.goto(f"http://127.0.0.1:{port}")
        check_cameras(page)
        check_a_phone(page)
        check_uploads(page, folder)
        check_made_up_states(page, port)
        link = page.locator("#clips li").filter(has_text=LONG).first.get_by_role("link")
        with av.open(io.BytesIO(request(port, "GET", link.get_attribute("href"))[1])) as clip:
            assert sum(1 for _ in clip.decode(video=0)) >= 20


def drive_the_timeline(folder):
    """An RTSP camera drops and returns. A range across the gap is played, and downloaded."""
    folder = Path(folder)
    source = "-f", "lavfi", "-i", "testsrc2=s=160x90:r=10:d=60", "-g", 5, "-bf", 0
    ffmpeg(*source, "-preset", "ultrafast", folder / "clip.mp4")
    model, seconds = write_folder(folder / "tiny"), "video => video.currentTime"
    expect.set_options(timeout=40_000)
    with (
        CameraServer(folder, folder / "clip.mp4") as server,
        web_app(server.url(), "--model", model, cwd=folder) as port,
        browser_page() as page,
    ):

        def spans():
            return json.loads(request(port, "GET", "/recordings")[1])

        page.goto(f"http://127.0.0.1:{port}")
        wait_for(lambda: any(span["end"] > span["start"] + 2 for span in spans()))
        server.kill()
        expect(page.locator(".waiting")).to_have_text("Trying to connect…")
        assert (
            b'streamkit_source_connected{pipeline="cameras"' in request(port, "GET", "/metrics")[1]
        )
        page.wait_for_timeout(1500)  # A break of under half a second would not end the span.
        server.start()
        wait_for(lambda: sum(span["end"] > span["start"] + 2 for span in spans()) == 2)
        page.get_by_role("button", name="Stop", exact=True).click()
        expect(page.locator(".waiting")).to_have_text("Stopped.")
        wait_for(lambda: spans() == (page.wait_for_timeout(1200), spans())[1])
        page.reload()
        expect(page.locator(".spans span")).to_have_count(2)
        assert PASSWORD not in page.content()

        page.locator(".bar").scroll_into_view_if_needed()
        bar = page.locator(".bar").bounding_box()
        page.mouse.move(bar["x"] + 1, bar["y"] + 5)
        page.mouse.down()
        page.mouse.move(bar["x"] + bar["width"] + 9, bar["y"] + 5)
        page.mouse.up()
        page.get_by_role("button", name="Play").click()
        wait_for(lambda: page.locator("#player").evaluate(seconds) > 0.3)
        recorded = sum(span["end"] - span["start"] for span in spans())
        assert page.locator("#player").evaluate("v => v.duration") == pytest.approx(
            recorded, abs=0.3
        )
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        with av.open(download.value.path()) as video:
            assert sum(1 for _ in video.decode(video=0)) == pytest.approx(10 * recorded, abs=2)

        first, second = spans()
        for name, share in (("From", 0.4), ("To", 0.6)):
            moment = first["end"] + share * (second["start"] - first["end"])
            page.get_by_label(name, exact=True).evaluate(
                "(s, t) => { s.value = t; s.oninput() }", moment
            )
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#player-problem")).to_have_text("Nothing is kept of that time.")


def test_the_timeline_of_a_camera_that_drops_and_returns(tmp_path):
    CameraServer(tmp_path, None)  # This skips the test if there is no server.
    if shutil.which("chromium") is None:
        pytest.skip("the browser test needs chromium on the PATH")
    code = f"from {__name__} import drive_the_timeline as drive; drive({str(tmp_path)!r})"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_in_a_browser(tmp_path):
    """Playwright runs an event loop and threads of its own, so it gets a process of its own."""
    require("trackers")
    if shutil.which("chromium") is None:
        pytest.skip("the browser test needs chromium on the PATH")
    (tmp_path / LONG).parent.mkdir()
    write_colours(tmp_path / LONG, [(200, 0, 0)] * 20, size=(320, 180))
    write_colours(tmp_path / NAME, [(0, 200, 0)] * 20)
    write_colours(tmp_path / "upload.mp4", [(0, 0, 200)] * 30, rate=1)
    (tmp_path / "bad.mp4").write_text("no video" * 99)
    model = write_folder(tmp_path / "tiny", detects=True)
    config = {"architectures": ["DetrForObjectDetection"], "id2label": {0: "red"}}
    (model / "config.json").write_text(json.dumps(config))
    with web_app(LONG, NAME, "bad.mp4", "--model", model, "--size", 64, 36, cwd=tmp_path) as port:
        code = f"from tests.examples.test_web_page import drive; drive({port}, {str(tmp_path)!r})"
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_crossings_are_counted_by_their_direction():
    require("trackers")
    program = """
import numpy as np
from web.sightings import Follower
from stages import Detections, FrameInfo

follow, across, new = Follower(), Follower((0, 0.5, 1, 0.5)), 0
for n, x in enumerate([*range(100, 300, 10), None, *range(290, 90, -10), *range(100, 300, 10)]):
    boxes = np.array([[x - 30, 20, x + 30, 80]] if x else [], "f").reshape(-1, 4)
    info, ones = FrameInfo(source="a", time=n / 10, width=400, height=100), np.ones(len(boxes), int)
    seen = follow(Detections(boxes, ones.astype("f"), ones, ("cat",) * len(boxes), info))
    new += seen.has_new_object
    upright = FrameInfo(source="a", time=n / 10, width=100, height=400)
    others = ones.astype("f"), ones, ("cat",) * len(boxes), upright
    turned = across(Detections(boxes[:, [1, 0, 3, 2]], *others))
print(seen.crossings, new, turned.crossings)
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    assert result.stdout == "{'left': 1, 'right': 2} 1 {'up': 1, 'down': 2}\n", result.stderr
