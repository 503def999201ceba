"""Batches of augmented images and targets, each determined by the seed and its `BatchKey`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from model.config import ModelConfig
from model.cpu import get_available_cpu_count
from model.datasets.samples import Sample
from model.errors import YolodError, add_path_to_errors
from model.processing.decoding import decode_image
from model.processing.preprocessing import choose_shape, limit_size, preprocess_image
from model.training.augment import Example, apply_mixup, apply_mosaic, augment_example
from model.training.config import TrainingConfig
from model.training.distillation import TeacherFeatures, pool_features_to_grid
from model.training.distributed import DistributedContext
from model.training.initialization import round_to_stride
from model.training.losses.targets import Targets
from model.types import Size

# Progressive resizing: early steps learn as much from smaller inputs. A GPU selects kernels for
# each new shape, so the scale increases only once.
INITIAL_SCALE, FULL_SCALE_START = 0.8, 0.4
MULTI_SCALE_RANGE = (0.75, 1.45)  # YOLOv2's 320 to 608, relative to 416
MOSAIC_PROBABILITY, MIXUP_PROBABILITY = 0.5, 0.25
MOSAIC_END = 0.9  # the progress at which mosaic and mixup stop
MAX_DATALOADER_WORKERS = 16


class BatchKey(NamedTuple):
    step: int
    progress: float  # the completed fraction of the run


class Batch(NamedTuple):
    pixels: Tensor  # (N, H, W, 3), uint8
    targets: Sequence[Targets]
    teacher_features: Tensor | None = None  # (N, cells, components)


class BatchDataset(Dataset[Batch | YolodError]):
    """Maps a `BatchKey` to this process's batch. Images are grouped by their serving shape.

    `teacher_features` is empty, or has one entry for each of `samples`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        model_config: ModelConfig,
        config: TrainingConfig,
        context: DistributedContext,
        teacher_features: Sequence[TeacherFeatures] = (),
    ) -> None:
        self._samples, self._model_config, self._config = samples, model_config, config
        self._context, self._teacher_features = context, teacher_features
        self._get_epoch_batches = lru_cache(1)(self._build_epoch_batches)
        shapes = model_config.shapes
        self._shape_indices = np.array(
            [shapes.index(choose_shape(sample.size, shapes)) for sample in samples]
        )
        self.steps_per_epoch = math.ceil(len(samples) / (config.batch_size * context.world_size))

    def iter_batches(self, keys: Iterable[BatchKey]) -> Iterator[Batch]:
        """Yield the batch for each of `keys`, prefetched by workers if there are enough cores.

        Raises:
            YolodError: An image cannot be read.
        """
        is_cuda = self._context.device.type == "cuda"
        core_count = get_available_cpu_count() // self._context.world_size
        spare_core_count = max(0, core_count - 1) if is_cuda else core_count // 8
        worker_count = min(MAX_DATALOADER_WORKERS, spare_core_count)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,  # shares teacher_features
            collate_fn=_identity_collate,
            pin_memory=is_cuda,
        )
        for batch in loader:
            if isinstance(batch, YolodError):
                raise batch
            yield batch

    def __getitem__(self, key: BatchKey) -> Batch | YolodError:
        try:
            return self._build_batch(*key)
        except YolodError as error:
            return error  # DataLoader would replace a raised error's message with a traceback

    def _build_batch(self, step: int, progress: float) -> Batch:
        rank, world_size = self._context.rank, self._context.world_size
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        indices = self._get_epoch_batches(epoch)[batch_index]
        indices = np.resize(indices, max(len(indices), 2 * world_size))  # batch norm needs two
        rng = np.random.default_rng([self._config.seed, epoch, batch_index + 1])
        input_size = self._select_input_size(indices, progress, rng)

        examples, features, feature_count = [], [], 0
        for index in indices[rank::world_size]:
            cells = np.empty((0, 5), np.float32)
            if self._teacher_features:
                teacher = self._teacher_features[index]
                feature_indices = feature_count + np.arange(len(teacher.boxes))
                cells = np.column_stack([teacher.boxes, feature_indices]).astype(np.float32)
                features.append(teacher.features)
                feature_count += len(teacher.boxes)
            examples.append(self._load_example(self._samples[index], input_size, cells))
        if self._config.augment:
            use_mosaic = self._config.mosaic and progress < MOSAIC_END
            rng = rng.spawn(world_size)[rank]
            examples = self._augment_batch(examples, input_size, rng, use_mosaic=use_mosaic)
        return Batch(
            torch.from_numpy(np.stack([example.pixels for example in examples])),
            [example.targets for example in examples],
            self._pool_features(examples, torch.cat(features), input_size) if features else None,
        )

    def _pool_features(
        self, examples: Sequence[Example], features: Tensor, input_size: Size
    ) -> Tensor:
        stride, grids = self._model_config.cell, []
        for example in examples:
            boxes, indices = example.teacher_cells[:, :4], example.teacher_cells[:, 4].astype(int)
            grids.append(pool_features_to_grid(boxes, features[indices], input_size, stride))
        return torch.stack(grids)

    def _build_epoch_batches(self, epoch: int) -> NDArray[np.intp]:
        """Return sample indices (steps_per_epoch, images), padded by repeating samples."""
        rng, sample_count = np.random.default_rng([self._config.seed, epoch]), len(self._samples)
        padded_count = math.ceil(sample_count / self.steps_per_epoch) * self.steps_per_epoch
        order = np.resize(rng.permutation(sample_count), padded_count)
        by_shape = order[np.argsort(self._shape_indices[order], kind="stable")]
        return rng.permutation(by_shape.reshape(self.steps_per_epoch, -1))

    def _select_input_size(
        self, indices: NDArray[np.intp], progress: float, rng: np.random.Generator
    ) -> Size:
        shapes, stride = self._model_config.shapes, self._model_config.cell
        width, height = shapes[np.bincount(self._shape_indices[indices]).argmax()]
        if self._config.multi_scale:
            scale = rng.uniform(*MULTI_SCALE_RANGE)
        elif self._config.augment and not self._config.fixed_size and progress < FULL_SCALE_START:
            scale = INITIAL_SCALE
        else:
            return width, height
        return round_to_stride(width * scale, stride), round_to_stride(height * scale, stride)

    def _load_example(
        self, sample: Sample, input_size: Size, teacher_cells: NDArray[np.float32]
    ) -> Example:
        """Decode the image, and map its targets and `teacher_cells` (in place) to its pixels."""
        class_ids = [self._model_config.classes.index(label) for label in sample.labels]
        targets = np.column_stack([sample.boxes, class_ids])[~sample.crowd].astype(np.float32)
        with add_path_to_errors(sample.image_path):
            data = sample.image_path.read_bytes()
            if self._config.augment:
                pixels, original_size = decode_image(data, partial(limit_size, 2 * max(input_size)))
                for boxes in (targets, teacher_cells):
                    boxes[:, :4] *= max(pixels.shape[:2]) / max(original_size)
            else:
                model_config = self._model_config.model_copy(update={"shapes": (input_size,)})
                preprocessed = preprocess_image(data, model_config)
                pixels = preprocessed.pixels
                for boxes in (targets, teacher_cells):
                    boxes[:, :4] = preprocessed.geometry.map_boxes_to_input(boxes[:, :4])
        return Example(pixels, targets, teacher_cells)

    def _augment_batch(
        self,
        examples: list[Example],
        input_size: Size,
        rng: np.random.Generator,
        *,
        use_mosaic: bool,
    ) -> list[Example]:
        """Mosaic and mixup sample from the same batch, so that each image is decoded once."""
        augmented = []
        for example in examples:
            if use_mosaic and rng.random() < MOSAIC_PROBABILITY:
                tiles = [example, *(examples[i] for i in rng.integers(len(examples), size=3))]
                augmented.append(apply_mosaic(tiles, input_size, self._model_config, rng))
            else:
                augmented.append(augment_example(example, input_size, self._model_config, rng))
        return [
            apply_mixup(example, augmented[index - 1])
            if use_mosaic and rng.random() < MIXUP_PROBABILITY
            else example
            for index, example in enumerate(augmented)
        ]


def _identity_collate(batch: object) -> object:
    return batch
