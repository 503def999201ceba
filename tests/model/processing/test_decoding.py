from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from model.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from model.processing.avif_header import read_coded_pixel_count
from model.processing.decoding import decode_image, read_exif_orientation
from model.processing.formats import open_image
from model.processing.memory_budget import MemoryBudget
from model.processing.preprocessing import limit_size
from tests.support.image_files import (
    build_gif,
    build_png,
    build_tiff,
    encode_lossless_jpeg,
    replace_jpeg_size,
    split_jpeg,
)
from tests.support.images import CAT, CAT_JPEG, encode_image, mean_absolute_error

SMALL_IMAGE = CAT.resize((150, 100))
GRAY = SMALL_IMAGE.convert("L")
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]
# The transposition that each EXIF orientation undoes.
INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def decode_full_size(data, **options):
    return decode_image(data, lambda size: size, **options)[0]


@pytest.mark.parametrize("image_format", FORMATS)
def test_supported_format_decodes_to_source_pixels(image_format):
    assert (
        mean_absolute_error(decode_full_size(encode_image(SMALL_IMAGE, image_format)), SMALL_IMAGE)
        < 5
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_orientation_is_applied(image_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = (
            SMALL_IMAGE.transpose(INVERSE_TRANSPOSITIONS[orientation])
            if orientation > 1
            else SMALL_IMAGE
        )
        pixels, size = decode_image(
            encode_image(image, image_format, exif=exif.tobytes()), lambda size: size
        )
        assert size == SMALL_IMAGE.size
        assert mean_absolute_error(pixels, SMALL_IMAGE) < 5, orientation


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\xff"]
)
def test_malformed_exif_is_ignored(image_format, exif):
    assert (
        mean_absolute_error(
            decode_full_size(encode_image(SMALL_IMAGE, image_format, exif=exif)), SMALL_IMAGE
        )
        < 5
    )


@pytest.mark.parametrize(
    ("image_format", "samples"),
    [
        ("PNG", np.asarray(GRAY, "<u2") * 257),
        ("TIFF", np.asarray(GRAY, "<u2") * 257),
        ("TIFF", (np.asarray(GRAY, "<u2") * 257).astype(">u2")),
        ("TIFF", np.asarray(GRAY, np.float32) / 255),
    ],
)
def test_high_bit_depth_grayscale_matches_8bit(image_format, samples):
    assert (
        mean_absolute_error(
            decode_full_size(encode_image(Image.fromarray(samples), image_format)),
            GRAY.convert("RGB"),
        )
        == 0
    )


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF"), ("RGBA", "TIFF")],
)
def test_transparent_pixels_become_white(mode, image_format):
    image = SMALL_IMAGE.convert(mode)
    alpha = Image.new("L", image.size, 255)
    alpha.paste(0, (0, 0, 75, 100))
    image.putalpha(alpha)
    pixels = decode_full_size(encode_image(image, image_format))
    assert (pixels[:, :75] == 255).all()
    assert mean_absolute_error(pixels[:, 75:], np.asarray(image.convert("RGB"))[:, 75:]) < 6


@pytest.mark.parametrize(
    ("depth", "color_type", "row", "key"),
    [
        (1, 0, b"\x40", b"\0\0"),
        (2, 0, b"\x70", b"\0\x01"),
        (4, 0, b"\x3f", b"\0\x03"),
        (8, 0, b"\x30\xff", b"\0\x30"),
        (16, 0, b"\x12\x34\xff\xff", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + b"\xff" * 6, b"\x12\x34" * 3),
    ],
)
def test_png_color_key_becomes_white_at_every_bit_depth(depth, color_type, row, key):
    assert (
        decode_full_size(build_png(2, 1, depth, color_type, b"\0" + row, tRNS=key)) == 255
    ).all()


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("L", "JPEG", {}),
        ("1", "PNG", {}),
        ("P", "PNG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
    ],
)
def test_color_mode_converts_to_rgb(mode, image_format, options):
    image = SMALL_IMAGE.convert(mode)
    assert (
        mean_absolute_error(
            decode_full_size(encode_image(image, image_format, **options)), image.convert("RGB")
        )
        < 4
    )


@pytest.mark.parametrize("max_side", [451, 225, 100, 32])
def test_lossless_jpeg_matches_png_at_every_scale(max_side):
    image, select_size = CAT.convert("L"), partial(limit_size, max_side)
    actual, size = decode_image(encode_lossless_jpeg(image), select_size)
    assert size == image.size
    assert (
        mean_absolute_error(actual, decode_image(encode_image(image, "PNG"), select_size)[0]) == 0
    )


def test_ycck_jpeg_converts_to_rgb():
    # Pillow inverts CMYK planes when encoding, so the file holds the YCbCr of CMY, with K=0.
    cmy = Image.fromarray(255 - np.asarray(SMALL_IMAGE)).convert("YCbCr")
    planes = np.dstack([255 - np.asarray(cmy), np.zeros((100, 150), np.uint8)])
    data = bytearray(encode_image(Image.frombytes("CMYK", SMALL_IMAGE.size, planes.tobytes())))
    data[data.index(b"Adobe") + 11] = 2
    assert mean_absolute_error(decode_full_size(bytes(data)), SMALL_IMAGE) < 4


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "PNG", "WEBP", "TIFF"])
def test_multi_frame_image_decodes_first_frame(image_format):
    data = encode_image(
        SMALL_IMAGE,
        image_format,
        save_all=True,
        append_images=[Image.new("RGB", SMALL_IMAGE.size, "blue")],
    )
    assert mean_absolute_error(decode_full_size(data), SMALL_IMAGE) < 6


def test_nonconforming_camera_jpegs_decode():
    segments, scan = split_jpeg(CAT_JPEG)
    no_tables = b"\xff\xd8" + b"".join(s for s in segments if s[1] != 0xC4) + scan
    with_extra_bytes = b"\xff\xd8" + b"".join(segments) + b"\1\2\3" + scan
    zeros = bytes(5000)
    variants = [CAT_JPEG[:-2], CAT_JPEG + zeros, CAT_JPEG[:-2] + zeros, CAT_JPEG + b"ftypmp4"]
    for data in [*variants, no_tables, with_extra_bytes]:
        assert mean_absolute_error(decode_full_size(data), decode_full_size(CAT_JPEG)) < 0.5


@pytest.mark.parametrize(
    "tail", [b"", b"\xff\xd9", bytes(200_000)], ids=["no_marker", "marker", "zeros"]
)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_truncated_jpeg_is_reported_as_truncated(tail, options):
    original = encode_image(CAT, **options)
    segments, scan = split_jpeg(original)
    for data in (original, b"\xff\xd8" + b"".join(segments) + b"\1\2\3" + scan):
        if "progressive" not in options or data is original:
            with pytest.raises(ImageError, match="truncated"):
                decode_full_size(data[: len(data) // 2] + tail)


@pytest.mark.parametrize("image_format", FORMATS)
def test_truncated_image_is_rejected_in_every_format(image_format):
    data = encode_image(SMALL_IMAGE, image_format)
    for fraction in (0.01, 0.2, 0.5, 0.9):
        with pytest.raises(ImageError):
            decode_full_size(data[: int(len(data) * fraction)])


@pytest.mark.parametrize(
    "data", [b"%!PS-Adobe-3.0 EPSF-3.0\n", b"%PDF-1.7", b"<svg/>", b"a.jpg", b""]
)
def test_unsupported_format_error_lists_supported_formats(data):
    with pytest.raises(UnsupportedImageError, match="JPEG, PNG, WebP, AVIF, HEIC"):
        decode_full_size(data)


@pytest.mark.parametrize("filler", [b"\xff\xe5\0\2", b"\0"])
def test_oversized_header_is_rejected(filler):
    with pytest.raises(ImageError, match="header exceeds 100000 fields"):
        decode_full_size(b"\xff\xd8\xff\xe0\0\2" + filler * 10**6)


def test_oversized_image_is_rejected_before_decoding():
    for data in (
        build_png(60000, 60000, 8, 2),
        replace_jpeg_size(encode_image(SMALL_IMAGE, progressive=True), 60000, 60000),
    ):
        with pytest.raises(ImageTooLargeError, match="60000x60000"):
            decode_image(data, partial(limit_size, 384))


def test_200_megapixel_jpeg_decodes_within_32_mib_budget():
    # Restart markers make MCU rows independent, so one encoded row can be repeated.
    strip = encode_image(Image.new("RGB", (16320, 16), "teal"), restart_marker_rows=1)
    start = len(strip) - len(split_jpeg(strip)[1]) + 14
    rows = b"".join(strip[start:-2] + bytes([0xFF, 0xD0 + n % 8]) for n in range(765))
    data = replace_jpeg_size(strip[:start] + rows[:-2] + b"\xff\xd9", 16320, 12240)
    pixels, size = decode_image(data, partial(limit_size, 384), MemoryBudget(32 << 20))
    assert size == (16320, 12240)
    assert mean_absolute_error(pixels, Image.new("RGB", (384, 288), "teal")) < 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_decoding_blocks_until_budget_has_capacity(image_format):
    data, budget = encode_image(SMALL_IMAGE, image_format), MemoryBudget(1 << 20)
    with ThreadPoolExecutor(1) as executor:
        with budget.reserve(1 << 20, (1, 1)):
            future = executor.submit(decode_full_size, data, memory_budget=budget)
            with pytest.raises(TimeoutError):
                future.result(timeout=0.2)
        assert future.result(timeout=30).shape == (100, 150, 3)


@pytest.mark.parametrize("image_format", [name for name in FORMATS if name != "BMP"])
def test_truncated_header_is_not_reported_as_unsupported_format(image_format):
    with pytest.raises(ImageError, match=r"corrupt|truncated"):
        decode_full_size(encode_image(SMALL_IMAGE, image_format)[:12])


def test_downscaling_does_not_alias():
    stripes = np.tile(np.uint8([0, 255]), (1200, 800))
    data = encode_image(Image.fromarray(stripes), "BMP")
    pixels, _ = decode_image(data, partial(limit_size, 384))
    assert np.ptp(pixels) <= 1


def add_recoverable_error(data):
    """Insert stray bytes before the first scan, which make libjpeg warn before it decodes."""
    segments, scan = split_jpeg(data)
    return b"\xff\xd8" + b"".join(segments) + b"\1\2\3" + scan


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("max_side", [451, 50])
def test_jpeg_with_gray_bottom_is_rejected_only_if_truncated(options, mode, max_side):
    image = CAT.copy()
    image.paste((128, 128, 128), (0, 240, *image.size))
    original, select_size = (
        encode_image(image.convert(mode), **options),
        partial(limit_size, max_side),
    )
    data = add_recoverable_error(original)
    actual, expected = decode_image(data, select_size)[0], decode_image(original, select_size)[0]
    assert mean_absolute_error(actual, expected) <= 1
    if "progressive" not in options or max_side == 451:  # a reduced scale skips the last scans
        with pytest.raises(ImageError, match="truncated"):
            decode_image(data[: len(data) // 2] + b"\xff\xd9", select_size)


def test_jpeg_with_short_restart_interval_decodes_other_intervals():
    original = encode_image(CAT, restart_marker_rows=1)
    offset = original.index(b"\xff\xd2")
    actual = decode_full_size(original[: offset - 200] + original[offset:])
    assert (actual[64:] == decode_full_size(original)[64:]).all()


@pytest.mark.parametrize("marker_length", [0, 2])
@pytest.mark.parametrize("marker", range(0xD0, 0xD8))
def test_jpeg_truncated_at_restart_marker_is_rejected(marker, marker_length):
    data = encode_image(CAT, restart_marker_rows=1)
    with pytest.raises(ImageError, match="truncated"):
        decode_full_size(data[: data.rindex(bytes([0xFF, marker])) + marker_length] + b"\xff\xd9")


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_high_bit_depth_jpeg_error_names_bit_depth(bit_depth):
    data = CAT_JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11" + bytes([bit_depth]))
    with pytest.raises(UnsupportedImageError, match=f"{bit_depth}-bit"):
        decode_full_size(data)


@pytest.mark.parametrize("has_exif", [False, True])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_xmp_orientation_is_ignored(image_format, has_exif):
    # Some encoders act on the property, so it gets its real name after encoding.
    xmp, exif = b'<rdf:Description tiff:Placeholder="6"/>', Image.Exif()
    if has_exif:
        exif[0x010F] = "camera"
    options = {"xmp": xmp, "exif": exif}
    if image_format == "PNG":  # its chunks have checksums
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"')
        del options["xmp"]
    elif image_format == "TIFF":
        options = {"tiffinfo": {**exif, 700: xmp}}
    data = encode_image(SMALL_IMAGE, image_format, **options).replace(
        b"Placeholder", b"Orientation"
    )
    assert b'tiff:Orientation="6"' in data
    assert mean_absolute_error(decode_full_size(data), SMALL_IMAGE) < 5
    assert read_exif_orientation(data) == 1


@pytest.mark.parametrize(("side", "scan_count", "limit"), [(64, 3000, 100), (16000, 20, 15)])
def test_jpeg_with_too_many_scans_is_rejected(side, scan_count, limit):
    data = replace_jpeg_size(encode_image(GRAY, progressive=True), side, side)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match=f"more than {limit} scans"):
        decode_image(data[:-2] + last_scan * scan_count + data[-2:], partial(limit_size, 32))


def test_scan_markers_in_trailing_data_are_not_counted():
    data = encode_image(SMALL_IMAGE, progressive=True)
    assert (decode_full_size(data + b"\xff\xda\0\2" * 200) == decode_full_size(data)).all()


def test_opening_gif_allocates_no_disposal_buffer():
    assert open_image(build_gif(1000, 1000, disposal=2)).dispose is None


@pytest.mark.parametrize(
    ("tags", "expected_message"),
    [
        ({257: [300_000], 273: [8] * 300_000, 278: [1]}, "tag 273 has 300000 values"),
        ({273: [8] * 1000, 278: [8]}, "more strips or tiles"),
        ({259: [8], 322: [32768], 323: [32768], 324: [8], 325: [1]}, "the limit is 1024 MB"),
    ],
)
def test_tiff_with_excessive_strips_or_tiles_is_rejected(tags, expected_message):
    data = build_tiff({256: [16], 257: [16], 258: [8], 262: [1]} | tags, bytes(256))
    with pytest.raises(ImageError, match=expected_message):
        decode_full_size(data)


def test_budget_counts_row_pointers_of_narrow_image():
    with pytest.raises(ImageTooLargeError):
        decode_full_size(build_png(1, 100_000_000, 8, 2))


@pytest.mark.parametrize(
    ("image_format", "expected_message"), [("AVIF", "the limit is 1 MB"), ("HEIF", "corrupt")]
)
def test_frame_larger_than_declared_size_is_rejected(image_format, expected_message):
    data = encode_image(Image.new("RGB", (512, 512)), image_format)
    offset = data.index(b"ispe") + 8
    data = data[:offset] + (64).to_bytes(4) * 2 + data[offset + 8 :]
    with pytest.raises(ImageError, match=expected_message):
        decode_full_size(data, memory_budget=MemoryBudget(1 << 20))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_avif_coded_size_is_read_from_items_and_tracks(mode, frame_count):
    image = Image.new(mode, (150, 100))
    data = encode_image(
        image, "AVIF", save_all=True, append_images=[image] * (frame_count - 1), xmp=b"\x0a\x09" * 9
    )
    if frame_count > 1:
        data = data.replace(b"meta", b"free")  # leave only the tracks
    assert read_coded_pixel_count(data) == 150 * 100
