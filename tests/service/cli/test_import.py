import numpy as np
import pytest
import torch
from PIL import Image

from model import checkpoint
from model.engines.eager import InferenceModule
from model.engines.quantization import calibrate_model, insert_fake_quantizers
from model.networks.blocks import fold_batch_norm
from tests.support import darknet_files
from tests.support.darknet_files import load_darknet, make_input_image
from tests.support.http import detect
from tests.support.images import ASTRONAUT_JPEG, CAT_JPEG, encode_image
from tests.support.servers import run_yolod


@pytest.mark.parametrize("name", darknet_files.NETWORKS)
def test_import_writes_model_file_and_calibrates_on_request(run_cli, tmp_path, name):
    cfg_path, weights_path, names_path = paths = darknet_files.write(tmp_path, name)
    output_path = tmp_path / "test"
    command = "import", cfg_path, weights_path, "--names", names_path, "--out", output_path
    assert run_cli(*command)[0] is None
    actual, expected = checkpoint.load(output_path), load_darknet(paths)
    assert (actual.config, actual.compute_sha256()) == (expected.config, expected.compute_sha256())
    assert not actual.activation_ranges
    assert "exists" in run_cli(*command)[0]

    calibrate_command = *command, "--overwrite", "--calibrate", tmp_path
    assert "contains no images" in run_cli(*calibrate_command)[0]
    (tmp_path / "a.jpg").write_bytes(ASTRONAUT_JPEG)
    (tmp_path / "b.JPG").write_bytes(CAT_JPEG)
    assert run_cli(*calibrate_command)[0] is None
    # The ranges are stored only if the int8 engine starts and passes its verification.
    assert checkpoint.load(output_path).activation_ranges


@pytest.fixture(scope="module")
def int8_model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("darknet")
    (directory / "a.jpg").write_bytes(ASTRONAUT_JPEG)
    model = load_darknet(darknet_files.write(directory, "v2", letter_box=1))
    checkpoint.save(calibrate_model(model, [directory / "a.jpg"]), directory / "model")
    return directory / "model"


@pytest.fixture(scope="module")
def avx2_server(int8_model_path):
    """A server that uses no VNNI instructions, even if the CPU has them."""
    with run_yolod("--model", int8_model_path, ONEDNN_MAX_CPU_ISA="AVX2") as server:
        yield server


def test_server_uses_config_of_imported_model(avx2_server, int8_model_path):
    assert checkpoint.load(int8_model_path).config.resize == "centred"
    info = avx2_server.http.get("/v1/model").json()
    assert (info["input_shapes"], info["precision"]) == ([{"width": 96, "height": 64}], "int8")
    detections = detect(avx2_server, classes="bee", confidence=0, max_detections=5)["detections"]
    assert [detection["label"] for detection in detections] == ["bee"] * 5


def test_int8_does_not_saturate_without_vnni(avx2_server, int8_model_path):
    """AVX2 sums pairs of int8 products in 16 bits. The reference sums them in float32."""
    model, image = checkpoint.load(int8_model_path), make_input_image()
    reference, batch = InferenceModule(model), torch.from_numpy(image[None])
    fold_batch_norm(reference)
    insert_fake_quantizers(reference, model.activation_ranges, batch)
    with torch.no_grad():
        expected = np.sort(reference(batch)[0, :, 4:].numpy(), axis=None)

    png = encode_image(Image.fromarray(image), "PNG")
    response = detect(avx2_server, png, confidence=0, iou=1, max_detections=1000)
    actual = np.sort([detection["score"] for detection in response["detections"]])
    assert actual == pytest.approx(expected, abs=0.002)
