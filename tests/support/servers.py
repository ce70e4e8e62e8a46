"""Servers on loopback: a plain one for files and MJPEG, mediamtx for cameras, rclone for S3."""

import base64
import contextlib
import functools
import http.server
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from PIL import Image

USER, PASSWORD = "viewer", "s3" + "cret"


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder. "/mjpeg" is a camera, "/half/NAME" breaks off, and "/stall/NAME" hangs."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        kind, _, name = self.path[1:].partition("/")
        with contextlib.suppress(ConnectionError):
            if kind == "mjpeg":
                self.send_pictures()
            elif kind == "unsized":
                self.send_response(200)
                self.end_headers()
                self.wfile.write(Path(self.directory, name).read_bytes())
            elif kind in ("half", "stall"):
                data = Path(self.directory, name).read_bytes()
                self.send_response(200)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data[: len(data) // 2])
                if kind == "stall":
                    self.server.closing.wait()
            else:
                super().do_GET()

    def send_pictures(self):
        server = self.server
        picture, size = io.BytesIO(), server.size
        Image.new("RGB", size, "teal").save(picture, "JPEG")
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % picture.tell()
        while server.size == size and not server.closing.wait(0.02):
            self.wfile.write(head + picture.getvalue() + b"\r\n")


@contextlib.contextmanager
def web_server(folder):
    """A change of its `size` restarts the camera."""
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = False
        server.requests, server.size, server.closing = [], (64, 48), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def s3_server(folder):
    """Serve each folder in `folder` as a bucket, and give the AWS variables that lead there."""
    if (program := shutil.which(os.environ.get("RCLONE", "rclone"))) is None:
        pytest.skip("S3 needs rclone, on the PATH or named by RCLONE")
    port = free_port()
    command = [program, "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--config", ""]
    command += ["--auth-key", f"{USER},{PASSWORD}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None, "rclone has ended"
                time.sleep(0.02)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": USER,
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
            }
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class CameraServer:
    """mediamtx, with the ffmpeg program playing `clip` into its path "cam" for ever."""

    def __init__(self, folder, clip):
        self.program = shutil.which(os.environ.get("MEDIAMTX", "mediamtx"))
        if self.program is None or shutil.which("ffmpeg") is None:
            pytest.skip("RTSP and HLS need ffmpeg and mediamtx, on the PATH or named by MEDIAMTX")
        self.folder, self.clip = Path(folder), clip
        self.port, self.hls_port = free_port(), free_port()
        self.rtp_port = free_port(socket.SOCK_DGRAM) & ~1
        self.server = self.publisher = None

    def url(self, path="cam", password=PASSWORD):
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{path}"

    def hls_url(self):
        return f"http://{USER}:{PASSWORD}@127.0.0.1:{self.hls_port}/cam/index.m3u8"

    def start(self):
        rights = [{"action": "publish"}, {"action": "read"}]
        settings = {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp", "udp"],
            "rtpAddress": f"127.0.0.1:{self.rtp_port}",
            "rtcpAddress": f"127.0.0.1:{self.rtp_port + 1}",
            "hlsAddress": f"127.0.0.1:{self.hls_port}",
            "hlsVariant": "mpegts",
            "hlsAlwaysRemux": True,
            **dict.fromkeys(["rtmp", "webrtc", "srt"], False),
            "authInternalUsers": [{"user": USER, "pass": PASSWORD, "permissions": rights}],
            "paths": {"all_others": {}},
        }
        (self.folder / "mediamtx.yml").write_text(json.dumps(settings))
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "cwd": self.folder}
        self.server = subprocess.Popen([self.program, "mediamtx.yml"], **quiet)
        self._wait_for(self._is_listening)
        play = ["-v", "quiet", "-re", "-stream_loop", "-1", "-i", self.clip, "-an", "-c", "copy"]
        send = ["-f", "rtsp", "-rtsp_transport", "tcp", self.url()]
        self.publisher = subprocess.Popen(["ffmpeg", *play, *send], **quiet)
        self._wait_for(self._is_published)

    def kill(self):
        for process in (self.server, self.publisher):
            if process is not None:
                process.kill()
                process.wait()

    def freeze(self):
        self.server.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.server.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def _is_listening(self):
        return is_listening(self.port)

    def _is_published(self):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        request = f"DESCRIBE rtsp://127.0.0.1:{self.port}/cam RTSP/1.0\r\nCSeq: 1\r\n"
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as probe:
            probe.sendall(f"{request}Authorization: Basic {login}\r\n\r\n".encode())
            return probe.recv(99).startswith(b"RTSP/1.0 200")

    def _wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert self.server.poll() is None, "mediamtx has ended"
            assert time.monotonic() < deadline, f"mediamtx: not {condition.__name__}"
            time.sleep(0.02)
