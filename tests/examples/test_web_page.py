"""The example web app's page, in Chromium, with a detector."""

import io
import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.extras import require
from tests.support.media import write_colours
from tests.support.models import write_folder
from tests.support.web import browser_page, request, web_app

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
    expect(page.locator("#stopped")).to_contain_text("not a video")
    expect(page.locator(".camera")).to_have_count(2)
    assert "Error(" not in page.inner_text("#stopped")
    assert page.locator("img").count() == 0

    page.wait_for_function("document.querySelector('.camera').dataset.time")
    width, *values = red.locator("canvas").evaluate(PIXELS)
    row = np.reshape(values, (width, 4))
    assert row[20, :3] == pytest.approx([200, 0, 0], abs=8)
    assert (row[[80, 240], 1] > 128).all()  # The box's sides are at a quarter and three quarters.

    green.get_by_role("button", name="Stop").click()
    expect(green).to_have_count(0)
    expect(page.locator("#stages")).not_to_contain_text(NAME)
    page.locator("#stopped li").filter(has_text=NAME).get_by_role("button").click()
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
    expect(status).to_contain_text("not a video")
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
    expect(page.locator(".camera, #stopped li")).to_have_count(1)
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

follow, new = Follower(), 0
for n, x in enumerate([*range(100, 300, 10), None, *range(290, 90, -10), *range(100, 300, 10)]):
    boxes = np.array([[x - 30, 20, x + 30, 80]] if x else [], "f").reshape(-1, 4)
    info, ones = FrameInfo(source="a", time=n / 10, width=400, height=100), np.ones(len(boxes), int)
    seen = follow(Detections(boxes, ones.astype("f"), ones, ("cat",) * len(boxes), info))
    new += seen.has_new_object
print(seen.crossings, new)
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    assert result.stdout == "{'left': 1, 'right': 2} 1\n", result.stderr
