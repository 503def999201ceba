"""Sets of distinct test images of each size, generated from a directory of JPEGs."""

import itertools
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageOps

from model.cpu import get_available_cpu_count

SMALL = "VOC"  # the source images, unchanged
LARGE = "12 MP"
# Width, height, file suffix and image count.
GENERATED_SETS = {
    "1080p": (1920, 1080, "jpg", 48),
    LARGE: (4000, 3000, "jpg", 16),
    "PNG": (1280, 720, "png", 24),
}
NAMES = (SMALL, *GENERATED_SETS)
JPEG_NAMES = NAMES[:3]
TILE_SIZE = (800, 600)


def create_input_set(
    name: str, source_directory: Path, output_directory: Path, max_count: int | None = None
) -> list[Path]:
    """Return the image paths of input set `name`, writing any mosaics to `output_directory`.

    `max_count` limits the number of mosaics.
    """
    source_paths = sorted(source_directory.absolute().glob("*.jpg"))[:200]
    if not source_paths:
        raise SystemExit(f"{source_directory} contains no .jpg files")
    if name == SMALL:
        return source_paths
    width, height, suffix, image_count = GENERATED_SETS[name]
    paths = [output_directory / f"{width}-{index}.{suffix}" for index in range(image_count)]
    paths = paths[:max_count]

    def write_mosaic(seed: int, path: Path) -> None:
        mosaic = _create_mosaic(source_paths, width, height, random.Random(seed))
        mosaic.save(path, quality=90, compress_level=3)

    with ThreadPoolExecutor(get_available_cpu_count()) as executor:
        list(executor.map(write_mosaic, range(len(paths)), paths))
    return paths


def _create_mosaic(
    source_paths: Sequence[Path], width: int, height: int, rng: random.Random
) -> Image.Image:
    """Tile random images. One upscaled image would decode faster than a camera's file."""
    image = Image.new("RGB", (width, height))
    for offset in itertools.product(range(0, width, TILE_SIZE[0]), range(0, height, TILE_SIZE[1])):
        with Image.open(rng.choice(source_paths)) as tile:
            image.paste(ImageOps.fit(tile, TILE_SIZE), offset)
    return image
