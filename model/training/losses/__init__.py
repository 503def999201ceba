"""Detection losses, each with a confidence, a class and a box term."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model.networks.base import Network
from model.networks.box_decoders import AnchorDecoder, AnchorFreeDecoder, YoloV1Decoder
from model.training.losses.anchors import anchor_loss
from model.training.losses.grid import center_cell_loss, task_aligned_loss
from model.training.losses.targets import Targets
from model.training.losses.yolov1 import yolov1_loss

LOSS_NAMES = ("confidence", "class", "box", "distillation")  # the last only with a teacher


def compute_detection_loss(
    network: Network, outputs: Sequence[Tensor], image_targets: Sequence[Targets], *, classic: bool
) -> Tensor:
    """Return the confidence, class and box loss per image, shaped (3,).

    The box decoders of `network` select the loss. `outputs` has one raw tensor for each, and
    `image_targets` one array for each image. `classic` selects `center_cell_loss` for a ResNet.
    """
    box_decoders, outputs = list(network.box_decoders.values()), [raw.float() for raw in outputs]
    if anchor_decoders := [
        decoder for decoder in box_decoders if isinstance(decoder, AnchorDecoder)
    ]:
        terms = anchor_loss(anchor_decoders, outputs, image_targets)
    elif isinstance(box_decoders[0], YoloV1Decoder):
        terms = yolov1_loss(box_decoders[0], outputs[0], image_targets)
    else:
        assert isinstance(box_decoders[0], AnchorFreeDecoder)
        terms = (center_cell_loss if classic else task_aligned_loss)(
            box_decoders[0], outputs[0], image_targets
        )
    return torch.stack(terms) / len(image_targets)
