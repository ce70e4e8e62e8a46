import io
import json
import os
import signal
import socket
from urllib.parse import urlencode

import av
import pytest

from stages import Frame
from tests.support.media import number_of, write_clip, write_colours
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
        return [f"{stage['name']} {stage['source']}" for stage in state(port)["stages"]]

    wait_for(lambda: "time" in state(port)["cameras"][1])
    wait_for(lambda: "not a video" in str(state(port)["cameras"][2]["problem"]))
    _, green, bad = state(port)["cameras"]
    assert (green["name"], green["labels"][0]["label"]) == (NAME, COLOURS[1])
    assert (bad["running"], "Error(" in bad["problem"]) == (False, False)
    assert not any("bad.mp4" in row for row in rows())
    request(port, "DELETE", "/cameras/1")
    wait_for(lambda: not any(NAME in row for row in rows()))
    assert "Infer None" in rows()
    assert request(port, "PUT", "/cameras/1/clip")[0] == 409
    assert request(port, "GET", "/video/clips?camera=..&start=1&end=2")[0] == 404
    assert request(port, "GET", "/video/recordings?camera=red.mp4&start=1&end=nan")[0] == 422
    request(port, "PUT", "/cameras/1")
    wait_for(lambda: "time" in state(port)["cameras"][1])
    assert sum(row.startswith(f"Demux({NAME})") for row in rows()) == 1


@pytest.mark.slow
def test_a_clip_is_of_the_moment_shown_and_outlasts_a_sigterm_in_an_upload(tmp_path):
    write_clip(tmp_path / "door.mp4", frames=50, g="2")
    (tmp_path / "temporary").mkdir()
    arguments = "door.mp4", "--model", write_folder(tmp_path / "tiny"), "--clips", "kept"
    how = {
        "cwd": tmp_path,
        "stop": signal.SIGTERM,
        "env": os.environ | {"TMPDIR": str(tmp_path / "temporary")},
    }
    with (
        (tmp_path / "log").open("w") as log,
        socket.socket() as client,
        web_app(*arguments, stderr=log, **how) as port,
    ):
        wait_for(lambda: state(port)["cameras"][0].get("time", 0) > 3.5)
        assert request(port, "PUT", "/cameras/0/clip?time=1.5")[0] == 202
        client.connect(("127.0.0.1", port))
        client.sendall(b"PUT /upload HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nx")
        state(port)
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert [path for path in (tmp_path / "temporary").iterdir() if path.is_dir()] == []
    with web_app(*arguments, **how) as port:
        (clip,) = state(port)["clips"]
        with av.open(
            io.BytesIO(request(port, "GET", f"/video/clips?{urlencode(clip)}")[1])
        ) as video:
            numbers = [number_of(Frame.from_av(picture)) for picture in video.decode(video=0)]
    assert (clip["camera"], numbers[0], numbers[-1]) == ("door.mp4", 4, pytest.approx(35, abs=1))
