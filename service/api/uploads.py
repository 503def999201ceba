"""Extraction of images from a request body: raw bytes, multipart files, base64 or JSON."""

import binascii
import io
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass

import msgspec
import pybase64
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from service.settings import DetectionOptions

MAX_FILES = 64
MAX_PARTS = MAX_FILES + 16
UPLOAD_HINT = "send an image with curl --data-binary @image.jpg, or curl -F image=@image.jpg"
SLICE_BYTES = 1 << 20  # native calls hold the GIL, so each gets at most this much of a body

SNIFF_BYTES = 256
TEXT_START = rb"""(?:\xef\xbb\xbf)?\s*["']?"""  # a UTF-8 BOM and an opening quote
DATA_URL_START = rb"data:[^,]{0,200},"
BASE64_START_PATTERN = re.compile(rb"%b(?:%b)?" % (TEXT_START, DATA_URL_START))
# Prose has no word of 32 characters, a path has a dot, and a form starts with a hyphen.
BARE_BASE64_PATTERN = re.compile(
    rb"""%b(?:%b(?<=;base64,)|(?!-)[\w+/\\-]{32}[\w+/\\\s="'-]*\Z)""" % (TEXT_START, DATA_URL_START)
)
BASE64_TRANSLATION = bytes.maketrans(b"-_\"'", b"+/==")  # a closing quote counts as padding


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    filename: str | None
    data: bytes

    @property
    def is_file(self) -> bool:
        """Some clients give no filename, but text has no NUL and every image format has one."""
        return self.filename is not None or b"\0" in self.data


class ImageJson(msgspec.Struct, forbid_unknown_fields=True):
    image: str


def is_multipart(content_type: str) -> bool:
    """Whether `content_type` is that of a multipart form."""
    return content_type.lower().startswith("multipart/")


def is_json(body: bytes) -> bool:
    """Detect JSON from `body`: clients mislabel bodies, and no image starts with a brace."""
    return body[:64].removeprefix(BOM_UTF8).lstrip().startswith(b"{")


def extract_image(body: bytes, content_type: str) -> bytes:
    """Return the encoded image in `body`. Raises a 4xx `HTTPException` for a malformed one."""
    if text := _get_bare_base64(body):
        return decode_base64(text)
    if is_multipart(content_type):
        return extract_single_file(reject_option_fields(parse_form(body, content_type)))
    if is_json(body):
        return decode_base64(parse_json(body, ImageJson).image.encode())
    return body


def reject_option_fields(parts: list[Part]) -> list[Part]:
    """Return `parts`, or raise a 422 `HTTPException` if one is named like a query option."""
    for part in parts:
        if part.name in DetectionOptions.model_fields and not part.is_file:
            raise HTTPException(422, f"{part.name}: options go in the query string, not the form")
    return parts


def extract_single_file(parts: list[Part]) -> bytes:
    """Return the only file in `parts`, or their base64 `image` field. Raises `HTTPException`."""
    files = [part for part in parts if part.is_file]
    if len(files) > 1:
        raise HTTPException(422, "this route takes one file; /v1/detect/batch takes many")
    if files:
        return files[0].data
    for part in parts:
        if part.name == "image":
            return decode_base64(part.data)
    raise HTTPException(400, f"the form holds no file; {UPLOAD_HINT}")


def extract_files(body: bytes, content_type: str) -> list[Part]:
    """Return the 1 to `MAX_FILES` parts of a form. Raises a 4xx `HTTPException` otherwise."""
    if not is_multipart(content_type):
        raise HTTPException(415, "send the files as a form: curl -F a=@a.jpg -F b=@b.jpg")
    parts = reject_option_fields(parse_form(body, content_type))
    # A text part is kept, and fails in its own entry: it is most likely a path without its @.
    if len(parts) > MAX_FILES:
        raise _build_file_count_error()
    if not parts:
        raise HTTPException(400, "the form holds no file")
    return parts


def parse_json[Envelope](body: bytes, envelope: type[Envelope]) -> Envelope:
    """Decode `body` as `envelope`. Raises a 400 `HTTPException`, or 422 for wrong fields."""
    try:
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=envelope)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"the JSON body has invalid fields: {str(error)[:200]}") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON: {str(error)[:200]}") from None


def decode_base64(text: bytes) -> bytes:
    """Decode `text`, with any data: prefix, quotes, spaces, alphabet and padding, or raise 400."""
    if text.startswith((b"http://", b"https://")):
        raise HTTPException(400, "the server fetches no URL; send the image's bytes")
    prefix = BASE64_START_PATTERN.match(text, endpos=2 * SNIFF_BYTES)
    decoded, pending = io.BytesIO(), b""
    try:
        for offset in range(prefix.end() if prefix else 0, len(text), SLICE_BYTES):
            pending += text[offset : offset + SLICE_BYTES].translate(BASE64_TRANSLATION, b" \t\r\n")
            digits = pending.rstrip(b"=")
            if b"=" in digits:
                raise binascii.Error
            aligned_length = len(digits) // 4 * 4
            decoded.write(pybase64.b64decode(memoryview(digits)[:aligned_length], validate=True))
            pending = pending[aligned_length : len(digits) + 1]  # with the first padding character
        digits = pending.rstrip(b"=")
        decoded.write(pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except binascii.Error:
        raise HTTPException(400, f"the image text is not base64; {UPLOAD_HINT}") from None
    return decoded.getvalue()


def parse_form(body: bytes, content_type: str, *, require_complete: bool = True) -> list[Part]:
    """Split a multipart `body`, which may be a prefix unless `require_complete`, or raise a 4xx."""
    parts: list[Part] = []
    name, value, disposition = bytearray(), bytearray(), bytearray()
    content = io.BytesIO()
    end_markers: list[bool] = []

    def on_header_end() -> None:
        if name.lower() == b"content-disposition":
            disposition[:] = value
        name.clear()
        value.clear()

    def on_part_data(data: bytes, start: int, end: int) -> None:
        content.write(memoryview(data)[start:end])

    def on_part_end() -> None:
        nonlocal content
        if len(parts) == MAX_PARTS:
            raise _build_file_count_error()
        fields = parse_options_header(bytes(disposition))[1]
        text = {key: field.decode(errors="replace") for key, field in fields.items()}
        parts.append(Part(text.get(b"name", ""), text.get(b"filename"), content.getvalue()))
        disposition.clear()
        content = io.BytesIO()

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise HTTPException(400, "Content-Type has no boundary; let your client set that header")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": on_header_end,
                "on_part_data": on_part_data,
                "on_part_end": on_part_end,
                "on_end": lambda: end_markers.append(True),
            },
        )
        for offset in range(0, len(body), SLICE_BYTES):
            parser.write(body[offset : offset + SLICE_BYTES])
    except FormParserError as error:
        raise HTTPException(400, f"the multipart body is malformed: {error}") from None
    if require_complete and not end_markers:
        raise HTTPException(400, "the multipart body is truncated: it has no closing boundary")
    return parts


def _get_bare_base64(body: bytes) -> bytes | None:
    """Return the text of `body` if its first `SNIFF_BYTES` look like base64 or a data: URL."""
    if body.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):  # as Windows PowerShell writes files
        body = body[2::2] if body.startswith(BOM_UTF16_LE) else body[3::2]
    if not BARE_BASE64_PATTERN.match(body, endpos=SNIFF_BYTES):
        return None
    is_escaped_json_string = b'"' in body[:SNIFF_BYTES] and b"\\" in body
    return parse_json(body, str).encode() if is_escaped_json_string else body


def _build_file_count_error() -> HTTPException:
    return HTTPException(413, f"a request may hold at most {MAX_FILES} files")
