"""Other services' own clients, against the real service."""

import pytest
from deepstack.core import DeepstackException, DeepstackObject
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from tests.support.fake_engine import make_control_image
from tests.support.http import API_KEY, detect, get_box_array
from tests.support.images import CAT_JPEG


def test_deepstack_client_gets_the_native_detection(server):
    native = detect(server)["detections"][0]
    best = DeepstackObject("127.0.0.1", server.port, min_confidence=0.25).detect(CAT_JPEG)[0]
    box = [best[key] for key in ("x_min", "y_min", "x_max", "y_max")]
    assert (best["label"], best["confidence"]) == (native["label"], native["score"])
    assert box == pytest.approx(get_box_array(native)[0], abs=0.6)
    assert {type(value) for value in box} == {int}


def test_deepstack_returns_at_most_twenty_sorted_predictions(server):
    rows = DeepstackObject("127.0.0.1", server.port, min_confidence=0).detect(CAT_JPEG)
    scores = [row["confidence"] for row in rows]
    assert (len(rows), scores) == (20, sorted(scores, reverse=True))


def test_deepstack_accepts_a_form_key_and_uses_coco_names(authenticated_server):
    (row,) = DeepstackObject("127.0.0.1", authenticated_server.port, api_key=API_KEY).detect(
        make_control_image() + bytes(9999)
    )
    assert row["label"] == "airplane"
    with pytest.raises(DeepstackException, match="401"):
        DeepstackObject("127.0.0.1", authenticated_server.port, api_key="wrong").detect(
            make_control_image()
        )


@pytest.mark.parametrize(
    ("request_kwargs", "status"),
    [
        ({"files": {"image": b"text"}}, 415),
        ({"files": {"image": CAT_JPEG}, "data": {"min_confidence": "45"}}, 422),
        ({"content": CAT_JPEG}, 400),
    ],
)
def test_deepstack_errors_use_its_format(server, request_kwargs, status):
    response = server.http.post("/v1/vision/detection", **request_kwargs)
    assert (response.status_code, response.json()["success"]) == (status, False)
    assert response.json()["error"]


def test_huggingface_client_gets_the_native_detection(server):
    client = InferenceClient(f"{server.url}/hf/object-detection", token="hf_secret")
    native, best = detect(server)["detections"][0], client.object_detection(CAT_JPEG)[0]
    assert (best.label, best.score) == (native["label"], native["score"])
    box = [best.box.xmin, best.box.ymin, best.box.xmax, best.box.ymax]
    assert box == pytest.approx(get_box_array(native)[0], abs=0.6)
    assert client.object_detection(CAT_JPEG, threshold=1) == []
    assert len(client.object_detection(CAT_JPEG, threshold=0)) == 100
    with pytest.raises(HfHubHTTPError, match="truncated"):
        client.object_detection(CAT_JPEG[:9000])
    assert "hf_secret" not in server.log_path.read_text()
