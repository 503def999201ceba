"""Building image files that Pillow's encoders cannot write."""

import struct
import zlib

import cv2
import numpy as np


def build_png(width, height, depth, color_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    tagged = [name.encode() + body for name, body in parts.items()]
    framed = (struct.pack(f">I{len(p)}sI", len(p) - 4, p, zlib.crc32(p)) for p in tagged)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def split_jpeg(data):
    """Return the marker segments before the first scan, and the remaining bytes."""
    segments, offset = [], 2
    while data[offset + 1] != 0xDA:
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        segments.append(data[offset:end])
        offset = end
    return segments, data[offset:]


def encode_lossless_jpeg(image):
    """Encode a grayscale image as SOF3, with predictor 1 and 4-bit Huffman codes."""
    samples = np.asarray(image, int)
    first_column = np.concatenate([[128], samples[:-1, 0]])[:, None]
    codes = {0: "0000"}
    for value in range(1, 256):
        length = value.bit_length()
        codes[value] = f"{length:04b}{value:b}"
        codes[-value] = f"{length:04b}{(1 << length) - 1 - value:0{length}b}"
    bits = "".join(map(codes.get, np.diff(samples, prepend=first_column).ravel().tolist()))
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    frame = struct.pack(">HHBHHB3B", 0xFFC3, 11, 8, image.height, image.width, 1, 1, 0x11, 0)
    table = b"\xff\xc4\0\x1c\0" + bytes([0, 0, 0, 9, *[0] * 12, *range(9)])
    return b"\xff\xd8" + frame + table + b"\xff\xda\0\x08\1\1\0\1\0\0" + scan + b"\xff\xd9"


def replace_jpeg_size(data, width, height):
    offset = next(data.index(s) for s in split_jpeg(data)[0] if s[1] in (0xC0, 0xC2)) + 5
    return data[:offset] + struct.pack(">HH", height, width) + data[offset + 4 :]


def build_tiff(tags, pixel_data):
    """Build a TIFF from {tag: [32-bit values]}, with `pixel_data` at offset 8."""
    body, entries = pixel_data, b""
    for tag, values in sorted(tags.items()):
        value_or_offset = values[0] if len(values) == 1 else 8 + len(body)
        entries += struct.pack("<HHII", tag, 4, len(values), value_or_offset)
        body += np.array(values, "<u4").tobytes()
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


def build_gif(width, height, disposal):
    """Build a GIF that declares `width` and `height`, and has data for one pixel."""
    header = b"GIF89a" + struct.pack("<HHBBB", width, height, 0x80, 0, 0) + b"\0\0\0\1\1\2"
    control = b"!\xf9\4" + bytes([disposal << 2 | 1, 0, 0, 1, 0])
    return header + control + b"," + struct.pack("<4HB", 0, 0, width, height, 0) + b"\2\2D\1\0;"


def encode_16bit_color(samples, extension, *options):
    """Encode RGB or RGBA uint16 `samples` with OpenCV's `imencode` and its `options`."""
    channel_order = [2, 1, 0, 3][: samples.shape[2]]
    return cv2.imencode(extension, samples[..., channel_order], options)[1].tobytes()
