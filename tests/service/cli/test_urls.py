import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.cli.urls import redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@cam:554/live", "rtsp://***@cam:554/live"),
        ("HTTPS://secret@[::1]/a", "HTTPS://***@[::1]/a"),
        ("rtsp://cam/a?channel=1&subtype=0", "rtsp://cam/a?channel=1&subtype=0"),
        ("http://cam/a?loginpas=secret&action=stream", "http://cam/a?loginpas=***&action=stream"),
        ("http://cam/a?secret", "http://cam/a?***"),
        ("http://cam/a?channel=1;pwd=secret", "http://cam/a?channel=***"),
        ("http://cam/a?pwd=sec@ret", "http://***"),
        ("rtsp://cam/user=admin_password=secret_channel=1.sdp", "rtsp://cam/user=***"),
        ("rtsp:/admin:secret@cam", "rtsp:/***@cam"),
        ("admin:secret@cam/live", "***@cam/live"),
        ("--url=rtsp://admin:secret@cam", "--url=rtsp://***@cam"),
        ("icons/a@2x.png", "icons/a@2x.png"),
        ("camera:0", "camera:0"),
    ],
)
def test_redact_url_masks_credentials(url, expected):
    assert redact_url(url) == expected


@given(st.text("Z@:/?#&=%; \n", min_size=1))
def test_redact_url_masks_password_with_unescaped_characters(password):
    assert "Z" not in redact_url(f"rtsp://admin:{password}@cam/live?channel=1")


def test_redact_url_keeps_path_of_existing_file(tmp_path):
    path = tmp_path / "a.jpg?width=100"
    path.touch()
    assert redact_url(str(path)) == str(path)
