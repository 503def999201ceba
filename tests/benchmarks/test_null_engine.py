import numpy as np

from benchmarks.null_engine import NullDetector, load_candidates, record_candidates
from model.engines.factory import load_detector
from model.files import SAMPLE_IMAGE_PATH
from model.processing.preprocessing import EncodedJpeg, preprocess_image


def test_null_detector_returns_real_candidates_at_each_threshold(tmp_path):
    record_candidates([SAMPLE_IMAGE_PATH], tmp_path)
    null_detector = NullDetector(load_candidates(tmp_path), "gpu")
    real_detector = load_detector("resnet18", "cpu", core_count=1, warm_up=False)
    image = preprocess_image(SAMPLE_IMAGE_PATH.read_bytes(), real_detector.config)
    encoded = EncodedJpeg(np.zeros(0, np.uint8), 1, image.geometry)
    for threshold in (0.25, 0.01):
        (expected,) = real_detector.infer([image.pixels], [threshold])
        assert len(expected)
        for actual in null_detector.infer([image.pixels, encoded], [threshold] * 2):
            np.testing.assert_array_equal(actual, expected)
