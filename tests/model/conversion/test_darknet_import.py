import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from model.conversion.darknet_import import read_darknet
from model.engines.eager import EagerEngine
from model.errors import YolodError
from tests.support import darknet_files
from tests.support.darknet_files import load_darknet, make_input_image
from tests.support.programs import skip_or_fail

# `make test` installs OpenCV 4 there, since OpenCV 5 cannot read Darknet files.
OPENCV4_DIRECTORY = Path(sys.prefix, "opencv4")
OPENCV_SCRIPT = """
import sys, cv2, numpy as np
cfg_path, weights_path, directory = sys.argv[1:]
net = cv2.dnn.readNetFromDarknet(cfg_path, weights_path)
net.setInput(cv2.dnn.blobFromImage(np.load(directory + "/in.npy"), 1 / 255))
np.savez(directory + "/out.npz", *net.forward(net.getUnconnectedOutLayersNames()))
"""


def compute_candidates(paths):
    return EagerEngine(load_darknet(paths)).run([make_input_image()])[0]


@pytest.mark.parametrize("name", ["v2", "v3", "v4"])
def test_imported_model_matches_opencv(tmp_path, name):
    if not OPENCV4_DIRECTORY.exists():
        skip_or_fail("OpenCV 4")
    paths = darknet_files.write(tmp_path, name)
    np.save(tmp_path / "in.npy", make_input_image())
    command = [sys.executable, "-c", OPENCV_SCRIPT, *paths[:2], tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(OPENCV4_DIRECTORY)})
    with np.load(tmp_path / "out.npz") as outputs:
        # OpenCV's rows are cell-major, and yolod's are anchor-major.
        expected = np.vstack(
            [rows.reshape(-1, 2, 7).swapaxes(0, 1).reshape(-1, 7) for rows in outputs.values()]
        )
    input_size = (darknet_files.WIDTH, darknet_files.HEIGHT)
    center, size = expected[:, :2] * input_size, expected[:, 2:4] * input_size
    expected_boxes = np.hstack([center - size / 2, center + size / 2])
    actual = compute_candidates(paths)
    assert actual[:, :4] == pytest.approx(expected_boxes, abs=0.02)
    nonzero = expected[:, 5:] > 0  # OpenCV sets scores below 0.2 to zero
    assert nonzero.sum() > 20
    assert actual[:, 4:][nonzero] == pytest.approx(expected[:, 5:][nonzero], abs=1e-4)


@pytest.mark.parametrize("version", [(0, 1), (0, 2), (0, 1001)])
def test_imported_yolov1_matches_darknet(tmp_path, version):
    # Darknet's own output for the first and last box. OpenCV does not implement these layers.
    expected = [
        [-41.4583, 11.0945, 42.8893, 11.372, 0.1492, 0],
        [62.754, 23.559, 92.1815, 26.8609, 0.2794, 0],
    ]
    candidates = compute_candidates(darknet_files.write(tmp_path, "v1", version))
    assert candidates.shape == (12, 6)
    assert candidates[[0, -1]] == pytest.approx(np.array(expected), abs=2e-3)


def test_import_ignores_formatting_comments_and_training_options(tmp_path):
    cfg_path, _, names_path = paths = darknet_files.write(tmp_path, "v3")
    expected = load_darknet(paths)
    text = cfg_path.read_text().replace("=", " = ").replace("stride = 2", "stride = 2 # comment")
    text = text.replace("[yolo]", "; comment\n  [yolo] \njitter=.3\nnms_kind=diounms\nnew_coords=0")
    text = text.replace("[net]", "[net]\npolicy=step\nscale=.1")
    cfg_path.write_text(f"# caf\u00e9\n{text}", "utf-8-sig", newline="\r\n")
    names_path.write_text(" ant \nbee\n\n", "utf-8-sig", newline="\r\n")
    actual, warnings = read_darknet("test", *paths)
    assert (actual.config, actual.compute_sha256()) == (expected.config, expected.compute_sha256())
    assert warnings == ["nms_kind=diounms is ignored: NMS uses standard IoU"]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("[upsample]", "[avgpool]", r"line \d+: the layer \[avgpool\] is not supported"),
        ("activation=relu", "activation=selu", r"activation=selu in \[convolutional\] is not"),
        ("groups=8", "dilation=2", "dilation=2 in"),
        ("layers=-4", "layers=-4\ngroups=0", r"groups=0 in \[route\]"),
        ("mask=2,3", "mask=2,3\nnew_coords=1", "new_coords=1 in"),
        ("channels=3", "channels=1", r"line 4: channels=1 in \[net\]"),
        ("width=96", "", "width and height .* must be positive integers, got '' and '64'"),
        ("mask=2,3", "mask=2,4", "mask indices must be less than num=4, got 4"),
        ("mask=2,3", "mask=2", r"line \d+: invalid \[yolo\] layer: expected 7 inputs, got 14"),
        ("num=4", "num=5", "num=5 requires 10 anchor values, got 8"),
        ("layers=-1, 4", "layers=-1, 0", "inputs must have equal heights and widths"),
        ("from=-3", "from=-2", "inputs must have equal shapes"),
        ("from=-3", "from=9", "layer index 9 is not one of the 4 previous layers"),
        ("from=-3", "", "requires the option from"),
        ("from=-3", "from -3", "or key=value, got 'from -3'"),
        ("filters=4", "filters=6", r"v3.weights: the .cfg file requires \d+ bytes, got \d+"),
    ],
)
def test_import_rejects_unsupported_or_invalid_cfg(tmp_path, old, new, expected_message):
    paths = darknet_files.write(tmp_path, "v3")
    paths[0].write_text(paths[0].read_text().replace(old, new, 1))
    with pytest.raises(YolodError, match=expected_message):
        load_darknet(paths)


@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("v2.weights", lambda data: data + b"\0" * 4, "the .cfg file requires"),
        ("v2.weights", lambda data: b"", "bytes, got 0"),
        ("v2.weights", lambda data: data[:-4] + b"\xff" * 4, "NaN or infinity"),
        ("v2.names", lambda data: data + b"cow", "has classes=2, but .* has 3 names"),
        ("v2.names", lambda data: b"ant\nant", "'ant' 2 times"),
    ],
)
def test_import_rejects_invalid_weights_or_names(tmp_path, file_name, corrupt, expected_message):
    paths = darknet_files.write(tmp_path, "v2")
    (tmp_path / file_name).write_bytes(corrupt((tmp_path / file_name).read_bytes()))
    with pytest.raises(YolodError, match=expected_message):
        load_darknet(paths)
