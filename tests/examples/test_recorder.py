"""The recorder example, as a service between real cameras and a real RTSP server."""

import ast
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.extras import require
from tests.support.media import ffmpeg
from tests.support.models import means, write_folder
from tests.support.servers import PASSWORD, CameraServer
from tests.support.web import wait_for

RECORDER = ROOT / "examples/recorder.py"


def test_it_is_short_and_never_imports_av():
    source = RECORDER.read_text()
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert len(source.splitlines()) < 80
    assert not any(re.search(r"\bav\b", ast.unparse(node)) for node in imports)


def camera(folder, picture):
    """A camera with sound, ten frames a second, and a keyframe in each second."""
    folder.mkdir()
    inputs = ["-f", "lavfi", "-i", f"{picture}=size=160x90:rate=10", "-f", "lavfi", "-i", "sine"]
    coding = ["-c:v", "libx264", "-g", 10, "-bf", 0, "-pix_fmt", "yuv420p", "-c:a", "aac"]
    ffmpeg(*inputs, "-t", 60, *coding, "-preset", "ultrafast", folder / "clip.mp4")
    return CameraServer(folder, folder / "clip.mp4", sound=True)


def ffprobe(*arguments):
    command = ["ffprobe", "-v", "error", "-of", "json", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def picture_hashes(path):
    lines = ffmpeg("-i", path, "-an", "-fps_mode", "passthrough", "-f", "framemd5", "-").decode()
    return [line.split()[-1] for line in lines.splitlines() if not line.startswith("#")]


def connections_to(port):
    """Count the established TCP connections to a port on loopback."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(row[2].endswith(f":{port:04X}") and row[3] == "01" for row in rows)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts connections in /proc")
def test_it_records_gates_tracks_and_restreams_until_sigterm(tmp_path):
    require("trackers")
    out, log = tmp_path / "out", tmp_path / "log"
    with (
        camera(tmp_path / "door", "testsrc2") as door,
        camera(tmp_path / "yard", "smptebars") as yard,
        socket.socket() as dead,
        log.open("w") as output,
    ):
        dead.bind(("127.0.0.1", 0))  # It never listens, so this camera is down throughout.
        command = [sys.executable, RECORDER, "--model", write_folder(tmp_path / "m", detects=True)]
        command += ["--camera", "door", door.url(), "--camera", "yard", yard.url()]
        command += ["--camera", "shed", f"rtsp://127.0.0.1:{dead.getsockname()[1]}/cam"]
        command += ["--restream", yard.url("again")]
        started = time.time()
        with subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as process:

            def has(path, text):
                assert process.poll() is None, log.read_text()
                return path.exists() and text in path.read_text()

            try:
                wait_for(lambda: has(out / "events.jsonl", "\n"))
                wait_for(lambda: log.read_text().count("stream_connected") == 2)
                assert connections_to(door.port) == 2  # The other one is the camera's publisher.
                live = ffprobe("-rtsp_transport", "tcp", "-show_streams", yard.url("again/door"))
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0, log.read_text()
            finally:
                process.kill()

    assert [(s["codec_name"], s.get("width")) for s in live["streams"]] == [
        ("h264", 160),
        ("aac", None),
    ]
    printed = log.read_text()
    assert "shed disconnected" in printed
    assert not re.search(f"Traceback|failed|{PASSWORD}", printed), printed

    # The model finds one object in any picture, so the still camera shows that the gate works.
    (event,) = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    assert (event["camera"], event["label"], event["track"]) == ("door", "red", 0)
    assert event["box"] == pytest.approx([40, 33.75, 120, 56.25])
    assert started < event["wall_time"] < time.time()

    videos = {(path.parts[-3], path.parts[-2]): path for path in out.glob("*/*/*.mp4")}
    assert {*videos} == {("recordings", "door"), ("recordings", "yard"), ("clips", "door")}
    for (_, name), path in videos.items():
        streams = ffprobe("-count_frames", "-show_streams", path)["streams"]
        assert [stream["codec_name"] for stream in streams] == ["h264", "aac"]
        assert f"_saved {path}" in printed
        # The file holds the camera's own pictures, with none lost or repeated between them.
        saved = picture_hashes(path)
        assert len(saved) == int(streams[0]["nb_read_frames"]) >= 5
        assert " ".join(saved) in " ".join(picture_hashes(tmp_path / name / "clip.mp4"))


@pytest.mark.slow
def test_it_fails_when_no_camera_is_left(tmp_path):
    require("trackers")
    model = write_folder(tmp_path / "m", detects=True)
    command = [sys.executable, RECORDER, "--model", model, "--camera", "front door", "no.mp4"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "no such file" in result.stdout) == (1, True)
    assert result.stderr.endswith("error: no camera is left\n")


@pytest.mark.slow
def test_neither_a_model_that_raises_nor_a_wrong_url_costs_a_recording_anything(tmp_path):
    require("trackers")
    model, log = write_folder(tmp_path / "m", detects=True), tmp_path / "log"
    (model / "model.onnx").write_bytes(means())  # `Detect` refuses each of its results.
    with camera(tmp_path / "door", "testsrc2") as door, log.open("w") as output:
        command = [sys.executable, RECORDER, "--model", model, "--camera", "door", door.url()]
        wrong = (
            door.url("none"),
            door.url(password="no"),
            door.url().replace("rtsp", "rstp"),
            "typo",
        )
        for n, url in enumerate((*wrong, "rtsp://127.0.0.1:port/cam", "http://[")):
            command += ["--camera", f"wrong{n}", url]
        with subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as process:
            try:
                wait_for(lambda: log.read_text().count("ModelError") > 10 or process.poll())
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0, log.read_text()
            finally:
                process.kill()
    (path,) = tmp_path.glob("out/recordings/*/*.mp4")
    assert len(saved := picture_hashes(path)) > 20
    assert " ".join(saved) in " ".join(picture_hashes(tmp_path / "door" / "clip.mp4"))
