"""Bounding the work that Pillow does for a header, which precedes the memory budget's check."""

import struct

from model.errors import ImageError

MAX_HEADER_FIELDS = 100_000
MAX_TIFF_TAG_VALUES = 200_000  # one strip for each row of each plane of a 65,535-row RGB image
TIFF_BYTE_TYPES = 1, 2, 7  # BYTE, ASCII and UNDEFINED, which Pillow does not unpack
TIFF_OFFSET_TAGS = 273, 324  # StripOffsets and TileOffsets
HEADER_FIELDS_MESSAGE = f"the image is corrupt: its header exceeds {MAX_HEADER_FIELDS} fields"


def remove_gif_disposal(data: bytes) -> bytes:
    """Return the GIF `data` with no disposal method on its first frame, and no other extensions.

    Pillow allocates the disposal buffer, up to 4 GB, on opening. Only later frames use it.
    """
    has_palette, palette_bits = data[10] & 0x80, (data[10] & 7) + 1
    header_end = offset = 13 + (3 << palette_bits if has_palette else 0)
    control_extension, is_in_extension = b"", False
    for _ in range(MAX_HEADER_FIELDS):
        if offset >= len(data) or (not is_in_extension and data[offset] in b",;"):
            return data[:header_end] + control_extension + data[offset:]
        if is_in_extension:  # a sequence of sub-blocks, which ends with an empty one
            is_in_extension = data[offset] > 0
            offset += 1 + data[offset]
        elif data.startswith(b"!", offset):
            if data.startswith(b"!\xf9\4", offset) and offset + 7 <= len(data):
                transparency_flag, color_index = data[offset + 3] & 1, data[offset + 6]
                control_extension = b"!\xf9\4" + bytes([transparency_flag, 0, 0, color_index, 0])
            offset, is_in_extension = offset + 2, True
        else:
            offset += 1
    raise ImageError(HEADER_FIELDS_MESSAGE)


def check_tiff_tag_sizes(data: bytes) -> None:
    """Raise ImageError if a tag in the first directory of the TIFF `data` has too many values.

    Pillow creates Python objects for each value on opening.
    """
    order = "<" if data.startswith(b"II") else ">"
    is_bigtiff = b"+" in data[2:4]
    layouts = ("8xQ", "Q", "HHQ8x") if is_bigtiff else ("4xI", "H", "HHI4x")
    header, counter, entry = (struct.Struct(order + layout) for layout in layouts)
    try:
        (offset,) = header.unpack_from(data)
        (tag_count,) = counter.unpack_from(data, offset)
        if tag_count > MAX_HEADER_FIELDS:
            raise ImageError(HEADER_FIELDS_MESSAGE)
        for index in range(tag_count):
            tag, tag_type, value_count = entry.unpack_from(
                data, offset + counter.size + index * entry.size
            )
            is_unpacked = tag in TIFF_OFFSET_TAGS or tag_type not in TIFF_BYTE_TYPES
            if is_unpacked and MAX_TIFF_TAG_VALUES < value_count <= len(data):
                raise ImageError(
                    f"TIFF tag {tag} has {value_count} values; the limit is {MAX_TIFF_TAG_VALUES}"
                )
    except (struct.error, OverflowError):
        return  # Pillow reports the truncated directory
