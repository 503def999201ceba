from math import log

import numpy as np
import pytest
import torch

from model.darknet_layers import Detection
from model.networks.box_decoders import AnchorDecoder, AnchorFreeDecoder, YoloV1Decoder
from model.training.losses.anchors import anchor_loss
from model.training.losses.grid import assign_targets, center_cell_loss, task_aligned_loss
from model.training.losses.targets import BatchTargets
from model.training.losses.yolov1 import yolov1_loss

NO_TARGETS = np.zeros((0, 5), np.float32)
DECODER = AnchorFreeDecoder(2, cell=32)


def approximate_terms(losses):
    return pytest.approx([term.item() for term in losses], abs=1e-4)


def test_anchor_free_decoder_decodes_box_and_scores():
    grid = torch.zeros(1, 7, 2, 3)
    grid[0, :, 1, 2] = torch.tensor([0.5, 0, log(2), 0, 0, log(3), 0])
    # Center ((2 + 0.5 + 0.5) * 32, 1.5 * 32), size 192 x 96, confidence 1/2, classes 3:1.
    decoded = DECODER.decode(grid)[0, 5].tolist()
    assert decoded == pytest.approx([0, 0, 192, 96, 3 / 8, 1 / 8], abs=1e-4)


def get_cell_weights(grid, *targets):
    """Return the weight of each assigned cell, for each target in order of increasing area."""
    cells, weights = assign_targets(DECODER, grid, BatchTargets([np.float32(targets)], grid.device))
    return [
        {cell: round(weight, 3) for cell, weight in zip(*rows, strict=True) if weight}
        for rows in zip(cells.tolist(), weights.tolist(), strict=True)
    ]


def test_assign_targets_weights_inner_cells_by_alignment():
    grid = torch.zeros(1, 7, 1, 4)  # boxes of 96 x 96, of which the second is right
    assert get_cell_weights(grid, [0, -32, 96, 64, 0]) == [
        {0: 0.062, 1: 1, 2: 0.062}
    ]  # (IoU 1/2) ** 4
    grid[0, 4, 0, 0] = -log(7)  # a quarter of the others' confidence
    assert get_cell_weights(grid, [0, -32, 96, 64, 0]) == [{0: 0.031, 1: 1, 2: 0.062}]


def test_assign_targets_keeps_center_cell_of_small_target_inside_large_one():
    small, large = get_cell_weights(torch.zeros(1, 7, 3, 4), [0, 0, 96, 96, 0], [2, 2, 12, 12, 1])
    assert small == {0: 1}
    assert (set(large), large[5]) == ({1, 2, 4, 5, 6, 8, 9, 10}, 1)


@pytest.fixture
def grid():
    """Two cells, each with a box of 96 x 96 at its center and a confidence of 3/4."""
    grid = torch.zeros(1, 7, 1, 2)
    grid[0, 4] = log(3)
    return grid


def test_task_aligned_loss_matches_closed_form(grid):
    targets = np.float32([[0, 0, 32, 32, 1]])  # one ninth of the first cell's box
    confidence = -log(3 / 4) / 9 - log(1 / 4) * (8 / 9 + 1)
    assert approximate_terms(task_aligned_loss(DECODER, grid, [targets])) == [
        confidence,
        log(2),
        8 / 3,
    ]
    assert approximate_terms(task_aligned_loss(DECODER, grid, [NO_TARGETS])) == [2 * log(4), 0, 0]


def test_center_cell_loss_matches_closed_form(grid):
    targets = np.float32([[0, 0, 32, 32, 1]])  # half of the input, so its weight is 1.5
    box = 1.5 * (2 * log(2) + 2 * log(3) ** 2)
    assert approximate_terms(center_cell_loss(DECODER, grid, [targets])) == [
        5 / 16 + 9 / 16,
        log(2),
        box,
    ]
    assert approximate_terms(center_cell_loss(DECODER, grid, [NO_TARGETS])) == [18 / 16, 0, 0]


def test_yolov1_loss_matches_closed_form():
    decoder = YoloV1Decoder(Detection(classes=2, num=2, side=2, sqrt=True), (100, 100))
    classes, confidence, boxes = torch.zeros(4, 2), torch.zeros(4, 2), torch.zeros(4, 2, 4)
    confidence[0] = 0.2  # a cell with no object
    # The top right cell's boxes are 4 x 4 at (75, 25), and 25 x 25 at (80, 25).
    classes[1], confidence[1] = torch.tensor([0.3, 0.6]), torch.tensor([0.4, 0.5])
    boxes[1] = torch.tensor([[0.5, 0.5, 0.2, 0.2], [0.6, 0.5, 0.5, 0.5]])
    output = torch.cat([weight.flatten() for weight in (classes, confidence, boxes)])[None]
    assert decoder.decode(output)[0, 3].tolist() == pytest.approx(
        [67.5, 12.5, 92.5, 37.5, 0.15, 0.3]
    )

    # 36 x 36 at (75, 25), containing the second box; the larger target is not assigned.
    targets = np.float32([[50, 0, 100, 50, 0], [57, 7, 93, 43, 1]])
    no_object_loss = 0.5 * (0.2**2 + 0.2**2 + 0.4**2)
    expected = [
        no_object_loss + (0.5 - 625 / 1296) ** 2,
        0.3**2 + 0.4**2,
        5 * (0.1**2 + 0 + 2 * 0.1**2),
    ]
    assert approximate_terms(yolov1_loss(decoder, output, [targets])) == expected
    assert approximate_terms(yolov1_loss(decoder, output, [NO_TARGETS])) == [
        no_object_loss + 0.5 * 0.5**2,
        0,
        0,
    ]


@pytest.mark.parametrize(("softmax", "class_loss"), [(True, log(2)), (False, 2 * log(2))])
def test_anchor_loss_matches_closed_form(softmax, class_loss):
    coarse = AnchorDecoder(2, torch.tensor([[60.0, 60]]), (64, 64), softmax=softmax)
    fine = AnchorDecoder(2, torch.tensor([[20.0, 20], [16, 16]]), (32, 32), softmax=softmax)
    grids = [torch.zeros(1, 7, 1, 1), torch.zeros(1, 14, 2, 2)]
    # 18 x 22 at the center of the last fine cell is assigned to the 20 x 20 anchor. Of the other
    # eight boxes the 16 x 16 one in that cell exceeds IGNORE_IOU.
    targets = np.float32([[39, 37, 57, 59, 0]])
    box = (2 - 18 * 22 / 64**2) * (2 * log(2) + log(0.9) ** 2 + log(1.1) ** 2)
    assert approximate_terms(anchor_loss([coarse, fine], grids, [targets])) == [
        8 * log(2),
        class_loss,
        box,
    ]
    assert approximate_terms(anchor_loss([coarse, fine], grids, [NO_TARGETS])) == [9 * log(2), 0, 0]
