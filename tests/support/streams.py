"""Cameras on loopback: RTSP with H.264 over TCP, and HTTP MJPEG, with optional TLS."""

import base64
import itertools
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.client import parse_headers
from urllib.parse import quote

import av
import numpy as np
from PIL import Image

from tests.support.images import encode_image

USER, PASSWORD = "admin", "s3cr@t/word"
FPS, KEYFRAME_INTERVAL = 50, 10
INDEX_BITS, BIT_WIDTH = 12, 16
SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\n"
    "a=control:track1\r\n"
)


def make_numbered_frame(index):
    """Return RGB pixels whose columns are the bits of `index`."""
    bits = (index >> np.arange(INDEX_BITS)) & 1
    return np.tile((255 * bits).astype(np.uint8).repeat(BIT_WIDTH)[:, None], (64, 1, 3))


def read_frame_number(pixels):
    bits = pixels[32, BIT_WIDTH // 2 :: BIT_WIDTH, 1] > 128
    return int((bits << np.arange(INDEX_BITS)).sum())


class CameraServer(socketserver.ThreadingTCPServer):
    def __init__(self, scheme, tls_context):
        handler = RtspHandler if scheme.startswith("rtsp") else MjpegHandler
        super().__init__(("127.0.0.1", 0), handler)
        self.tls_context = tls_context
        host = "localhost" if tls_context else "127.0.0.1"
        self.address = f"{host}:{self.server_address[1]}"
        self.url = f"{scheme}://{USER}:{quote(PASSWORD, safe='')}@{self.address}/live"
        self.mode = "stream"  # or "disconnect", "stall" or "html"
        self.sent_count = 0
        self.stopped = threading.Event()

    def finish_request(self, request, client_address):
        request.settimeout(10)
        with suppress(OSError):  # the client disconnected
            if self.tls_context:
                request = self.tls_context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)

    def generate_frames(self):
        while not self.stopped.wait(1 / FPS) and self.mode != "disconnect":
            if self.mode != "stall":
                yield make_numbered_frame(self.sent_count)
                self.sent_count += 1


class CameraHandler(socketserver.StreamRequestHandler):
    def read_request(self):
        """Return the method, the headers, and whether they have the right credentials."""
        method = self.rfile.readline().decode().partition(" ")[0]
        headers = parse_headers(self.rfile)
        expected = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        return method, headers, headers["Authorization"] == f"Basic {expected}"

    def send_response(self, status_line, *header_lines, body=""):
        self.wfile.write("\r\n".join([status_line, *header_lines, "", body]).encode())


class MjpegHandler(CameraHandler):
    def handle(self):
        if not self.read_request()[2]:
            self.send_response("HTTP/1.0 401 Unauthorized", 'WWW-Authenticate: Basic realm="a"')
        elif self.server.mode == "html":
            self.send_response("HTTP/1.0 200 OK", "Content-Length: 7", body="Log in\n")
        else:
            self.send_response(
                "HTTP/1.0 200 OK", "Content-Type: multipart/x-mixed-replace; boundary=frame"
            )
            for pixels in self.server.generate_frames():
                jpeg = encode_image(Image.fromarray(pixels))
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}"
                self.wfile.write(f"{header}\r\n\r\n".encode() + jpeg + b"\r\n")


class RtspHandler(CameraHandler):
    interleaved_packets = b""

    def handle(self):
        method = None
        while method != "PLAY":
            method, headers, is_authorized = self.read_request()
            if not method or self.server.mode == "disconnect":
                return
            sequence = f"CSeq: {headers['CSeq']}"
            if not is_authorized:
                challenge = 'WWW-Authenticate: Basic realm="a"'
                self.send_response("RTSP/1.0 401 Unauthorized", sequence, challenge)
                continue
            body = SDP if method == "DESCRIBE" else ""
            lines = [sequence, f"Content-Length: {len(body)}"]
            if method == "SETUP":
                lines += ["Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"]
            self.send_response("RTSP/1.0 200 OK", *lines, body=body)
        self.send_video()

    def send_video(self):
        options = {"packetsize": "1400", "rtpflags": "skip_rtcp"}
        with av.open(self, "w", "rtp", container_options=options) as container:
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(KEYFRAME_INTERVAL)}
            stream = container.add_stream("libx264", FPS, options)
            stream.cctx.height, stream.cctx.width = make_numbered_frame(0).shape[:2]
            stream.cctx.thread_count = 1
            for pts, pixels in zip(itertools.count(), self.server.generate_frames()):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts = pts
                container.mux(stream.encode(frame))
                data, self.interleaved_packets = self.interleaved_packets, b""
                self.wfile.write(data)

    def write(self, rtp_packet):
        """The output of the RTP muxer, which writes one packet per call."""
        self.interleaved_packets += struct.pack(">cBH", b"$", 0, len(rtp_packet)) + rtp_packet


def create_certificate(directory, host="localhost"):
    """Write a self-signed certificate and its key to one file, and return its path."""
    path = directory / f"{host}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = "-subj", f"/CN={host}", "-addext", f"subjectAltName=DNS:{host}"
    subprocess.run(
        [*command.split(), *names, "-keyout", path, "-out", path], check=True, capture_output=True
    )
    return path


@contextmanager
def run_camera(scheme, certificate_path=None):
    tls_context = None
    if certificate_path:
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.load_cert_chain(certificate_path)
    with CameraServer(scheme, tls_context) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
