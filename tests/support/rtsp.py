"""An RTSP camera on loopback whose first packets are chosen, which a real server leaves to luck."""

import base64
import contextlib
import http.client
import socket
import socketserver
import struct

import av

from tests.support.servers import serving

_CLOCK, _SOUND_RATE = 90_000, 8000


class _Handler(socketserver.StreamRequestHandler):
    has_sound = has_played = False

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while (request := self.rfile.readline()) and not self.has_played:
                self.answer(request.split()[0], http.client.parse_headers(self.rfile))
            self.rfile.read()  # Closing with bytes unread would reset the connection.

    def answer(self, method, headers):
        body = self.server.description if method == b"DESCRIBE" else ""
        lines = ["RTSP/1.0 200 OK", f"CSeq: {headers['CSeq']}", "Session: 1"]
        if method == b"SETUP":
            lines.append(f"Transport: {headers['Transport']}")
            self.has_sound = "interleaved=2" in headers["Transport"]
        lines += [f"Content-Length: {len(body)}", "", body]
        self.wfile.write("\r\n".join(lines).encode())
        if method == b"PLAY":
            for channel, packet in self.server.packets:
                if self.has_sound or not channel:
                    self.wfile.write(struct.pack(">cBH", b"$", channel, len(packet)) + packet)
            self.has_played = True
            self.connection.shutdown(socket.SHUT_WR)


def _rtp_packets(frames, sound_first):
    """Return each packet with its channel. There is a piece of silence before each frame."""
    packets, numbers = [], {0: 0, 2: 0}

    def send(channel, kind, ticks, payload):
        numbers[channel] += 1
        header = struct.pack(">BBHII", 0x80, kind, numbers[channel], 10**6 + ticks, channel)
        packets.append((channel, header + payload))

    times = sorted(time for time, _ in frames)
    silence = b"\xd5" * round((times[1] - times[0]) * _SOUND_RATE)
    for n, (time, units) in enumerate(frames):
        if sound_first or n > 2:
            send(2, 8, n * len(silence), silence)
        for unit in units:
            send(0, 96 | 0x80 * (unit is units[-1]), round((time - times[0]) * _CLOCK), unit)
    return packets


def frames_of(path):
    """Return the time and the NAL units of each frame of H.264 or HEVC in MPEG-TS, as stored."""
    with av.open(str(path)) as container:
        return [
            (p.pts * p.time_base, [unit.rstrip(b"\0") for unit in bytes(p).split(b"\0\0\1")[1:]])
            for p in container.demux(video=0)
            if p.size
        ]


@contextlib.contextmanager
def scripted_camera(frames, codec="H264", *, sound_first=False, described=()):
    """Yield the URL of a camera that sends these frames at once, and then hangs up.

    Args:
        described: The parameter sets of H.264 to put in its description.
    """
    sets = ",".join(base64.b64encode(unit).decode() for unit in described)
    lines = ["v=0", "s=camera", "m=video 0 RTP/AVP 96", f"a=rtpmap:96 {codec}/{_CLOCK}"]
    lines += [f"a=fmtp:96 packetization-mode=1;sprop-parameter-sets={sets}"] * bool(sets)
    lines += ["a=control:video", "m=audio 0 RTP/AVP 8", "a=control:sound", ""]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.daemon_threads = True
        server.description, server.packets = "\r\n".join(lines), _rtp_packets(frames, sound_first)
        with serving(server):
            yield f"rtsp://127.0.0.1:{server.server_address[1]}/cam"
