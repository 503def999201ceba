"""`python -m benchmarks.null_engine` is yolod with an engine and a GPU decoder that do no work.

The engine replays recorded candidates, so NMS and JSON encoding keep their real cost.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np

from model.detector import Detector
from model.engines import Engine
from model.engines.factory import DEFAULT_CUDA_MAX_BATCH, load_detector
from model.errors import YolodError
from model.model_file import read_model_file
from model.processing.preprocessing import EncodedJpeg, preprocess_image
from model.types import Candidates, ImageArray, Size
from service.cli.main import main
from service.settings import EngineSettings

NULL_ENGINE_COMMAND = (sys.executable, "-m", "benchmarks.null_engine")
DIRECTORY_VARIABLE = "NULL_ENGINE_DIRECTORY"
CANDIDATES_FILE = "candidates.npz"
MODEL_NAME = "resnet18"


def record_candidates(image_paths: Sequence[Path], directory: Path) -> None:
    """Run the default model on `image_paths`, and store all its candidates in `directory`."""
    detector = load_detector(MODEL_NAME, "cpu", core_count=1, warm_up=False)
    outputs = defaultdict(list)
    for path in image_paths:
        image = preprocess_image(path.read_bytes(), detector.config)
        key = "{}x{}".format(*image.geometry.input_shape)
        outputs[key].append(detector.engine.run([image.pixels])[0])
    np.savez(directory / CANDIDATES_FILE, allow_pickle=False, **outputs)


def load_candidates(directory: Path) -> dict[Size, Candidates]:
    """Return the recorded (image_count, candidate_count, 4 + class_count) array of each shape."""
    with np.load(directory / CANDIDATES_FILE) as file:
        sizes = (key.split("x") for key in file)
        return {(int(width), int(height)): file[f"{width}x{height}"] for width, height in sizes}


class NullDetector(Detector):
    """Returns the `recorded` candidates of each input shape round-robin, and reads no input."""

    def __init__(self, recorded: dict[Size, Candidates], decoder: str) -> None:
        model_file = read_model_file(MODEL_NAME)
        engine = SimpleNamespace(
            name="null",
            device="cpu",
            precision="float32",
            slot_count=2,
            max_batch=DEFAULT_CUDA_MAX_BATCH,
        )
        super().__init__(model_file.config, model_file.sha256, cast(Engine, engine))
        self.decoder, self._recorded = decoder, recorded
        self._results: dict[tuple[Size, float], Iterator[Candidates]] = {}

    def infer(
        self,
        images: Sequence[ImageArray | EncodedJpeg],
        thresholds: Sequence[float],
        *,
        low_latency: bool = False,
    ) -> list[Candidates | YolodError]:
        """See `Detector.infer`."""
        return list(map(self._get_next_result, images, thresholds, strict=True))

    def _get_next_result(self, image: ImageArray | EncodedJpeg, threshold: float) -> Candidates:
        if isinstance(image, EncodedJpeg):
            shape = image.geometry.input_shape
        else:
            shape = image.shape[1], image.shape[0]
        if (shape, threshold) not in self._results:  # a GPU applies the threshold at no CPU cost
            self._results[shape, threshold] = cycle(
                [rows[rows[:, 4:].max(1) >= threshold] for rows in self._recorded[shape]]
            )
        return next(self._results[shape, threshold])


def get_pid_path(directory: Path, pid: int) -> Path:
    """Return the path of the file that exists if process `pid` has loaded a null engine."""
    return directory / f"engine-{pid}"


def load_null_detector(
    settings: EngineSettings, model: str, device: str, core_count: int
) -> Detector:
    """A `DetectorLoader` for the candidates in the directory that DIRECTORY_VARIABLE names."""
    directory = Path(os.environ[DIRECTORY_VARIABLE])
    get_pid_path(directory, os.getpid()).touch()
    return NullDetector(load_candidates(directory), "gpu" if settings.decoder == "gpu" else "cpu")


if __name__ == "__main__":
    main(load_detector=load_null_detector)
