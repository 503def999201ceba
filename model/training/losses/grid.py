"""The two losses of the ResNet networks, and task-aligned label assignment."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model.networks.box_decoders import BASE_BOX_SIZE, AnchorFreeDecoder, make_grid
from model.training.losses.targets import (
    BatchTargets,
    LossTerms,
    Targets,
    bce_with_logits,
    compute_iou_and_giou,
    compute_small_box_weight,
    find_first_indices,
)

BOX_WEIGHT = 3.0
CELLS_PER_TARGET = 9
SCORE_POWER, IOU_POWER = 0.5, 4.0
OBJECT_WEIGHT, NO_OBJECT_WEIGHT = 5.0, 1.0  # of center_cell_loss


@torch.no_grad()
def assign_targets(
    decoder: AnchorFreeDecoder, grid: Tensor, targets: BatchTargets
) -> tuple[Tensor, Tensor]:
    """Assign cells of `grid` (N, 5 + classes, H, W) to `targets` (Feng et al., "TOOD", 2021).

    Each target takes the cells inside its box that predict it best. A cell that several targets
    select is assigned to the one with the highest priority.

    Returns:
        Indices into the flattened (N * H * W) grid, and weights in [0, 1] relative to the best
        cell of each target. Both are shaped (target_count, CELLS_PER_TARGET).
    """
    candidates, (row_count, column_count) = decoder.decode(grid), grid.shape[2:]
    iou, _ = compute_iou_and_giou(
        candidates[..., :4][targets.image_indices], targets.boxes[:, None]
    )
    score = candidates[targets.image_indices, :, 4 + targets.class_ids]  # (targets, cells)
    cell_centers = (make_grid(row_count, column_count, grid.device) + 0.5) * decoder.stride
    half_sizes = targets.sizes.clamp(min=decoder.stride) / 2  # includes the center cell
    inside = ((cell_centers - targets.centers[:, None]).abs() <= half_sizes[:, None]).all(2)
    alignment_metric = (
        inside * score.clamp(min=1e-6) ** SCORE_POWER * iou.clamp(min=1e-3) ** IOU_POWER
    )
    alignment_metric, cells = alignment_metric.topk(min(CELLS_PER_TARGET, row_count * column_count))

    cell_indices = targets.image_indices[:, None] * row_count * column_count + cells
    priority = _normalize_by_max(alignment_metric) * (1 + iou.gather(1, cells))
    max_priority = _scatter_max(cell_indices, priority, len(grid) * row_count * column_count)
    is_assigned = priority == max_priority[cell_indices]
    return cell_indices, _normalize_by_max(alignment_metric * is_assigned)


def _normalize_by_max(values: Tensor) -> Tensor:
    return values / values.amax(1, keepdim=True).clamp(min=1e-30)


def _scatter_max(indices: Tensor, values: Tensor, length: int) -> Tensor:
    return values.new_zeros(length).scatter_reduce(0, indices.flatten(), values.flatten(), "amax")


def task_aligned_loss(
    decoder: AnchorFreeDecoder, grid: Tensor, image_targets: Sequence[Targets]
) -> LossTerms:
    """Compute the default loss of `grid` (N, 5 + classes, H, W) against `image_targets`.

    No tensor shape depends on a tensor value, so there is no GPU synchronization.
    """
    boxes, raw = decoder.split_outputs(grid)
    targets = BatchTargets(image_targets, grid.device)
    cell_indices, cell_weights = assign_targets(decoder, grid, targets)
    boxes, raw = boxes.flatten(0, 1), raw.flatten(0, 1)
    iou, giou = compute_iou_and_giou(boxes[cell_indices], targets.boxes[:, None])

    # The confidence target is the IoU, so that scores rank well-localized boxes first.
    best_iou = (iou.detach() * (cell_weights > 0)).amax(1, keepdim=True)
    confidence_loss = bce_with_logits(
        raw[:, 4], _scatter_max(cell_indices, cell_weights * best_iou, len(raw))
    )
    labels = targets.class_ids[:, None].expand_as(cell_indices)
    class_loss = functional.cross_entropy(raw[cell_indices][..., 5:].mT, labels, reduction="none")
    weight = cell_weights / cell_weights.sum(1, keepdim=True).clamp(min=1).sqrt()
    return (
        confidence_loss.sum(),
        (weight * class_loss).sum(),
        BOX_WEIGHT * (weight * (1 - giou)).sum(),
    )


def center_cell_loss(
    decoder: AnchorFreeDecoder, grid: Tensor, image_targets: Sequence[Targets]
) -> LossTerms:
    """Compute the classic loss of `grid` (N, 5 + classes, H, W) against `image_targets`.

    Each target is assigned to its center cell, with BCE on the center offset and squared error on
    the size and the confidence.
    """
    _, raw = decoder.split_outputs(grid)
    targets = BatchTargets(image_targets, grid.device)
    cells, offsets = targets.locate_cells(decoder.stride, grid.shape[3])
    keep = find_first_indices(targets.image_indices, cells)
    cell, sizes = (targets.image_indices[keep], cells[keep]), targets.sizes[keep]

    confidence_targets = torch.zeros_like(raw[..., 4]).index_put(cell, raw.new_ones(()))
    weight = torch.where(confidence_targets > 0, OBJECT_WEIGHT, NO_OBJECT_WEIGHT)
    confidence_loss = weight * (raw[..., 4].sigmoid() - confidence_targets).square()
    class_loss = functional.cross_entropy(
        raw[cell][:, 5:], targets.class_ids[keep], reduction="sum"
    )
    # The decoded offset is 0.5 + t, about sigmoid(4 t). Map the target through the same sigmoid.
    box_loss = bce_with_logits(4 * raw[cell][:, :2], (4 * offsets[keep] - 2).sigmoid())
    box_loss = box_loss + (raw[cell][:, 2:4] - (sizes / BASE_BOX_SIZE).log()).square()
    scale = compute_small_box_weight(sizes, raw.shape[1] * decoder.stride**2)
    return confidence_loss.sum(), class_loss, (scale * box_loss.sum(1)).sum()
