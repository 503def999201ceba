"""Fuzz targets for the image decoders, run as a program so that a crash ends only this process.

    python -m tests.fuzz.decoder_targets seeded 2000
    python -m tests.fuzz.decoder_targets atheris CORPUS_DIRECTORY -max_total_time=60 -timeout=10

The second form needs atheris, and passes its other arguments to libFuzzer. Coverage of our modules
and of Pillow's Python code guides it; the wheels' native code is not instrumented.
"""

import faulthandler
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from model.config import ModelConfig
from model.errors import ImageError
from model.processing.decoding import decode_image, read_exif_orientation
from model.processing.jpeg_header import probe_baseline_jpeg
from model.processing.memory_budget import MemoryBudget
from model.processing.preprocessing import limit_size
from tests.support.image_files import build_gif, encode_16bit_color, encode_lossless_jpeg
from tests.support.images import CAT, encode_image

CONFIG = ModelConfig(name="", network="", classes=("",), shapes=((320, 240), (240, 320)))
MEMORY_BUDGET = MemoryBudget(16 << 20)
MAX_SIDES = 1, 5, 9, 17, 33, 64, 384, 4096  # every JPEG scale factor of the seed images


def check_input(fuzz_input):
    """Decode `fuzz_input[1:]` at the size that its first byte selects; return True on success."""
    data, max_side = fuzz_input[1:], MAX_SIDES[sum(fuzz_input[:1]) % len(MAX_SIDES)]
    jpeg = probe_baseline_jpeg(data, CONFIG)
    try:
        pixels, size = decode_image(data, lambda size: limit_size(max_side, size), MEMORY_BUDGET)
    except ImageError:
        return False
    width, height = limit_size(max_side, size)
    assert (pixels.shape, pixels.dtype) == ((height, width, 3), np.uint8)
    assert 1 <= read_exif_orientation(data) <= 8
    assert jpeg is None or jpeg.geometry.original_size == size
    return True


def build_seed_images():
    """Return a small valid file for each decoder and each of its main code paths."""
    image, exif = CAT.resize((67, 41)), Image.Exif()
    exif[0x0112] = 6
    small_image = image.resize((19, 13))
    samples = np.asarray(small_image, np.uint16) * 4
    animation = {"save_all": True, "append_images": [small_image.rotate(90)]}
    compressions = "raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"
    return [
        *(encode_image(image, subsampling=value, exif=exif) for value in (0, 1, 2)),
        *(encode_image(image.convert(mode)) for mode in ("L", "CMYK")),
        encode_image(image, progressive=True),
        encode_image(image, restart_marker_blocks=2),
        encode_lossless_jpeg(image.convert("L")),
        *(encode_image(image, name, exif=exif.tobytes()) for name in ("WEBP", "AVIF", "HEIF")),
        *(
            encode_image(small_image, name, **animation)
            for name in ("MPO", "PNG", "GIF", "WEBP", "AVIF")
        ),
        *(
            encode_image(small_image.convert(mode), name)
            for mode in ("1", "P", "RGBA")
            for name in ("PNG", "BMP")
        ),
        *(encode_image(small_image, "TIFF", compression=name) for name in compressions),
        *(
            encode_image(Image.fromarray(samples[..., 0].astype(dtype)), "TIFF")
            for dtype in ("u2", "i4", "f4")
        ),
        *(encode_16bit_color(samples, extension) for extension in (".png", ".tiff")),
        encode_image(small_image.convert("1"), "TIFF", compression="group4", exif=exif),
        encode_image(small_image.convert("RGBA"), "WEBP", lossless=True),
        build_gif(1, 1, disposal=2),
    ]


def mutate_bytes(data, generator):
    """Overwrite, insert or delete bytes at up to three offsets, most often near either end."""
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        offset = int(len(data) * generator.betavariate(0.4, 0.8))
        value = generator.choice([b"", b"\0", b"\xff", b"\x7f\xff", generator.randbytes(1)])
        length = len(value) if generator.random() < 0.8 else generator.randint(0, 40)
        data[offset : offset + length] = value
    return bytes(data)


def run_seeded(input_count):
    generator, images, decoded_count = random.Random(0), build_seed_images(), 0
    for data in images:
        assert all(check_input(bytes([index]) + data) for index in range(len(MAX_SIDES)))
    for index in range(input_count):
        data = mutate_bytes(images[index % len(images)], generator)
        decoded_count += check_input(generator.randbytes(1) + data)
    print(decoded_count)


def run_atheris(corpus_directory, arguments):
    import atheris

    corpus_directory.mkdir(parents=True, exist_ok=True)
    for index, data in enumerate(build_seed_images()):
        (corpus_directory / f"seed-{index}").write_bytes(bytes([index]) + data)
    for name, module in list(sys.modules.items()):
        if name.startswith(("model.processing", "PIL", "pillow_heif")):
            for value in list(vars(module).values()):
                for member in vars(value).values() if isinstance(value, type) else [value]:
                    if isinstance(member, type(check_input)) and member.__module__ == name:
                        atheris.instrument_func(member)
    atheris.Setup([sys.argv[0], str(corpus_directory), *arguments], check_input)
    atheris.Fuzz()


if __name__ == "__main__":
    faulthandler.enable()
    if sys.argv[1] == "seeded":
        run_seeded(int(sys.argv[2]))
    else:
        run_atheris(Path(sys.argv[2]), sys.argv[3:])
