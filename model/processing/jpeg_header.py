"""A strict JPEG header parser that selects the files which are safe to decode on a GPU."""

import struct

import numpy as np

from model.config import ModelConfig
from model.processing.jpeg import EOI_MARKER
from model.processing.orientation import parse_exif_orientation, transpose_size
from model.processing.preprocessing import EncodedJpeg, compute_geometry
from model.types import Size

MAX_JPEG_BYTES = 16 << 20
MAX_PIXEL_COUNT = 32_000_000
MIN_SIDE, MAX_SIDE = 32, 8192
MAX_SEGMENT_COUNT = 64

SOI_MARKER = b"\xff\xd8"
SOF0, DHT, SOS, DQT, DRI, APP1, APP14, COM = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD, 0xE1, 0xEE, 0xFE
METADATA_MARKERS = frozenset([*range(0xE0, 0xF0), COM])
# The sampling factors of Y, Cb and Cr in 4:4:4, 4:2:2 and 4:2:0.
SAMPLING_FACTORS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
YCBCR_COMPONENT_IDS = b"\1\2\3"
SEQUENTIAL_SCAN_PARAMETERS = b"\0\x3f\0"  # Ss, Se, and Ah with Al


def probe_baseline_jpeg(data: bytes, config: ModelConfig) -> EncodedJpeg | None:
    """Prepare `data` for a GPU decoder, or return None if a CPU has to decode it.

    Only an 8-bit, single-scan, baseline YCbCr JPEG of bounded size that ends in an EOI marker
    passes. Its entropy-coded data is not checked.
    """
    if len(data) > MAX_JPEG_BYTES or data[:2] != SOI_MARKER or data[-2:] != EOI_MARKER:
        return None
    offset, size, exif, tables = 2, None, None, {}
    for _ in range(MAX_SEGMENT_COUNT):
        if offset + 4 > len(data):
            return None
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        start, end = offset + 4, offset + 2 + length
        if prefix != 0xFF or not start <= end < len(data):
            return None
        if marker == SOS:
            break
        if marker == SOF0 and size is None:
            if (size := _parse_frame_header(data[start:end])) is None:
                return None
        elif marker == APP1 and exif is None and data.startswith(b"Exif\0\0", start):
            exif = data[start:end]
        elif marker == APP14 and data.startswith(b"Adobe", start) and data[end - 1] != 1:
            return None  # the components are not YCbCr
        elif marker not in METADATA_MARKERS and marker not in (DHT, DQT, DRI):
            return None
        if marker not in METADATA_MARKERS:
            tables[offset, end] = marker
        offset = end
    else:
        return None
    is_single_scan = length == 12 and data[end - 3 : end] == SEQUENTIAL_SCAN_PARAMETERS
    if size is None or not is_single_scan or DHT not in tables.values():
        return None
    orientation = 1
    if exif is not None:  # remove it, or the decoder would apply its own reading of the orientation
        orientation, view = parse_exif_orientation(exif), memoryview(data)
        data = b"".join([SOI_MARKER, *(view[a:b] for a, b in tables), view[offset:]])
    geometry = compute_geometry(transpose_size(size, orientation), config)
    return EncodedJpeg(np.frombuffer(data, np.uint8), orientation, geometry)


def _parse_frame_header(payload: bytes) -> Size | None:
    """Return the width and height in an SOF0 `payload`, or None if the frame is not supported."""
    if payload[6::3] != YCBCR_COMPONENT_IDS or payload[7::3] not in SAMPLING_FACTORS:
        return None
    bit_depth, height, width, component_count = struct.unpack_from(">BHHB", payload)
    is_bounded = min(width, height) >= MIN_SIDE and max(width, height) <= MAX_SIDE
    if (bit_depth, component_count) != (8, 3) or not is_bounded or width * height > MAX_PIXEL_COUNT:
        return None
    return width, height
