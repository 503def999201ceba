"""`yolod eval`: average precision, through the same code path that serves clients."""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from model import datasets
from model.datasets.samples import Sample
from model.errors import YolodError, add_path_to_errors
from model.evaluation.summary import summarize_metrics
from model.evaluation.voc_metrics import (
    evaluate_classes,
    get_evaluation_params,
)
from model.files import prepare_output_paths, write_atomically
from model.types import Detections, PostprocessParams
from service.cli.output import print_line
from service.inference.client import EngineClient
from service.inference.in_process import create_command_client
from service.settings import EvalSettings


def run(settings: EvalSettings) -> None:
    """Evaluate the model on `settings.data`, and print or write the metrics."""
    prepare_output_paths(settings.json_file, settings.plot, overwrite=settings.overwrite)
    # Optional dependencies: imported only if needed, but before the detection pass.
    if settings.coco:
        from model.evaluation.coco_metrics import compute_coco_ap
    if settings.plot:
        from model.evaluation.plots import plot_precision_recall
    dataset = _load_dataset(settings)
    client = create_command_client(settings)
    info, config = client.info, client.info.config
    samples = dataset.match_classes(config.classes).samples
    labels = {label for sample in samples for label in sample.labels}
    if unknown_labels := sorted(labels - set(config.classes)):
        raise YolodError(
            f"{config.name} lacks the classes {', '.join(unknown_labels)}; "
            "rename them with --class-map OLD=NEW, or choose others with --classes"
        )
    params = get_evaluation_params(tuple(map(config.classes.index, labels)))
    params = replace(params, tiles=settings.tiles, roi=settings.roi)
    detections = asyncio.run(_detect_all(client, samples, params))
    results = evaluate_classes(samples, detections, config.classes)
    if not results:
        raise YolodError("none of the images has an object to evaluate")

    summary = {
        "model": config.name,
        "engine": info.engine,
        "precision": info.precision,
        "device": info.device,
        "photos": len(samples),
        "tiles": settings.tiles,
        "roi": settings.roi,
        **summarize_metrics(results, settings.confidence),
        "coco": compute_coco_ap(samples, detections, config.classes) if settings.coco else None,
    }
    _print_summary(summary)
    if settings.json_file:
        with write_atomically(settings.json_file) as temporary_path:
            temporary_path.write_text(json.dumps(summary, indent=2) + "\n")
    if settings.plot:
        plot_precision_recall(results, settings.plot)


def _load_dataset(settings: EvalSettings) -> datasets.Dataset:
    dataset = datasets.load_dataset(
        settings.data,
        settings.split,
        settings.names,
        settings.classes,
        image_directory=settings.images,
        class_map=settings.class_map,
        skip_invalid=settings.skip_invalid,
    )
    for warning in dataset.warnings:
        print(warning, file=sys.stderr)
    if dataset.errors and not dataset.samples:
        raise YolodError("every image of the dataset is invalid")
    if not dataset.samples:
        raise YolodError(f"the dataset has no `{settings.split}` images; choose another --split")
    return dataset


async def _detect_all(
    client: EngineClient, samples: Sequence[Sample], params: PostprocessParams
) -> list[Detections]:
    async def detect(sample: Sample) -> Detections:
        with add_path_to_errors(sample.image_path):
            return (await client.detect(sample.image_path.read_bytes(), params)).detections

    progress = tqdm(samples, unit="image", disable=None, leave=False)
    return [item async for item in client.map_ordered(detect, progress)]


def _print_summary(summary: dict[str, Any]) -> None:
    print_line("{model}, {engine} {precision} on {device}, {photos} images".format(**summary))
    width = max(map(len, ["class", *summary["classes"]]))
    print_line(f"{'class':{width}}  objects  AP 11-point  AP all-point")
    for name, row in [*summary["classes"].items(), ("mAP", summary["mean"])]:
        columns = "{objects:8}  {ap:11.2f}  {ap_all_points:12.2f}".format(**row)
        print_line(f"{name:{width}} {columns}")
    print_line(
        "At confidence {confidence}: precision {precision:.1%}, recall {recall:.1%}, "
        "mean IoU of matched boxes {mean_iou:.3f}".format(**summary["threshold"])
    )
    if summary["coco"]:
        metrics = ", ".join(f"{name} {value:.1f}" for name, value in summary["coco"].items())
        print_line(f"COCO: {metrics}")
