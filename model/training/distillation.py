"""Feature distillation from teacher features that are computed once per image.

The teacher's grid cells are augmented like boxes, so a training step needs no teacher forward
pass. Yun et al. do the same with class maps in "Re-labeling ImageNet", 2021.
"""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.cpu import get_available_cpu_count
from model.datasets.samples import Sample
from model.engines.eager import InferenceModule
from model.engines.factory import create_feature_engine
from model.errors import add_path_to_errors
from model.networks.box_decoders import make_grid
from model.networks.yolov1 import VARIANTS
from model.processing.preprocessing import preprocess_image
from model.training.distributed import DistributedContext
from model.types import Size

FEATURE_LAYERS = ("backbone.4", "lateral")  # the backbone's output and the head's input
COMPONENT_COUNT = 128  # principal components per layer
MAX_PCA_IMAGES = 64
LOSS_WEIGHT = 300.0


@dataclass(frozen=True)
class TeacherFeatures:
    """The teacher's features for each grid cell of one image."""

    boxes: NDArray[np.float32]  # (cells, 4): x1, y1, x2, y2 in image pixels
    features: Tensor  # (cells, layers * COMPONENT_COUNT), float16


class _FeatureExtractor(InferenceModule):
    """Maps pixels (N, H, W, 3) to the outputs of `FEATURE_LAYERS` (N, cells, channels)."""

    def __init__(self, model: Checkpoint) -> None:
        super().__init__(model)
        self._layer_outputs = _register_feature_hooks(self.network)

    def forward(self, pixels: Tensor) -> Tensor:
        super().forward(pixels)
        # torch.export rejects tensors that remain in module state, so pop them.
        feature_maps = [self._layer_outputs.pop(layer) for layer in FEATURE_LAYERS]
        return _concatenate_feature_maps([x.sqrt() for x in feature_maps])  # compresses outliers


def precompute_teacher_features(
    teacher: Checkpoint, samples: Sequence[Sample], context: DistributedContext
) -> list[TeacherFeatures]:
    """Run `teacher` on each of `samples` and its horizontal flip, and reduce the sum by PCA.

    Raises:
        YolodError: An image cannot be read.
    """
    core_count = max(1, get_available_cpu_count() // context.world_size)
    engine = create_feature_engine(
        teacher, str(context.device), _FeatureExtractor, core_count=core_count, max_batch=2
    )
    stride = teacher.config.cell

    def extract_features(sample: Sample) -> tuple[NDArray[np.float32], Tensor]:
        with add_path_to_errors(sample.image_path):
            preprocessed = preprocess_image(sample.image_path.read_bytes(), teacher.config)
        pixels = preprocessed.pixels
        row_count, column_count = (side // stride for side in pixels.shape[:2])
        outputs = engine.run([pixels, np.ascontiguousarray(pixels[:, ::-1])])
        original, flipped = torch.from_numpy(outputs).unflatten(1, (row_count, column_count))
        top_left = make_grid(row_count, column_count, original.device) * stride
        boxes = torch.cat([top_left, top_left + stride], 1).float().numpy()
        return preprocessed.geometry.map_boxes_to_image(boxes), (
            original + flipped.flip(1)
        ).flatten(0, 1)

    def project_features(sample: Sample) -> TeacherFeatures:
        boxes, features = extract_features(sample)
        in_image = (boxes[:, 2:] > boxes[:, :2]).all(1)  # the other cells cover padding
        return TeacherFeatures(boxes[in_image], (features @ axes - mean).half()[in_image])

    pca_samples = random.Random(0).sample(samples, min(len(samples), MAX_PCA_IMAGES))
    thread_count = torch.get_num_threads()
    limit_threads = partial(torch.set_num_threads, max(1, thread_count // engine.slot_count))
    with ThreadPoolExecutor(engine.slot_count, initializer=limit_threads) as pool:
        pca_input = torch.cat([features for _, features in pool.map(extract_features, pca_samples)])
        by_layer = pca_input.split(_get_feature_channels(teacher.config), 1)
        axes = torch.block_diag(*map(_compute_principal_axes, by_layer))
        mean = pca_input.mean(0) @ axes
        results = pool.map(project_features, samples)
        teacher_features = list(
            context.create_progress_bar(results, desc="Teacher", total=len(samples), unit="image")
        )
    torch.set_num_threads(thread_count)
    return teacher_features


def _compute_principal_axes(features: Tensor) -> Tensor:
    """Return axes (channels, COMPONENT_COUNT), scaled to give a mean component variance of 1."""
    variances, axes = torch.linalg.eigh(features.T.cov())
    scaled: Tensor = axes[:, -COMPONENT_COUNT:] * variances[-COMPONENT_COUNT:].mean().rsqrt()
    return scaled


def pool_features_to_grid(
    boxes: NDArray[np.float32], features: Tensor, input_size: Size, stride: int
) -> Tensor:
    """Average `features` (K, C), weighted by area, into the cells of the centers of `boxes` (K, 4).

    Returns:
        A (cells, C) tensor for the grid of `input_size` and `stride`. Empty cells are zero.
    """
    column_count, row_count = (side // stride for side in input_size)
    x, y = torch.from_numpy((boxes[:, :2] + boxes[:, 2:]) / (2 * stride)).long().T
    areas = torch.from_numpy((boxes[:, 2:] - boxes[:, :2]).prod(1, keepdims=True))
    indices, cell_count = y * column_count + x, row_count * column_count
    sums = torch.zeros(cell_count, features.shape[1]).index_add_(0, indices, features * areas)
    return sums / torch.zeros(cell_count, 1).index_add_(0, indices, areas).clamp(min=1)


class FeatureDistillationLoss(nn.Module):
    """The mean squared error between teacher features and linear projections of the student's.

    The projections are not part of the model, so each process trains its own.
    """

    def __init__(self, student: nn.Module, student_config: ModelConfig) -> None:
        super().__init__()
        self._layer_outputs = _register_feature_hooks(student)
        self.projections = nn.ModuleList(
            nn.Conv2d(in_channels, COMPONENT_COUNT, 1)
            for in_channels in _get_feature_channels(student_config)
        )
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, teacher_features: Tensor) -> Tensor:
        """Compare `teacher_features` (N, cells, components) with the student's last forward pass.

        Cells whose teacher features are all zero are ignored.
        """
        pairs = zip(self.projections, FEATURE_LAYERS, strict=True)
        student_features = _concatenate_feature_maps(
            [projection(self._layer_outputs[layer].float()) for projection, layer in pairs]
        )
        errors = (student_features - teacher_features).square().mean(2)
        return LOSS_WEIGHT * (errors * teacher_features.any(2)).mean()


def _concatenate_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    """Resize maps (N, C, H, W) to the last one's grid, and return (N, cells, sum of C)."""
    size = feature_maps[-1].shape[2:]
    resized = [functional.interpolate(x, size, mode="bilinear") for x in feature_maps[:-1]]
    return torch.cat([*resized, feature_maps[-1]], 1).flatten(2).transpose(1, 2)


def _get_feature_channels(config: ModelConfig) -> list[int]:
    """Return the channel count of each of `FEATURE_LAYERS`."""
    variant = VARIANTS[config.network]
    return [variant.backbone_channels, variant.head_channels]


def _register_feature_hooks(network: nn.Module) -> dict[str, Tensor]:
    """Return a dictionary that receives the output of each of `FEATURE_LAYERS` in every pass."""
    layer_outputs: dict[str, Tensor] = {}

    def store_output(layer: str, _: nn.Module, inputs: object, output: Tensor) -> None:
        layer_outputs[layer] = output

    for layer in FEATURE_LAYERS:
        network.get_submodule(layer).register_forward_hook(partial(store_output, layer))
    return layer_outputs
