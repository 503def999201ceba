"""`python -m tests.support.fake_engine` is yolod with an engine controlled by image colors."""

import io
import logging
import sys
import time
import weakref
from pathlib import Path

import numpy as np
from PIL import Image

from model.config import ModelConfig
from model.detector import Detector
from model.errors import GpuDecodeError, add_path_to_errors
from model.processing.preprocessing import EncodedJpeg
from service.cli.main import main

FAKE_ENGINE_COMMAND = (sys.executable, "-m", "tests.support.fake_engine")
BLOCKING_MESSAGE = "the fake engine started a blocking image"
FREED_MESSAGE = "the fake engine was freed:"
BEHAVIORS = ("succeed", "return NaN", "fail once", "fail permanently", "hang")
INPUT_SIZE = (272, 272)
CONFIG = ModelConfig(name="fake", network="fake", classes=("aeroplane", "cat"), shapes=[INPUT_SIZE])
GPU_MARKER = 200
DELAY_UNIT = 0.02  # seconds


def make_control_image(behavior="succeed", delay=0.0, marker=10):
    """A PNG that makes the engine sleep, then behave as told. Its box has x2 equal to `marker`."""
    buffer = io.BytesIO()
    color = BEHAVIORS.index(behavior), round(delay / DELAY_UNIT), marker
    Image.new("RGB", INPUT_SIZE, color).save(buffer, "PNG")
    return buffer.getvalue()


class FakeEngine:
    name, device, precision, slot_count, max_batch = "fake", "cpu", "float32", 1, 8
    is_broken = False

    def run(self, images, *, low_latency=False):
        outputs = np.zeros((len(images), 1, 4 + len(CONFIG.classes)), np.float32)
        for candidates, image in zip(outputs, images, strict=True):
            behavior_index, delay, marker = image[0, 0].tolist()
            behavior = BEHAVIORS[behavior_index]
            # Logs are written late, so a line for every image could be taken for a later one's.
            if delay or behavior in ("hang", "fail permanently"):
                logging.getLogger("yolod").info(BLOCKING_MESSAGE)
            time.sleep(600 if behavior == "hang" else delay * DELAY_UNIT)
            self.is_broken |= behavior == "fail permanently"
            if self.is_broken or behavior == "fail once":
                raise RuntimeError("CUDA error: fake")
            candidates[0, :5] = np.nan if behavior == "return NaN" else (0, 0, marker, 10, 0.9)
        return outputs


class FakeGpuDetector(Detector):
    """Accepts JPEGs. One of odd width fails to decode, and any other gets GPU_MARKER."""

    decoder = "gpu"

    def infer(self, images, thresholds, *, low_latency=False):
        outputs = []
        for image, threshold in zip(images, thresholds, strict=True):
            if not isinstance(image, EncodedJpeg):
                outputs += super().infer([image], [threshold])
            elif Image.open(io.BytesIO(image.data)).width % 2:
                outputs.append(GpuDecodeError("fake"))
            else:
                outputs.append(np.float32([[0, 0, GPU_MARKER, 10, 0.9, 0]]))
        return outputs


def load_fake_detector(settings, model, device, core_count):
    """If `model` is a path, its text is the hash and the first class, so that tests can vary it."""
    sha256, config = "0" * 64, CONFIG
    if Path(model).is_absolute():
        with add_path_to_errors(Path(model)):
            sha256 = Path(model).read_text()
        config = CONFIG.model_copy(update={"name": Path(model).stem, "classes": (sha256, "cat")})
    detector_type = FakeGpuDetector if settings.decoder == "gpu" else Detector
    engine = FakeEngine()
    weakref.finalize(engine, logging.getLogger("yolod").info, f"{FREED_MESSAGE} {sha256}")
    return detector_type(config, sha256, engine)


if __name__ == "__main__":
    main(load_detector=load_fake_detector)
