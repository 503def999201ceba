"""Seeded fuzzing of body parsing: the result is correct, or the error is a 4xx.

The `check_` functions take arbitrary bytes, so they also serve as coverage-guided fuzz targets.
"""

import base64
import gzip
import random
import zlib
from contextlib import contextmanager

import pytest
from starlette.exceptions import HTTPException

from service.api import content_encoding, uploads
from service.api.errors import build_problem_details
from service.api.schemas import MsgspecJSONResponse
from tests.support.mutation import iter_mutations

DATA = b"\xff\xd8\xff\0" + random.Random(0).randbytes(60)
BASE64 = base64.b64encode(DATA)
# Each seed is a Content-Type, a line feed and a body.
UPLOAD_SEEDS = [
    b"multipart/form-data; boundary=b\n--b\r\n"
    b'Content-Disposition: form-data; name="a"; filename="a\\".jpg"\r\n\r\n%b\r\n--b--' % DATA,
    b'multipart/mixed; boundary="b"\npreamble\r\n--b \r\n\r\n\r\n--b\r\n'
    b"Content-Disposition: form-data; name=image\r\n\r\n%b\r\n--b--\r\n" % BASE64,
    b'application/json\n\xef\xbb\xbf{"image": "data:image/png;base64,%b\\n"}' % BASE64,
    b'application/json\n{"image": "\\ud83d\\ude00", "other": [[{"a": 1e5}], null]}',
    b'text/plain\n"%b\\n"' % BASE64,
    b"text/plain\n" + f"data:;base64,{BASE64.decode()}".encode("utf-16"),
]
COMPRESSED_SEEDS = [
    gzip.compress(DATA, mtime=0) * 2,
    gzip.compress(bytes(600_000), mtime=0),
    zlib.compress(DATA * 9),
    zlib.compress(DATA * 9, wbits=-zlib.MAX_WBITS),
]


@contextmanager
def allow_client_errors():
    try:
        yield
    except HTTPException as error:
        assert 400 <= error.status_code < 500
        assert len(MsgspecJSONResponse(build_problem_details(error)).body) < 2000


def check_upload(data):
    header, _, body = data.partition(b"\n")
    content_type = header.decode("latin-1")
    with allow_client_errors():
        assert len(uploads.extract_image(body, content_type)) <= len(body)
    with allow_client_errors():
        MsgspecJSONResponse([part.filename for part in uploads.extract_files(body, content_type)])
    with allow_client_errors():
        uploads.parse_form(body, content_type, require_complete=False)
    with allow_client_errors():
        content_encoding.needs_decoding(content_type)
    assert uploads.decode_base64(base64.encodebytes(data)) == data


def check_decompression(data):
    with allow_client_errors():
        chunks = list(content_encoding.iter_decompressed(data, "gzip"))
        assert b"".join(chunks) == gzip.decompress(data)
    with allow_client_errors():
        for chunk in content_encoding.iter_decompressed(data, "deflate"):
            assert len(chunk) <= content_encoding.MAX_CHUNK_BYTES
    assert b"".join(content_encoding.iter_decompressed(zlib.compress(data), "deflate")) == data


@pytest.mark.parametrize(
    ("check_input", "seeds", "input_count"),
    [(check_upload, UPLOAD_SEEDS, 3000), (check_decompression, COMPRESSED_SEEDS, 500)],
)
def test_mutated_body_raises_only_client_errors(check_input, seeds, input_count):
    for data in iter_mutations(seeds, input_count):
        check_input(data)
