"""Servers on loopback: our own for files and MJPEG, mediamtx for cameras, rclone for S3."""

import base64
import contextlib
import copy
import functools
import hashlib
import http.server
import io
import json
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
import urllib.parse
import urllib.request
import zlib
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


class FileHandler(http.server.SimpleHTTPRequestHandler):
    """See `file_server`. It is also a proxy, to loopback alone."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.append(self.connection)
        with contextlib.suppress(OSError):
            if self.server.tls is None:
                super().handle()
                return
            self.finish()
            with self.server.tls.wrap_socket(self.request, server_side=True) as self.request:
                self.server.connections.append(self.request)
                self.setup()
                super().handle()

    def do_CONNECT(self):
        self.server.requests.append(self)
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.answer(200)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def do_GET(self):
        server, name = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path[1:])
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(copy.copy(self))
        path = Path(self.directory, name)
        if server.login and not self.is_logged_in():
            digest = f'Digest realm="r", nonce="n", qop="{server.qop}", opaque=""'
            digest += f", algorithm={server.algorithm}"
            self.answer(401, {"WWW-Authenticate": {"digest": digest}.get(server.login, "Basic")})
        elif server.intercept(self):
            pass
        elif name in server.redirects:
            self.answer(302, {"Location": server.redirects[name], **server.headers})
        elif not path.is_file():
            self.answer(404)
        else:
            self.send_file(path.read_bytes())

    do_POST = do_GET

    def answer(self, status, headers=(), length=0):
        self.send_response(status)
        size = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        for name, value in (dict(headers) | size).items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_file(self, data):
        server, status = self.server, 200
        headers = server.headers | ({"ETag": f'"{zlib.crc32(data)}"'} if server.etags else {})
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if found and server.ranges:
            start, last = int(found[1]), min(int(found[2] or len(data)), len(data) - 1)
            if start > last:
                self.answer(416)
                return
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            status, data = 206, data[start : last + 1]
        self.answer(status, headers, None if server.chunked else len(data))
        for at in range(0, len(data), 4096):
            if server.drops(server.sent):
                self.close_connection = True
                return
            piece = data[at : at + 4096]
            server.sent += len(piece)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if server.chunked else piece)
        if server.chunked:
            self.wfile.write(b"0\r\n\r\n")

    def is_logged_in(self):
        kind, _, given = self.headers.get("Authorization", "").partition(" ")
        if kind.lower() != self.server.login:
            return False
        if kind == "Basic":
            return base64.b64decode(given).decode() == f"{USER}:{PASSWORD}"

        algorithm = self.server.algorithm

        def hashed(*parts):
            name = "sha256" if algorithm.startswith("SHA-256") else "md5"
            return hashlib.new(name, ":".join(parts).encode()).hexdigest()

        fields = urllib.request.parse_keqv_list(urllib.request.parse_http_list(given))
        secret = hashed(USER, "r", PASSWORD)
        secret = hashed(secret, "n", fields["cnonce"]) if algorithm.endswith("-sess") else secret
        nonces = "n", fields["nc"], fields["cnonce"], "auth"
        return fields["response"] == hashed(secret, *nonces, hashed("GET", self.path))


@contextlib.contextmanager
def file_server(folder, certificate=None, client_authority=None, **settings):
    """Serve `folder` as real servers do, with keep-alive, and over TLS given one of trustme's
    certificates. It records its `requests`, its `connections` and how many bytes it has `sent`.

    The settings, which may be changed while it runs:
        ranges, etags, chunked: What its responses have.
        headers: Further ones for its responses.
        login: "basic" or "digest". The second has an `algorithm` and a `qop`.
        intercept: Is given each request's handler, and says whether it has answered in its place.
        redirects: Where each of these names leads.
        drops: Is given `sent` before every 4 kB, and says whether to break the connection.
    """
    tls = None
    if certificate is not None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(tls)
    if client_authority is not None:
        client_authority.configure_trust(tls)
        tls.verify_mode = ssl.CERT_REQUIRED
    with web_server(folder, FileHandler) as server:
        vars(server).update(ranges=True, etags=True, chunked=False, headers={}, login=None)
        vars(server).update(redirects={}, drops=lambda sent: False, sent=0, connections=[])
        vars(server).update(algorithm="MD5", qop="auth", intercept=lambda request: False)
        vars(server).update(settings, tls=tls)
        server.url = server.url.replace("http", "https" if tls else "http")
        try:
            yield server
        finally:
            hang_up(server)


def hang_up(server):
    for connection in server.connections:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)


@contextlib.contextmanager
def serving(server):
    """Have a server of `socketserver` answer on a thread, until the end of the block."""
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        thread.join()


@contextlib.contextmanager
def web_server(folder, handler=Handler):
    """A change of its `size` restarts the camera."""
    handler = functools.partial(handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = False
        server.requests, server.size, server.closing = [], (64, 48), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        with serving(server):
            try:
                yield server
            finally:
                server.closing.set()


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
    command += ["--auth-key", f"{USER},{PASSWORD}", "--dir-cache-time", "0s"]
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
    """mediamtx, with the ffmpeg program playing `clip` into its path "cam" for ever.

    Given one of trustme's certificates, it serves rtsps and rtmps too.
    """

    def __init__(self, folder, clip, certificate=None, *, sound=False):
        self.program = shutil.which(os.environ.get("MEDIAMTX", "mediamtx"))
        if self.program is None or shutil.which("ffmpeg") is None:
            pytest.skip("RTSP and HLS need ffmpeg and mediamtx, on the PATH or named by MEDIAMTX")
        self.folder, self.clip, self.sound = Path(folder), clip, sound
        self.port, self.hls_port = free_port(), free_port()
        self.rtp_port = free_port(socket.SOCK_DGRAM) & ~1
        self.certificate, self.tls_ports = certificate, {"rtsps": free_port(), "rtmps": free_port()}
        self.server = self.publisher = None

    def url(self, path="cam", password=PASSWORD):
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{path}"

    def tls_url(self, scheme, host="127.0.0.1"):
        if scheme == "rtmps":
            return f"rtmps://{host}:{self.tls_ports[scheme]}/cam?user={USER}&pass={PASSWORD}"
        return f"rtsps://{USER}:{PASSWORD}@{host}:{self.tls_ports[scheme]}/cam"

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
        if self.certificate is not None:
            self.certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "tls.pem")
            settings |= {"rtmp": True, "rtspEncryption": "optional", "rtmpEncryption": "strict"}
            for name in ("rtsp", "rtmp"):
                settings[f"{name}sAddress"] = f"127.0.0.1:{self.tls_ports[f'{name}s']}"
                settings[f"{name}ServerKey"] = settings[f"{name}ServerCert"] = "tls.pem"
            settings["rtspTransports"] = ["tcp"]
        (self.folder / "mediamtx.yml").write_text(json.dumps(settings))
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "cwd": self.folder}
        self.server = subprocess.Popen([self.program, "mediamtx.yml"], **quiet)
        self._wait_for(self._is_listening)
        play = ["-v", "quiet", "-re", "-stream_loop", "-1", "-i", self.clip, "-c", "copy"]
        play += [] if self.sound else ["-an"]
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
