import json
import socket

import pytest

from tests.support.media import write_colours
from tests.support.models import COLOURS, write_folder
from tests.support.web import request, wait_for, web_app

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


def test_cameras_start_by_themselves_and_the_table_has_only_those_that_run(port):
    def rows():
        return [stage["name"] for stage in state(port)["stages"]]

    wait_for(lambda: "time" in state(port)["cameras"][1])
    wait_for(lambda: "not a video" in str(state(port)["cameras"][2]["problem"]))
    _, green, bad = state(port)["cameras"]
    assert (green["name"], green["labels"][0]["label"]) == (NAME, COLOURS[1])
    assert (bad["running"], "Error(" in bad["problem"]) == (False, False)
    assert not any("bad.mp4" in row for row in rows())
    request(port, "DELETE", "/cameras/1")
    wait_for(lambda: not any(NAME in row for row in rows()))
    assert "Infer" in rows()
    assert request(port, "PUT", "/cameras/1/clip")[0] == 409
    assert request(port, "GET", "/clips/99")[0] == 404
    request(port, "PUT", "/cameras/1")
    wait_for(lambda: "time" in state(port)["cameras"][1])
    assert sum(row.startswith(f"Demux({NAME})") for row in rows()) == 1
