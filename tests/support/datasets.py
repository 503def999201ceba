"""Small label files of each dataset format."""

import json

from PIL import Image

from tests.support.images import encode_image

IMAGE_BYTES = encode_image(Image.new("RGB", (200, 100)))
BOX = [20, 10, 120, 60]
YOLO_LINE = "1 0.35 0.35 0.5 0.5"


def write_files(root, files):
    """Write `files` (name: content) under `root`. Text gets a BOM and CRLF, as on Windows."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            (root / name).write_text(content, "utf-8-sig", newline="\r\n")


def format_coco(name="a.JPG", image_fields=None, categories=None, **annotation_fields):
    annotation = {
        "id": 7,
        "image_id": 3,
        "category_id": 40,
        "bbox": [20, 10, 100, 50],
    } | annotation_fields
    images = [{"id": 3, "file_name": name} | (image_fields or {}), {"id": 9, "file_name": "b.png"}]
    categories = categories or [{"id": 2, "name": "no"}, {"id": 40, "name": "dog"}]
    return json.dumps({"images": images, "categories": categories, "annotations": [annotation]})


def format_xml(*objects):
    return "<annotation>\n" + "\n".join(objects) + "</annotation>"


DOG_XML = (
    "<object><part><name>head</name></part><name> dog\n</name><bndbox><xmin>21.0</xmin>"
    "<ymin> 11</ymin><xmax>120</xmax><ymax>60</ymax></bndbox></object>"
)


def make_image_files(directory):
    return {
        f"{directory}a.JPG": IMAGE_BYTES,
        f"{directory}b.png": IMAGE_BYTES,
        f"{directory}._a.JPG": b"junk",
    }
