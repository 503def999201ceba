"""The models that baseline servers run. Only the engines that use torch import it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from benchmarks.null_engine import load_candidates
from model.cpu import get_available_cpu_count
from model.processing.postprocessing import postprocess_candidates
from model.processing.preprocessing import ImageGeometry, PreprocessedImage, preprocess_image
from model.types import Candidates, ImageArray, PostprocessParams

INPUT_SIDE = 448  # YOLOv1's usual input
CHECKPOINT_FILE = "baseline.safetensors"
OPENVINO_FILE = "int8.xml"
CLASS_NAMES_FILE = "classes.txt"
GPU_ENGINES = ("cpu-decoding", "gpu-decoding")
READY_MESSAGE = "a baseline worker is ready"

JsonDetections = list[dict[str, Any]]
RunBatch = Callable[[Sequence[ImageArray]], Candidates]


@dataclass(frozen=True)
class BaselineConfig:
    engine: str  # "eager", "tuned", "yolod" or "null", or one of GPU_ENGINES
    device: str
    directory: Path  # written by `write_model_files`, which the GPU engines do not need
    worker_count: int
    max_batch: int
    decode_worker_count: int  # of mosec's separate decoding stage; 0 for none


class Model(Protocol):
    """What a baseline server calls: `preprocess` on each request, and `detect` on each batch."""

    def preprocess(self, data: bytes, /) -> Any: ...

    def detect(self, images: Sequence[Any]) -> list[JsonDetections]: ...


def load_model(config: BaselineConfig) -> Model:
    """Load and warm up the model of `config.engine`, then print READY_MESSAGE."""
    model: Model
    if config.engine in GPU_ENGINES:
        from benchmarks.baselines.gpu_models import CpuDecodingModel, GpuDecodingModel

        model = (CpuDecodingModel if config.engine == "cpu-decoding" else GpuDecodingModel)(config)
    else:
        model = CpuModel(config)
    print(READY_MESSAGE, flush=True)
    return model


def format_detections(
    candidates: Candidates, geometry: ImageGeometry, class_names: Sequence[str]
) -> JsonDetections:
    """Apply NMS to one image's `candidates`, and return its detections as JSON objects."""
    detections = postprocess_candidates(candidates, geometry, PostprocessParams())
    rows = zip(detections.class_ids, detections.scores.tolist(), detections.boxes, strict=True)
    return [
        {"label": class_names[class_id], "score": score, "box": box.tolist()}
        for class_id, score, box in rows
    ]


def write_model_files(directory: Path) -> None:
    """Write the baselines' model files to `directory`, so tuned CPU baselines need no torch.

    The network is an unpruned, untrained ResNet-18 + SPP. It takes as long as a trained one but
    detects nothing, so the baselines skip NMS and most JSON encoding.
    """
    from model import checkpoint, networks
    from model.engines.openvino_conversion import convert_checkpoint
    from model.engines.quantization import calibrate_model
    from model.files import SAMPLE_IMAGE_PATH

    model_checkpoint = checkpoint.load("resnet18")
    (directory / CLASS_NAMES_FILE).write_text("\n".join(model_checkpoint.config.classes))

    baseline_config = model_checkpoint.config.model_copy(
        update={"cell": 32, "inner": (), "shapes": ((INPUT_SIDE, INPUT_SIDE),)}
    )
    baseline_checkpoint = calibrate_model(
        checkpoint.Checkpoint(
            baseline_config, networks.build_network(baseline_config).state_dict(), {}
        ),
        [SAMPLE_IMAGE_PATH],
    )
    checkpoint.save(baseline_checkpoint, directory / CHECKPOINT_FILE)
    converted = convert_checkpoint(baseline_checkpoint, "int8")
    (directory / OPENVINO_FILE).write_bytes(converted.xml)
    (directory / OPENVINO_FILE).with_suffix(".bin").write_bytes(converted.weights)


def _create_null_engine(directory: Path) -> RunBatch:
    """Return an engine that replays recorded candidates, so NMS and JSON keep their real cost."""
    recorded = cycle(max(load_candidates(directory).values(), key=lambda array: array.size))
    return lambda images: np.stack([next(recorded) for _ in images])


class CpuModel:
    def __init__(self, config: BaselineConfig) -> None:
        self._class_names = (config.directory / CLASS_NAMES_FILE).read_text().split("\n")
        self.preprocess: Callable[[bytes], PreprocessedImage] = _open_and_resize
        core_count = max(1, get_available_cpu_count() // config.worker_count)
        if config.engine == "null":
            self._run = _create_null_engine(config.directory)
        elif config.engine == "tuned":
            self._run = _create_openvino_engine(config, core_count)
        elif config.engine == "yolod":
            self._load_yolod_engine(config, core_count)
        else:
            self._run = _create_eager_engine(config, core_count)

    def _load_yolod_engine(self, config: BaselineConfig, core_count: int) -> None:
        from model import checkpoint
        from model.engines.factory import create_engine

        model_checkpoint = checkpoint.load("resnet18")
        engine = create_engine(
            model_checkpoint, config.device, core_count=core_count, max_batch=config.max_batch
        )
        self.preprocess = lambda data: preprocess_image(data, model_checkpoint.config)
        self._run = engine.run

    def detect(self, images: Sequence[PreprocessedImage]) -> list[JsonDetections]:
        """Run one batch per input shape, and return each image's detections as JSON objects."""
        results = {}
        for shape in {image.pixels.shape for image in images}:
            group = {
                index: image for index, image in enumerate(images) if image.pixels.shape == shape
            }
            outputs = self._run([image.pixels for image in group.values()])
            for (index, image), candidates in zip(group.items(), outputs, strict=True):
                results[index] = format_detections(candidates, image.geometry, self._class_names)
        return [results[index] for index in range(len(images))]


def _open_and_resize(data: bytes) -> PreprocessedImage:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    resized = image.resize((INPUT_SIDE, INPUT_SIDE), Image.Resampling.BILINEAR)
    return PreprocessedImage(
        np.asarray(resized), ImageGeometry(resized.size, image.size, resized.size, (0, 0))
    )


def _create_openvino_engine(config: BaselineConfig, core_count: int) -> RunBatch:
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": core_count,
        "ENABLE_CPU_PINNING": False,  # pinning would put every worker on the first core
    }
    graph = ov.Core().read_model(config.directory / OPENVINO_FILE)
    if config.max_batch > 1:
        graph.reshape([-1, INPUT_SIDE, INPUT_SIDE, 3])
    compiled = ov.Core().compile_model(graph, "CPU", settings)
    return lambda images: compiled(np.stack(images))[0]


def _create_eager_engine(config: BaselineConfig, core_count: int) -> RunBatch:
    import torch

    from model import checkpoint
    from model.engines.eager import EagerEngine

    torch.set_num_threads(core_count)
    engine = EagerEngine(checkpoint.load(config.directory / CHECKPOINT_FILE))
    return engine.run
