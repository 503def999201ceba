"""Decoders from a network's raw outputs to boxes and class scores. None has weights.

Each decoder's `decode` returns candidates (N, K, 4 + class_count): x1, y1, x2, y2 in input pixels,
then one score per class. Its `row_classes` gives the class id that each output channel of the
preceding layer predicts, or `NO_CLASS` for box and objectness channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from model.darknet_layers import Detection

BASE_BOX_SIZE = 96  # the side, in pixels, of an anchor-free box whose raw size is zero
MAX_ANCHOR_EXPONENT = 10  # keeps exp() finite, and still allows boxes larger than any input
NO_CLASS = -1


def make_grid(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the (column, row) of each cell in row-major order, shaped (rows * columns, 2)."""
    y, x = (torch.arange(count, device=device) for count in (rows, columns))
    return torch.stack([x.repeat(rows), y[:, None].repeat(1, columns).flatten()], 1)


def cxcywh_to_xyxy(center: Tensor, size: Tensor) -> Tensor:
    """Convert `center` (..., 2) and `size` (..., 2) to x1, y1, x2, y2 (..., 4)."""
    return torch.cat([center - size / 2, center + size / 2], -1)


class AnchorFreeDecoder(nn.Module):
    """Decodes one box per cell of `grid` (N, 5 + class_count, rows, columns).

    `cell` is the grid's stride in input pixels.
    """

    def __init__(self, class_count: int, cell: int) -> None:
        super().__init__()
        self.stride, self.row_classes = cell, [NO_CLASS] * 5 + list(range(class_count))

    def split_outputs(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Return xyxy boxes (N, cells, 4) and raw outputs (N, cells, 5 + class_count)."""
        raw = grid.flatten(2).transpose(1, 2)
        center = make_grid(grid.shape[2], grid.shape[3], grid.device) + 0.5 + raw[..., :2]
        center = center * self.stride
        size = raw[..., 2:4].clamp(max=6).exp() * BASE_BOX_SIZE
        return cxcywh_to_xyxy(center, size), raw

    def decode(self, grid: Tensor) -> Tensor:
        """Return candidates (N, cells, 4 + class_count)."""
        boxes, raw = self.split_outputs(grid)
        return torch.cat([boxes, raw[..., 4:5].sigmoid() * raw[..., 5:].softmax(2)], 2)


class AnchorDecoder(nn.Module):
    """Decodes one box per anchor and cell of `grid` (N, A * (5 + class_count), rows, columns).

    Args:
        class_count: The number of classes.
        anchors: Widths and heights in input pixels, (A, 2).
        stride: The width and height of a cell in input pixels.
        softmax: Whether class scores use a softmax instead of independent sigmoids.
        scale_xy: The range of a box center's offset, in cells.
    """

    anchors: Tensor
    stride: Tensor

    def __init__(
        self,
        class_count: int,
        anchors: Tensor,
        stride: Sequence[float],
        *,
        softmax: bool,
        scale_xy: float = 1,
    ) -> None:
        super().__init__()
        self.softmax, self.scale_xy = softmax, scale_xy
        self.row_classes = ([NO_CLASS] * 5 + list(range(class_count))) * len(anchors)
        self.register_buffer("anchors", anchors, persistent=False)
        self.register_buffer("stride", torch.tensor(stride), persistent=False)

    def split_outputs(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Return xyxy boxes (N, A, cells, 4) and raw outputs (N, A, cells, 5 + class_count)."""
        raw = grid.flatten(2).unflatten(1, (self.anchors.shape[0], -1)).transpose(2, 3)
        offset = (raw[..., :2].sigmoid() - 0.5) * self.scale_xy + 0.5
        center = (make_grid(grid.shape[2], grid.shape[3], grid.device) + offset) * self.stride
        size = raw[..., 2:4].clamp(max=MAX_ANCHOR_EXPONENT).exp() * self.anchors[:, None]
        return cxcywh_to_xyxy(center, size), raw

    def decode(self, grid: Tensor) -> Tensor:
        """Return candidates (N, A * cells, 4 + class_count)."""
        boxes, raw = self.split_outputs(grid)
        class_scores = raw[..., 5:].softmax(3) if self.softmax else raw[..., 5:].sigmoid()
        return torch.cat([boxes, raw[..., 4:5].sigmoid() * class_scores], 3).flatten(1, 2)


class YoloV1Decoder(nn.Module):
    """Decodes the YOLOv1 paper's flat `output`: class scores, then confidences, then boxes.

    Each cell predicts B = `layer.num` boxes. `size` is the input's (width, height).
    """

    size: Tensor

    def __init__(self, layer: Detection, size: Sequence[int]) -> None:
        super().__init__()
        self.layer = layer
        cell_count = layer.side**2
        box_channels = [NO_CLASS] * (5 * layer.num * cell_count)
        self.row_classes = list(range(layer.classes)) * cell_count + box_channels
        self.register_buffer("size", torch.tensor(size).float(), persistent=False)

    def split_outputs(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Split `output` (N, cells * (5 * B + class_count), 1, 1).

        Returns:
            Xyxy boxes and raw boxes, both (N, cells, B, 4); confidences (N, cells, B); and class
            scores (N, cells, class_count).
        """
        side, box_count = self.layer.side, self.layer.num
        lengths = [side**2 * count for count in (self.layer.classes, box_count, 4 * box_count)]
        class_scores, confidences, raw = (
            block.unflatten(1, (side**2, -1)) for block in output.flatten(1).split(lengths, 1)
        )
        raw = raw.unflatten(2, (box_count, 4))
        center = (make_grid(side, side, output.device)[:, None] + raw[..., :2]) / side
        size = raw[..., 2:].square() if self.layer.sqrt else raw[..., 2:]
        boxes = cxcywh_to_xyxy(center * self.size, size * self.size)
        if self.layer.softmax:
            class_scores = class_scores.softmax(2)
        return boxes, raw, confidences, class_scores

    def decode(self, output: Tensor) -> Tensor:
        """Return candidates (N, cells * B, 4 + class_count)."""
        boxes, _, confidences, class_scores = self.split_outputs(output)
        # Both factors are unbounded linear outputs.
        scores = (confidences[..., None] * class_scores[:, :, None]).clamp(0, 1)
        return torch.cat([boxes, scores], 3).flatten(1, 2)


BoxDecoder = AnchorFreeDecoder | AnchorDecoder | YoloV1Decoder
