"""The YOLOv2 and YOLOv3 loss: each target is assigned to its center cell and best anchor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model.networks.box_decoders import AnchorDecoder, cxcywh_to_xyxy
from model.training.losses.targets import (
    BatchTargets,
    LossTerms,
    Targets,
    bce_with_logits,
    compute_iou_and_giou,
    compute_small_box_weight,
    find_first_indices,
)

IGNORE_IOU = 0.5  # an unassigned prediction above this IoU with a target has no confidence loss


def anchor_loss(
    box_decoders: Sequence[AnchorDecoder], grids: Sequence[Tensor], image_targets: Sequence[Targets]
) -> LossTerms:
    """Sum the loss over `grids`, one (N, anchors * (5 + classes), rows, columns) per decoder."""
    targets = BatchTargets(image_targets, grids[0].device)
    anchors = torch.cat([decoder.anchors for decoder in box_decoders])
    origin = grids[0].new_zeros(2)
    anchor_iou, _ = compute_iou_and_giou(
        cxcywh_to_xyxy(origin, targets.sizes)[:, None], cxcywh_to_xyxy(origin, anchors)
    )
    best_anchors, totals = anchor_iou.argmax(1), []
    for decoder, grid in zip(box_decoders, grids, strict=True):
        totals.append(torch.stack(_compute_grid_loss(decoder, grid, targets, best_anchors)))
        best_anchors = best_anchors - len(decoder.anchors)  # relative to the next decoder
    confidence_loss, class_loss, box_loss = torch.stack(totals).sum(0)
    return confidence_loss, class_loss, box_loss


def _compute_grid_loss(
    decoder: AnchorDecoder, grid: Tensor, targets: BatchTargets, anchor_indices: Tensor
) -> LossTerms:
    boxes, raw = decoder.split_outputs(grid)
    cell_indices, offsets = targets.locate_cells(decoder.stride, grid.shape[3])
    keep = find_first_indices(targets.image_indices, anchor_indices, cell_indices)
    keep = keep[(anchor_indices[keep] >= 0) & (anchor_indices[keep] < len(decoder.anchors))]
    assigned = targets.image_indices[keep], anchor_indices[keep], cell_indices[keep]

    confidence_targets = torch.zeros_like(raw[..., 4]).index_put(assigned, raw.new_ones(()))
    ignored = []
    for index, predictions in enumerate(boxes.detach()):
        target_boxes = targets.boxes[targets.image_indices == index]
        iou, _ = compute_iou_and_giou(predictions[..., None, :], target_boxes)
        ignored.append((iou > IGNORE_IOU).any(-1))
    confidence_loss = bce_with_logits(raw[..., 4], confidence_targets) * (
        ~torch.stack(ignored) | confidence_targets.bool()
    )

    center, size, _, logits = raw[assigned].split([2, 2, 1, raw.shape[3] - 5], 1)
    one_hot = functional.one_hot(targets.class_ids[keep], logits.shape[1]).float()
    class_loss = (
        -one_hot * logits.log_softmax(1) if decoder.softmax else bce_with_logits(logits, one_hot)
    )
    sizes = targets.sizes[keep]
    box_loss = bce_with_logits(center, (offsets[keep] - 0.5) / decoder.scale_xy + 0.5)
    box_loss = box_loss + (size - (sizes / decoder.anchors[anchor_indices[keep]]).log()).square()
    weight = compute_small_box_weight(sizes, decoder.stride.prod() * raw.shape[2])
    return confidence_loss.sum(), class_loss.sum(), (weight * box_loss.sum(1)).sum()
