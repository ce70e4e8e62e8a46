import json
import shutil
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.media import write_colours
from tests.support.models import COLOURS, write_folder
from tests.support.web import browser_page, request, wait_for, web_app

NAME = "<img src=x onerror=alert(1)>.mp4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    write_colours(folder / "red.mp4", [(200, 0, 0)] * 20)
    write_colours(folder / NAME, [(0, 200, 0)] * 20)
    write_colours(folder / "upload.mp4", [(0, 0, 200)] * 25)
    write_colours(folder / "long.mp4", [(0, 0, 200)] * 2000, size=(32, 32), rate=1)
    (folder / "bad.mp4").write_text("no video" * 99)
    return folder


@pytest.fixture(scope="module")
def port(folder):
    model = write_folder(folder / "tiny")
    with web_app("red.mp4", NAME, "bad.mp4", "--model", model, "--fps", 10, cwd=folder) as port:
        yield port


def state(port):
    return json.loads(request(port, "GET", "/state")[1])


def test_it_opens_only_what_the_operator_allowed_and_answers_only_to_its_own_name(port):
    for path in ("/cameras/3", "/cameras/-1", "/cameras/upload.mp4"):
        assert request(port, "PUT", path)[0] in (404, 422)
    assert request(port, "GET", "/state", Host="elsewhere.example")[0] == 400
    assert request(port, "POST", "/upload", b"x")[0] == 405
    _, body = request(port, "PUT", "/upload", b"ffconcat version 1.0\nfile upload.mp4\n")
    assert "it is a playlist" in json.loads(body)["error"]


def test_slow_and_vanished_clients_stall_nobody(port, folder):
    def opened(head, body=b""):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", port))
        client.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
        return client

    def upload():
        return request(port, "PUT", "/upload", (folder / "upload.mp4").read_bytes())

    def is_refused_beside_two_others():
        """Those two may be refused themselves, while earlier ones are leaving, so try anew."""
        with opened(head, video[:999]), opened(head, video[:999]):
            return any(request(port, "PUT", "/upload", b"")[0] == 503 for _ in range(5))

    video = (folder / "long.mp4").read_bytes()
    request(port, "PUT", "/cameras/0")
    wait_for(lambda: "time" in state(port)["cameras"][0])
    head = f"PUT /upload HTTP/1.1\r\nContent-Length: {len(video)}"
    with (
        opened(head, video) as reading,
        opened(head, video[:999]),
        opened("GET /cameras/0/picture HTTP/1.1"),
    ):
        assert reading.recv(12) == b"HTTP/1.1 200"
        before = state(port)["cameras"][0]["time"]
        wait_for(lambda: state(port)["cameras"][0]["time"] > before + 0.5)
    wait_for(is_refused_beside_two_others)
    _, body = wait_for(lambda: (answer := upload())[0] == 200 and answer)
    rows = list(map(json.loads, body.splitlines()))
    assert [row.get("time") for row in rows] == [0, 1, 2, None]
    assert b'streamkit_frames_total{outcome="consumed"' in request(port, "GET", "/metrics")[1]
    request(port, "DELETE", "/cameras/0")


def drive(port, folder):
    expect.set_options(timeout=30_000)
    with browser_page() as page:
        page.goto(f"http://127.0.0.1:{port}")
        red, green, bad = (page.locator(".camera").nth(n) for n in range(3))
        for card in (red, green, bad):
            card.get_by_role("button", name="Add").click()
        expect(green.locator(".name")).to_have_text(NAME)
        assert (
            green.locator(".labels").filter(has_text=COLOURS[1]).inner_text().split()[1]
            == COLOURS[1]
        )
        expect(bad.locator(".problem")).to_contain_text("not a video")
        page.wait_for_function("document.querySelector('.camera').dataset.time")
        pixel = "canvas => [...canvas.getContext('2d').getImageData(9, 9, 1, 1).data]"
        assert red.locator("canvas").evaluate(pixel) == pytest.approx([200, 0, 0, 255], abs=6)
        expect(page.locator("#stages")).to_contain_text(f"Decode({NAME})")
        assert page.locator("img, .labels b").count() == 0

        page.set_input_files("#upload", f"{folder}/upload.mp4")
        expect(page.locator("#results")).to_contain_text("Done.")
        assert page.inner_text("#results").count("blue") == 3
        page.set_input_files("#upload", f"{folder}/bad.mp4")
        expect(page.locator("#results")).to_contain_text("not a video")
        for card in (red, green, bad):
            card.get_by_role("button", name="Remove").click()
            expect(card.get_by_role("button")).to_have_text("Add")
        expect(red.locator(".labels")).to_be_empty()


def test_in_a_browser(port, folder):
    """Playwright runs an event loop and threads of its own, so it gets a process of its own."""
    if shutil.which("chromium") is None:
        pytest.skip("the browser test needs chromium on the PATH")
    code = f"from tests.examples.test_web_app import drive; drive({port}, {str(folder)!r})"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
