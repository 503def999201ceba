"""Bare base64 and compressed request bodies, and the slicing of large bodies."""

import base64
import gzip
import json
import random
import zlib

import httpx
import pytest
from starlette.exceptions import HTTPException

from service.api import content_encoding, uploads
from tests.support.http import detect
from tests.support.images import CAT_JPEG

CAT_BASE64 = base64.b64encode(CAT_JPEG).decode()
CAT_BASE64_LINES = base64.encodebytes(CAT_JPEG).decode()
SINGLE_IMAGE_ROUTES = ["/v1/detect", "/v1/annotate", "/hf/object-detection"]
ROUTES = [*SINGLE_IMAGE_ROUTES, "/v1/detect/batch", "/v1/vision/detection"]
CONTENT_TYPES = ["", "text/plain", "image/jpeg", "application/json", "multipart/form-data"]
BARE_BASE64_BODIES = {
    "plain": CAT_BASE64.encode(),
    "lines": CAT_BASE64_LINES.replace("\n", "\r\n").encode(),
    "spaces": CAT_BASE64_LINES.replace("\n", " ").encode(),
    "url-safe": base64.urlsafe_b64encode(CAT_JPEG).rstrip(b"="),
    "data URL": f"data:image/jpeg;base64,{CAT_BASE64}".encode(),
    "quoted data URL": f' "data:image/jpeg;base64,{CAT_BASE64}"\n'.encode(),
    "single quotes": f"'{CAT_BASE64_LINES}'".encode(),
    "JSON string": json.dumps(CAT_BASE64_LINES).replace("/", "\\/").encode(),
    "UTF-8 BOM": CAT_BASE64.encode("utf-8-sig"),
    "UTF-16 LE": f"\ufeff{CAT_BASE64}\r\n".encode("utf-16-le"),
    "UTF-16 BE": f"\ufeff{CAT_BASE64}".encode("utf-16-be"),
}


@pytest.mark.parametrize("name", BARE_BASE64_BODIES)
def test_bare_base64_is_decoded_under_any_content_type(name):
    for content_type in CONTENT_TYPES:
        assert uploads.extract_image(BARE_BASE64_BODIES[name], content_type) == CAT_JPEG


@pytest.mark.parametrize("route", SINGLE_IMAGE_ROUTES)
def test_bare_base64_gives_the_response_of_the_raw_image(server, route):
    response = server.http.post(route, content=CAT_BASE64_LINES)
    assert response.status_code == 200
    assert response.content == server.http.post(route, content=CAT_JPEG).content


@pytest.mark.parametrize(
    "text",
    [
        "hello",
        "Please find the objects in this image " * 20,
        "/home/someone/Pictures/vacation/summer/cat.jpg",
        "https://example.com/cat.jpg",
        "data: one, two",
        "0123456789abcdef" * 4,
    ],
)
def test_ordinary_text_gets_415_with_the_upload_hint(server, text):
    response = server.http.post("/v1/detect", content=text)
    assert response.status_code == 415
    assert uploads.UPLOAD_HINT in response.json()["detail"]


@pytest.mark.parametrize("suffix", ["%3D", "=AAAA", '"AAAA'])
def test_corrupt_bare_base64_gets_400(suffix):
    with pytest.raises(HTTPException, match="400: the image text is not base64"):
        uploads.extract_image((CAT_BASE64 + suffix).encode(), "")


def test_raw_image_is_not_copied():
    assert uploads.extract_image(CAT_JPEG, "image/jpeg") is CAT_JPEG


def test_base64_is_decoded_across_slices():
    data = random.Random(0).randbytes(2 * uploads.SLICE_BYTES)
    assert uploads.decode_base64(base64.encodebytes(data)) == data
    with pytest.raises(HTTPException, match="not base64"):
        uploads.decode_base64(b"A" * (uploads.SLICE_BYTES - 2) + b"==AAAA")


def test_form_is_parsed_wherever_a_slice_ends():
    headers = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n'
    for distance in range(90):
        data = bytes(uploads.SLICE_BYTES - len(headers) - distance) + b"\r\n--b-x"
        parts = uploads.parse_form(
            headers + data + b"\r\n" + headers + b"last\r\n--b--", "multipart/form-data; boundary=b"
        )
        assert parts == [uploads.Part("image", None, data), uploads.Part("image", None, b"last")]


def post_compressed(server, body, encoding, route="/v1/detect"):
    return server.http.post(route, content=body, headers={"Content-Encoding": encoding})


@pytest.mark.parametrize("route", ROUTES)
def test_gzip_form_gives_the_response_of_the_plain_form(server, route):
    form = httpx.Request("POST", server.url, files={"image": CAT_JPEG})
    headers = {"Content-Type": form.headers["Content-Type"]}
    expected = server.http.post(route, content=form.read(), headers=headers)
    headers["Content-Encoding"] = "gzip"
    actual = server.http.post(route, content=gzip.compress(form.read()), headers=headers)
    assert (actual.status_code, actual.content) == (200, expected.content)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("identity", bytes),
        ("GZIP", lambda data: gzip.compress(json.dumps({"image": CAT_BASE64}).encode())),
        ("x-gzip", lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS)),
    ],
)
def test_each_content_encoding_gives_the_same_result(server, encoding, compress):
    assert post_compressed(server, compress(CAT_JPEG), encoding).json() == detect(server)


@pytest.mark.parametrize("route", ROUTES)
def test_bad_compressed_body_gets_its_status_and_cause(server, route):
    compressed = gzip.compress(CAT_JPEG)
    for body, encoding, status, expected_message in [
        (compressed, "br", 415, "'br' is not supported"),
        (compressed, "gzip, gzip", 415, "'gzip, gzip' is not supported"),
        (compressed[:-1], "gzip", 400, "truncated"),
        (compressed[:-8] + bytes(8), "gzip", 400, "incorrect data check"),
        (CAT_JPEG, "gzip", 400, "incorrect header check"),
        (gzip.compress(bytes(1 << 20)) * 65, "gzip", 413, "over the limit of 64"),
    ]:
        response = post_compressed(server, body, encoding, route)
        assert response.status_code == status
        assert expected_message in response.text


def test_decompression_yields_for_input_without_output():
    empty_block, final_block = b"\0\0\0\xff\xff", b"\x03\0"
    body = empty_block * content_encoding.INPUT_SLICE_BYTES + final_block
    assert list(content_encoding.iter_decompressed(body, "deflate")) == [b""] * 6


def test_decompression_limits_the_member_count():
    body = gzip.compress(b"") * (content_encoding.MAX_GZIP_MEMBERS + 1)
    with pytest.raises(HTTPException, match=r"400: .* members"):
        list(content_encoding.iter_decompressed(body, "gzip"))
