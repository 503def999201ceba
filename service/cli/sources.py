"""Classifying the sources of `yolod detect`, and opening them."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from model.errors import UnsupportedImageError, YolodError
from model.files import IMAGE_SUFFIX_PATTERN, find_files, has_suffix
from model.processing.formats import open_image
from service.cli.output import print_warning
from service.cli.urls import is_url, redact_url
from service.cli.video import CameraReader, FrameReader

STANDARD_INPUT = "-"
CAMERA_PATTERN = re.compile(r"camera:([0-9]{1,3})")
VIDEO_SUFFIX_PATTERN = "mp4|m4v|mov|avi|mkv|webm|mpe?g|m?ts|wmv|flv|3gp|mjpe?g"
HEADER_BYTES = 4096


@dataclass(frozen=True)
class ImageSource:
    path: Path
    output_name: Path  # relative to --save
    data: bytes | None = None  # replaces the contents of `path`

    def read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.data is None else self.data


def validate_sources(sources: list[str]) -> None:
    """Raise YolodError if one of `sources` could never be read."""
    if sources.count(STANDARD_INPUT) > 1:
        raise YolodError("the standard input (-) can be given only once")
    if url := next((source for source in sources[:-1] if is_url(source)), None):
        raise YolodError(
            f"{redact_url(url)!r} must be the last source, since a stream has no end; "
            "run one command for each camera"
        )


def read_standard_input() -> ImageSource:
    """Read one image. Raises YolodError if the standard input is a terminal or is closed."""
    if sys.stdin is None or sys.stdin.isatty():
        raise YolodError("- needs an image on the standard input, from a pipe or a file")
    return ImageSource(Path(STANDARD_INPUT), Path("stdin"), sys.stdin.buffer.read())


def find_images(root: Path, output_directory: Path | None) -> list[ImageSource]:
    """List the file `root`, or the images under that directory and not in `output_directory`."""
    if not root.is_dir():
        return [ImageSource(root, Path(root.name))]
    images = []
    for path in find_files(root, IMAGE_SUFFIX_PATTERN):
        name = path.relative_to(root)
        parents = ((root / parent).resolve() for parent in name.parents[:-1])
        if not (output_directory and output_directory.resolve() in parents):
            images.append(ImageSource(path, name))
    return images


def is_video(source: str) -> bool:
    """Return whether `source` is a camera, a URL or a video file."""
    if source == STANDARD_INPUT:
        return False
    return bool(CAMERA_PATTERN.fullmatch(source)) or is_url(source) or _is_video_file(Path(source))


def _is_video_file(path: Path) -> bool:
    """Return whether `path` has a video's suffix, or contents that are a video and not an image."""
    try:
        if not path.is_file():
            return False
        if has_suffix(path, VIDEO_SUFFIX_PATTERN):
            return True
        with path.open("rb") as file:
            open_image(file.read(HEADER_BYTES))
    except UnsupportedImageError:
        from service.cli.video_reader import has_video_stream  # only videos need PyAV

        return has_video_stream(path)
    except Exception:  # an image with a longer header, or an error that reading it will report
        return False
    return False


def open_video(source: str, stride: int) -> FrameReader:
    """Open a `source` that `is_video`, to read every `stride`th frame. Raises YolodError."""
    if camera := CAMERA_PATTERN.fullmatch(source):
        return CameraReader(int(camera[1]), stride)
    if is_url(source):
        from service.cli.stream_reader import StreamReader

        return StreamReader(source, stride, partial(print_warning, redact_url(source)))
    from service.cli.video_reader import VideoFileReader

    return VideoFileReader(Path(source), stride)


def get_video_stem(source: str) -> str:
    """Return the stem of the files that are saved from an open video `source`."""
    if not is_url(source):
        return Path(source).stem.replace(":", "")
    # With an unescaped @ in a credential, a part of it can be parsed as the host.
    host = urlsplit(redact_url(source)).hostname or ""
    return re.sub(r"[^\w-]+", "-", host).strip("-") or "stream"
