"""Reading the coded frame size of an AVIF, which its container may understate.

libavif decodes a frame of up to 16384x16384 before it compares the size with the container's.
"""

from collections.abc import Iterator
from itertools import count

from model.errors import ImageError
from model.processing.header_limits import HEADER_FIELDS_MESSAGE, MAX_HEADER_FIELDS

OBU_SEQUENCE_HEADER = 1
# The boxes that lead to image data, and the offset of the first child in each one's payload.
CONTAINER_BOXES = {b"meta": 4, b"moov": 0, b"trak": 0, b"mdia": 0, b"minf": 0, b"stbl": 0}


class _BitReader:
    """Reads big-endian fields. All readers that share `field_counter` share one field limit."""

    def __init__(self, data: memoryview, field_counter: Iterator[int]) -> None:
        self.data, self._field_counter, self._bit_offset = data, field_counter, 0

    @property
    def remaining_bytes(self) -> int:
        return len(self.data) - self._bit_offset // 8

    def read(self, bit_count: int) -> int:
        """Return the next `bit_count` bits, or an arbitrary value past the end of the data."""
        if next(self._field_counter) > MAX_HEADER_FIELDS:
            raise ImageError(HEADER_FIELDS_MESSAGE)
        start, self._bit_offset = self._bit_offset // 8, self._bit_offset + bit_count
        value = int.from_bytes(self.data[start : (self._bit_offset + 7) // 8])
        return value >> (-self._bit_offset % 8) & (1 << bit_count) - 1

    def read_bytes(self, byte_count: int) -> "_BitReader":
        start, self._bit_offset = self._bit_offset // 8, self._bit_offset + 8 * byte_count
        return _BitReader(self.data[start : start + byte_count], self._field_counter)


def read_coded_pixel_count(data: bytes) -> int:
    """Return the pixel count of the largest AV1 frame in the AVIF `data`, or 0 if it has none."""
    view, field_counter = memoryview(data), count()
    boxes = list(_iter_boxes(_BitReader(view, field_counter)))
    pixel_count = 0
    for stream in (*_iter_items(view, boxes), *_iter_first_samples(view, boxes)):
        pixel_count = max(
            [pixel_count, *_iter_frame_pixel_counts(_BitReader(stream, field_counter))]
        )
    return pixel_count


def _iter_boxes(reader: _BitReader) -> Iterator[tuple[bytes, _BitReader]]:
    """Yield the type and payload of each leaf box, depth first."""
    while reader.remaining_bytes >= 8:
        size, box_type = reader.read(32), reader.read(32).to_bytes(4)
        payload_size = reader.read(64) - 16 if size == 1 else size - 8
        payload = reader.read_bytes(reader.remaining_bytes if payload_size < 0 else payload_size)
        if box_type == b"iinf":
            payload.read_bytes(2 if payload.read(32) >> 24 == 0 else 4)  # the entry count
        elif box_type in CONTAINER_BOXES:
            payload.read_bytes(CONTAINER_BOXES[box_type])
        else:
            yield box_type, payload
            continue
        yield from _iter_boxes(payload)


def _iter_items(data: memoryview, boxes: list[tuple[bytes, _BitReader]]) -> Iterator[memoryview]:
    """Yield the data of each AV1 image item: a still image, a grid tile or an alpha plane."""
    av1_item_ids = set()
    for entry in (payload for box_type, payload in boxes if box_type == b"infe"):
        item_id = entry.read(32 if entry.read(32) >> 24 > 2 else 16)
        if entry.read(48).to_bytes(6).endswith(b"av01"):
            av1_item_ids.add(item_id)
    inline_data = next((payload.data for box_type, payload in boxes if box_type == b"idat"), data)
    remaining_bytes = 4 * len(data)  # extents may overlap
    for table in (payload for box_type, payload in boxes if box_type == b"iloc"):
        version = table.read(32) >> 24
        offset_bits, length_bits, base_bits, index_bits = (8 * table.read(4) for _ in range(4))
        id_bits = 16 if version < 2 else 32
        for _ in range(table.read(id_bits)):
            item_id = table.read(id_bits)
            source = inline_data if version > 0 and table.read(16) & 15 == 1 else data
            table.read(16)  # data_reference_index
            base_offset, extents = table.read(base_bits), []
            for _ in range(table.read(16)):
                table.read(index_bits if version > 0 else 0)
                extents.append(
                    source[base_offset + table.read(offset_bits) :][: table.read(length_bits)]
                )
            if item_id in av1_item_ids and len(extents) == 1:
                yield extents[0]
            elif item_id in av1_item_ids:
                remaining_bytes -= sum(map(len, extents))
                if remaining_bytes < 0:
                    raise ImageError("the image is corrupt: its items exceed the file size")
                yield memoryview(b"".join(extents))


def _iter_first_samples(
    data: memoryview, boxes: list[tuple[bytes, _BitReader]]
) -> Iterator[memoryview]:
    """Yield the first sample of each AV1 track, which is the first frame of an animation."""
    are_av1, offsets, sizes = [], [], []
    for box_type, payload in boxes:
        if box_type == b"stsd":
            are_av1.append(b"av01" in bytes(payload.data))
        elif box_type in (b"stco", b"co64"):
            payload.read(64)  # the version and the entry count
            offsets.append(payload.read(32 if box_type == b"stco" else 64))
        elif box_type == b"stsz":
            _, common_size, _, first_size = (payload.read(32) for _ in range(4))
            sizes.append(common_size or first_size)
    for is_av1, offset, size in zip(are_av1, offsets, sizes, strict=True):
        if is_av1:
            yield data[offset : offset + size]


def _iter_frame_pixel_counts(stream: _BitReader) -> Iterator[int]:
    """Yield the maximum frame size of each sequence header among the OBUs in `stream`."""
    while stream.remaining_bytes > 0:
        header = stream.read(8)
        stream.read(8 if header & 4 else 0)  # the extension header
        payload = stream.read_bytes(_read_leb128(stream) if header & 2 else stream.remaining_bytes)
        if header >> 3 & 15 == OBU_SEQUENCE_HEADER:
            is_reduced_header = payload.read(5) & 1
            if is_reduced_header:
                payload.read(5)  # seq_level_idx
            else:
                _skip_operating_points(payload)
            width_bits, height_bits = payload.read(4) + 1, payload.read(4) + 1
            yield (payload.read(width_bits) + 1) * (payload.read(height_bits) + 1)


def _read_leb128(reader: _BitReader) -> int:
    value = 0
    for shift in range(0, 56, 7):
        byte = reader.read(8)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _skip_operating_points(reader: _BitReader) -> None:
    """Skip from timing_info_present_flag to frame_width_bits_minus_1 (AV1, section 5.5.1)."""
    buffer_delay_bits = 0
    if reader.read(1):  # timing_info_present_flag
        if reader.read(65) & 1:  # equal_picture_interval, followed by a variable-length code
            reader.read(next((zero_count for zero_count in range(32) if reader.read(1)), 0))
        if reader.read(1):  # decoder_model_info_present_flag
            buffer_delay_bits = (reader.read(47) >> 42) + 1
    has_display_delay = reader.read(1)
    for _ in range(reader.read(5) + 1):
        if reader.read(17) & 31 > 7:  # seq_level_idx
            reader.read(1)  # seq_tier
        if buffer_delay_bits and reader.read(1):
            reader.read(2 * buffer_delay_bits + 1)
        if has_display_delay and reader.read(1):
            reader.read(4)
