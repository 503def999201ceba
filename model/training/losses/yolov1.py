"""The sum of squared errors of the YOLOv1 paper (its equation 3)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model.networks.box_decoders import YoloV1Decoder
from model.training.losses.targets import (
    BatchTargets,
    LossTerms,
    Targets,
    compute_iou_and_giou,
    find_first_indices,
)

COORDINATE_WEIGHT, NO_OBJECT_WEIGHT = 5.0, 0.5


def yolov1_loss(
    decoder: YoloV1Decoder, output: Tensor, image_targets: Sequence[Targets]
) -> LossTerms:
    """Compute the loss of `output` (N, cells * (classes + 5 * boxes)) against `image_targets`."""
    boxes, raw, confidence, classes = decoder.split_outputs(output)
    targets = BatchTargets(image_targets, output.device)
    cell_indices, offsets = targets.locate_cells(
        decoder.size / decoder.layer.side, decoder.layer.side
    )
    keep = find_first_indices(targets.image_indices, cell_indices)  # a cell predicts one class
    cell = targets.image_indices[keep], cell_indices[keep]

    # Assign each target to its cell's box of highest IoU. That IoU is the confidence target.
    cell_iou, _ = compute_iou_and_giou(boxes[cell].detach(), targets.boxes[keep, None])
    iou, box_indices = cell_iou.max(1)
    assigned = (*cell, box_indices)
    confidence_targets = torch.zeros_like(confidence).index_put(assigned, iou)
    weight = torch.full_like(confidence, NO_OBJECT_WEIGHT).index_put(assigned, iou.new_ones(()))

    relative_sizes = targets.sizes[keep] / decoder.size
    box_targets = torch.cat(
        [offsets[keep], relative_sizes.sqrt() if decoder.layer.sqrt else relative_sizes], 1
    )
    one_hot = functional.one_hot(targets.class_ids[keep], decoder.layer.classes)
    return (
        (weight * (confidence - confidence_targets).square()).sum(),
        (classes[cell] - one_hot).square().sum(),
        COORDINATE_WEIGHT * (raw[assigned] - box_targets).square().sum(),
    )
