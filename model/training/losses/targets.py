"""Training targets, and the box operations that the losses have in common."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Targets = NDArray[np.float32]  # (n, 5) for one image: x1, y1, x2, y2 in input pixels, class id
LossTerms = tuple[Tensor, Tensor, Tensor]  # confidence, class and box, each summed over the batch

bce_with_logits = partial(functional.binary_cross_entropy_with_logits, reduction="none")


def compute_iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and GIoU (Rezatofighi et al., 2019) of broadcast boxes `a`, `b` (..., 4)."""
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    intersection = _compute_area((low[..., 2:] - high[..., :2]).clamp(min=0))
    enclosing_area = _compute_area(high[..., 2:] - low[..., :2])
    union = (
        _compute_area(a[..., 2:] - a[..., :2])
        + _compute_area(b[..., 2:] - b[..., :2])
        - intersection
    )
    return intersection / union, intersection / union - (enclosing_area - union) / enclosing_area


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # the gradient of `prod` would synchronize with the GPU


class BatchTargets:
    """The `image_targets` of a batch, concatenated on `device` and sorted by increasing area."""

    def __init__(self, image_targets: Sequence[Targets], device: torch.device) -> None:
        rows = torch.from_numpy(np.concatenate(image_targets))
        image_indices = torch.arange(len(image_targets)).repeat_interleave(
            torch.tensor(list(map(len, image_targets)))
        )
        order = (rows[:, 2:4] - rows[:, :2]).prod(1).argsort(stable=True)
        rows, self.image_indices = (
            t[order].to(device, non_blocking=True) for t in (rows, image_indices)
        )
        self.boxes, self.class_ids = rows[:, :4], rows[:, 4].long()
        self.centers, self.sizes = (rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]

    def locate_cells(self, stride: Tensor | float, column_count: int) -> tuple[Tensor, Tensor]:
        """Return the flat cell index (n,) of each center, and its offset in [0, 1) (n, 2)."""
        position = self.centers / stride
        cell = position.long()
        return cell[:, 1] * column_count + cell[:, 0], position - cell


def find_first_indices(*keys: Tensor) -> Tensor:
    """Return the index of the first occurrence of each combination of `keys`, each (n,)."""
    _, first = np.unique(torch.stack(keys, 1).cpu().numpy(), axis=0, return_index=True)
    return torch.from_numpy(first).to(keys[0].device)


def compute_small_box_weight(sizes: Tensor, input_area: Tensor | float) -> Tensor:
    """Return weights (n,) for `sizes` (n, 2), from 2 at zero area to 1 at `input_area`."""
    return 2 - sizes.prod(1) / input_area
