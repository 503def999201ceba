"""One connection to an RTSP or HTTP MJPEG camera, which yields its video packets."""

import errno
import ssl
import time
from collections.abc import Generator
from dataclasses import dataclass
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from model.errors import YolodError

RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video"}  # UDP loses packets
# The demuxer is fixed, so that a server cannot send a playlist that opens other files or URLs.
DEMUXERS = {"rtsp": "rtsp", "rtsps": "rtsp", "http": "mpjpeg", "https": "mpjpeg"}
COMMON_OPTIONS = {
    "protocol_whitelist": "http,tcp",
    "analyzeduration": "1",  # microseconds; the default delays the first frame by 5 seconds
    "fpsprobesize": "0",
}
MAX_CLOCK_DIFFERENCE = 10  # seconds between the camera's timestamps and the local clock
TICKS_PER_SECOND = 1_000_000


@dataclass(frozen=True)
class StreamPacket:
    """One encoded frame, whose PTS is `time.monotonic()` in `TICKS_PER_SECOND`."""

    packet: av.Packet[av.VideoStream]
    decoder: av.VideoCodecContext  # one per connection; it outlives the connection


def validate_stream_url(url: str) -> None:
    """Raise YolodError, without quoting `url`, if it cannot name a supported camera."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in DEMUXERS and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise YolodError(
            "not a file or a valid URL: expected rtsp, rtsps, http or https://[USER:PASSWORD@]"
            "HOST[:PORT]/PATH, with the special characters of PASSWORD percent-encoded"
        )


def receive_packets(url: str, timeout: float) -> Generator[StreamPacket]:
    """Connect to `url`, and yield packets from the first keyframe until the stream ends.

    Raises:
        YolodError: Connecting or reading failed, or took more than `timeout` seconds. The message
            never contains `url`, which FFmpeg's exceptions do.
    """
    scheme, separator, remainder = url.partition(":")
    scheme = scheme.lower()
    demuxer, uses_tls = DEMUXERS[scheme], scheme in ("rtsps", "https")
    options = COMMON_OPTIONS | (RTSP_OPTIONS if demuxer == "rtsp" else {})
    if uses_tls:
        options |= {"protocol_whitelist": "https,tcp,tls", "tls_verify": "1"}
        if ca_file := ssl.get_default_verify_paths().cafile:  # FFmpeg ignores SSL_CERT_FILE
            options["ca_file"] = ca_file
    container = None
    try:
        with av.open(
            scheme + separator + remainder, "r", demuxer, container_options=options, timeout=timeout
        ) as container:
            yield from _demux_video(container, has_timestamps=demuxer == "rtsp")
    except av.ExitError:
        raise YolodError(f"the camera sent no data for {timeout:g} s") from None
    except (av.InvalidDataError, av.EOFError):
        expected = "RTSP" if demuxer == "rtsp" else "MJPEG (multipart/x-mixed-replace)"
        raise YolodError(f"the response is not a valid {expected} stream") from None
    except av.FFmpegError as error:
        is_tls_error = uses_tls and container is None and error.errno == errno.EIO
        hint = "; to trust a camera's own certificate, set SSL_CERT_FILE" if is_tls_error else ""
        raise YolodError(f"{error.strerror}{hint}") from None


def _demux_video(container: InputContainer, has_timestamps: bool) -> Generator[StreamPacket]:
    stream = next((stream for stream in container.streams.video if stream.cctx), None)
    if stream is None:
        raise YolodError("the camera has no video stream in a supported codec")
    decoder = av.CodecContext.create(stream.cctx.name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = stream.cctx.extradata, 1  # frame threads add delay
    clock_offset, has_keyframe = None, False
    for packet in container.demux(stream):
        has_keyframe = has_keyframe or packet.is_keyframe
        if not (packet.size and has_keyframe) or packet.is_corrupt:
            continue
        timestamp = arrival_time = time.monotonic()
        if has_timestamps and packet.pts is not None:  # unlike arrival times, these have no jitter
            camera_time = packet.pts * float(stream.time_base or 0)
            offset = arrival_time - camera_time
            if clock_offset is None or abs(offset - clock_offset) > MAX_CLOCK_DIFFERENCE:
                clock_offset = offset
            timestamp = camera_time + clock_offset
        packet.pts = packet.dts = round(timestamp * TICKS_PER_SECOND)
        yield StreamPacket(packet, decoder)
