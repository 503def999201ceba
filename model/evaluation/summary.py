"""The VOC metrics of an evaluation, in the structure of `yolod eval --json-file`."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from model.evaluation.voc_metrics import ClassResult, compute_threshold_metrics


def summarize_metrics(results: Mapping[str, ClassResult], confidence: float) -> dict[str, Any]:
    """Summarize the non-empty `results` of `evaluate_classes`.

    Returns:
        `classes` (object count and AP in percent, by class name), `mean` (total object count and
        mAP), and `threshold` (precision, recall and mean IoU at the score `confidence`).
    """
    rows = {
        name: {
            "objects": result.object_count,
            "ap": result.ap,
            "ap_all_points": result.ap_all_points,
        }
        for name, result in results.items()
    }
    means = {key: fmean(row[key] for row in rows.values()) for key in ("ap", "ap_all_points")}
    threshold_metrics = compute_threshold_metrics(list(results.values()), confidence)
    return {
        "classes": rows,
        "mean": {"objects": sum(row["objects"] for row in rows.values())} | means,
        "threshold": {"confidence": confidence} | threshold_metrics,
    }
