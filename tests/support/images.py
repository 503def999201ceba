"""Real images (NASA's astronaut; Stefan van der Walt's cat, CC0), and helpers."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

DATA_DIRECTORY = Path(__file__).parent / "data"
ASTRONAUT = Image.open(DATA_DIRECTORY / "astronaut.webp").convert("RGB")
CAT = Image.open(DATA_DIRECTORY / "cat.webp").convert("RGB")


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(
        buffer, image_format, **({"quality": 92} if image_format == "JPEG" else {}) | options
    )
    return buffer.getvalue()


ASTRONAUT_JPEG, CAT_JPEG = encode_image(ASTRONAUT), encode_image(CAT)


def mean_absolute_error(actual, expected):
    """Return the mean absolute difference of two images of equal shape, on a 0-255 scale."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).mean()


def write_voc(root, labeled_images):
    """Write [(JPEG bytes, [(label, x1, y1, x2, y2)])] in VOC layout; return the split file path."""
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / directory).mkdir(parents=True)
    for index, (jpeg, objects) in enumerate(labeled_images):
        (root / f"JPEGImages/{index}.jpg").write_bytes(jpeg)
        template = (
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
            "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
        )
        xml = "".join(template.format(*item) for item in objects)
        (root / f"Annotations/{index}.xml").write_text(f"<annotation>{xml}</annotation>")
    split = root / "ImageSets/Main/all.txt"
    split.write_text("".join(f"{index}\n" for index in range(len(labeled_images))))
    return split


LABELED_IMAGES = [
    (ASTRONAUT_JPEG, [("person", 20, 15, 365, 512)]),
    (CAT_JPEG, [("cat", 1, 1, 400, 300)]),
]
