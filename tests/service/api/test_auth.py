import pytest

from tests.support.fake_engine import make_control_image
from tests.support.http import API_KEY, read_status_code, start_post
from tests.support.servers import wait_until

ROUTES = [
    "/v1/detect",
    "/v1/detect/batch",
    "/v1/annotate",
    "/v1/vision/detection",
    "/v1/vision/custom/fake",
    "/hf/object-detection",
]


def test_openapi_marks_every_detection_route_as_secured(authenticated_server):
    paths = authenticated_server.http.get("/openapi.json").json()["paths"]
    assert [
        path.format(model="fake") for path in paths if paths[path].get("post", {}).get("security")
    ] == ROUTES


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"X-API-Key": API_KEY[:-1]}, 401),
        ({"X-API-Key": b"\xff"}, 401),
        ({"Authorization": f"Basic {API_KEY}"}, 401),
        ({"X-API-Key": API_KEY}, 200),
        ({"Authorization": f"bearer {API_KEY}"}, 200),
        ({"Authorization": "Bearer hf_unasked", "X-API-Key": API_KEY}, 200),
    ],
)
def test_route_accepts_only_the_configured_key(authenticated_server, route, headers, status):
    assert (
        authenticated_server.http.post(
            route, files={"image": make_control_image()}, headers=headers
        ).status_code
        == status
    )


@pytest.mark.parametrize("route", ROUTES)
def test_key_is_checked_before_the_body_arrives(authenticated_server, route):
    # Only DeepStack's clients put the key in the body, and then at its start.
    body_prefix = bytes(4096 if route.startswith("/v1/vision") else 0)
    with start_post(authenticated_server, body_prefix, length=10**7, route=route) as connection:
        assert read_status_code(connection) == 401


def test_probes_need_no_key_and_logs_contain_no_secret(authenticated_server):
    for path in ("/healthz", "/readyz", "/metrics", "/v1/model", "/"):
        assert authenticated_server.http.get(path).status_code == 200
    authenticated_server.http.post(
        f"/v1/detect?api_key={API_KEY}",
        content=make_control_image(),
        headers={"X-API-Key": API_KEY},
    )
    authenticated_server.http.get(f"/{API_KEY}")
    wait_until(
        lambda: (
            [entry.get("status") for entry in authenticated_server.read_log()[-2:]] == [422, 404]
        ),
        10,
    )
    assert API_KEY not in authenticated_server.log_path.read_text()


@pytest.mark.parametrize(
    ("origin", "status"), [("https://app.example", 200), ("https://b.example", 400)]
)
def test_cors_allows_only_the_listed_origins(authenticated_server, origin, status):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    assert authenticated_server.http.options("/v1/detect", headers=headers).status_code == status
