"""Compare the AP and speed of `tiles=N` with the SAHI library, over one model and tile count.

SAHI requires opencv-python, which conflicts with opencv-python-headless. Install it with
`pip install --no-deps sahi && pip install fire shapely`.
"""

import argparse
import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from benchmarks.tables import format_table
from model import datasets
from model.cpu import get_available_cpu_count
from model.datasets.samples import Sample
from model.detector import Detector
from model.engines.factory import load_detector
from model.evaluation.voc_metrics import evaluate_classes, get_evaluation_params
from model.processing.postprocessing import postprocess_candidates
from model.processing.preprocessing import preprocess_image
from model.processing.tiling import OVERLAP, count_tiles
from model.types import Candidates, Detections, ImageArray, PostprocessParams
from service.inference.engine_core import EngineCore
from service.inference.executor import DecodeExecutor
from service.inference.in_process import InProcessEngineClient
from service.settings import ModelSource


class SahiModel(DetectionModel):  # type: ignore[misc, unused-ignore]
    """Gives SAHI yolod's engine, preprocessing and per-tile NMS, with all cores for each tile."""

    def __init__(self, detector: Detector, params: PostprocessParams) -> None:
        super().__init__(confidence_threshold=params.confidence, device="cpu", load_at_init=False)
        self._detector, self._params = detector, params
        self.input_count = 0

    def perform_inference(self, image: ImageArray) -> None:
        self.input_count += 1
        tile = preprocess_image(image, self._detector.config)
        (output,) = self._detector.infer([tile.pixels], [self._params.confidence], low_latency=True)
        candidates: Candidates = np.asarray(output, np.float32)
        self._detections = postprocess_candidates(candidates, tile.geometry, self._params)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        detections, classes = self._detections, self._detector.config.classes
        rows = zip(detections.boxes, detections.class_ids.tolist(), detections.scores, strict=True)
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(
                    box.tolist(),
                    class_id,
                    classes[class_id],
                    score=float(score),
                    shift_amount=shift_amount_list[0],
                    full_shape=full_shape_list[0],
                )
                for box, class_id, score in rows
            ]
        ]


def _detect_with_sahi(model: SahiModel, params: PostprocessParams, sample: Sample) -> Detections:
    """Run SAHI's defaults on yolod's finest grid. SAHI has one grid, plus the whole image."""
    span = 1 + (params.tiles - 1) * (1 - OVERLAP)
    width, height = (math.ceil(length / span) for length in sample.size)
    result = get_sliced_prediction(
        str(sample.image_path), model, height, width, OVERLAP, OVERLAP, verbose=0
    )
    objects = sorted(result.object_prediction_list, key=lambda item: -item.score.value)
    objects = objects[: params.max_detections]
    scores = np.array([item.score.value for item in objects], np.float32)
    boxes = np.array([item.bbox.to_xyxy() for item in objects], np.float32).reshape(-1, 4)
    class_ids = np.array([item.category.id for item in objects], np.intp)
    return Detections(boxes, class_ids, scores, scores[:, None])


def _measure_interleaved(
    methods: Sequence[Callable[[Sample], Detections]],
    samples: Sequence[Sample],
    classes: Sequence[str],
) -> list[list[str]]:
    """Return each method's 11-point mAP, and its mean wall and CPU milliseconds per image."""
    detections: list[list[Detections]] = [[] for _ in methods]
    durations = np.zeros((len(methods), 2))
    for sample in samples:
        for index, detect in enumerate(methods):
            start_times = time.perf_counter(), time.process_time()
            detections[index].append(detect(sample))
            durations[index] += np.subtract((time.perf_counter(), time.process_time()), start_times)
    rows = []
    for method_detections, method_durations in zip(detections, durations, strict=True):
        results = evaluate_classes(samples, method_detections, classes).values()
        milliseconds = (f"{1000 * duration / len(samples):.0f}" for duration in method_durations)
        rows.append([f"{np.mean([result.ap for result in results]):.1f}", *milliseconds])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a labeled dataset, as for `yolod eval`")
    parser.add_argument("--tiles", type=int, required=True, help="the size of the finest grid")
    parser.add_argument("--model", default="resnet18", help="a bundled name or a model file")
    parser.add_argument("--confidence", type=float, default=get_evaluation_params().confidence)
    parser.add_argument(
        "--sahi-eager", action="store_true", help="run SAHI on PyTorch, not on yolod's engine"
    )
    args = parser.parse_args()
    samples, core_count = (
        datasets.load_dataset([args.data], "val").samples,
        get_available_cpu_count(),
    )
    load = partial(load_detector, args.model, "cpu", core_count=core_count, warm_up=True)
    detector = load()
    classes = detector.config.classes
    class_ids = tuple({classes.index(label) for sample in samples for label in sample.labels})
    params = replace(get_evaluation_params(class_ids), confidence=args.confidence, tiles=args.tiles)
    client = InProcessEngineClient(
        EngineCore(detector, ModelSource(args.model)), DecodeExecutor(core_count)
    )
    sahi_model = SahiModel(load(eager=True) if args.sahi_eager else detector, params)

    with asyncio.Runner() as runner:

        def detect_with_yolod(sample: Sample) -> Detections:
            return runner.run(client.detect(sample.image_path.read_bytes(), params)).detections

        methods = detect_with_yolod, partial(_detect_with_sahi, sahi_model, params)
        yolod_row, sahi_row = _measure_interleaved(methods, samples, classes)
    rows = [
        ["yolod", str(count_tiles(args.tiles)), *yolod_row],
        ["SAHI", f"{sahi_model.input_count / len(samples):g}", *sahi_row],
    ]
    print(format_table(["", "Inputs per image", "mAP", "ms per image", "CPU ms per image"], rows))


if __name__ == "__main__":
    main()
