"""Locating the marker segments and scans of a possibly corrupt JPEG, as libjpeg does."""

import re
from collections.abc import Iterator

from model.errors import ImageError

MAX_SCAN_COUNT = 100  # encoders write about 10, and each costs a pass over all coefficients
MAX_SCANNED_PIXELS = 4_000_000_000  # scans times pixels: a few seconds of decoding
MAX_SEGMENT_COUNT = 100_000

EOI, SOS, DRI = 0xD9, 0xDA, 0xDD
SOF_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
ANY_MARKER = re.compile(rb"\xff[^\0\xff]")
SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # EOI, or a marker with a length field


def read_bit_depth(data: bytes) -> int | None:
    """Return the sample precision in the frame header of `data`, or None if it has none."""
    for marker, start, _ in _iter_segments(data):
        if marker in SOF_MARKERS and start < len(data):
            return data[start]
    return None


def check_scan_count(data: bytes, pixel_count: int) -> None:
    """Raise ImageError if `data` has too many scans for an image of `pixel_count` pixels."""
    limit = min(MAX_SCAN_COUNT, MAX_SCANNED_PIXELS // pixel_count)
    if data.count(b"\xff\xda") <= limit:  # an upper bound, which counts metadata too
        return
    if sum(marker == SOS for marker, _, _ in _iter_segments(data)) > limit:
        raise ImageError(f"this JPEG has more than {limit} scans, the limit for its size")


def has_restart_interval(data: bytes) -> bool:
    """Return whether `data` defines a nonzero restart interval."""
    return any(
        marker == DRI and any(data[start:end]) for marker, start, end in _iter_segments(data)
    )


def find_last_scan_end(data: bytes) -> int:
    """Return the offset of the marker that ends the entropy-coded data of the last scan."""
    scan_offset = max((end for marker, _, end in _iter_segments(data) if marker == SOS), default=0)
    pattern = SEGMENT_MARKER if has_restart_interval(data) else ANY_MARKER
    match = pattern.search(data, scan_offset)
    return match.start() if match else len(data)


def _iter_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker and the payload's start and end offsets of each segment before EOI."""
    offset = 0
    for _ in range(MAX_SEGMENT_COUNT):
        match = SEGMENT_MARKER.search(data, offset)
        if match is None or (marker := match[0][1]) == EOI:
            return
        start = match.end() + 2
        offset = max(start, match.end() + int.from_bytes(data[match.end() : start]))
        yield marker, start, offset
    raise ImageError(f"the image is corrupt: it has more than {MAX_SEGMENT_COUNT} segments")
