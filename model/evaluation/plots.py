"""Precision-recall plots."""

import math
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from model.errors import add_path_to_errors
from model.evaluation.voc_metrics import ClassResult
from model.files import write_atomically


def plot_precision_recall(results: Mapping[str, ClassResult], path: Path) -> None:
    """Save one precision-recall curve per class in `results` to the image file `path`."""
    column_count = math.ceil(len(results) ** 0.5)
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((2.6 * column_count + 0.5, 2.2 * row_count + 0.5), layout="constrained")
    for index, (name, result) in enumerate(results.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, xlim=(0, 1), ylim=(0, 1.02))
        axes.plot(result.recall, result.precision)
        axes.set_title(f"{name}: AP {result.ap:.1f}", parse_math=False)
    figure.supxlabel("recall")
    figure.supylabel("precision")
    with add_path_to_errors(path), write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:] or "png")
