"""The training and validation splits of a run."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from model import datasets
from model.datasets import Dataset
from model.datasets.samples import Sample
from model.datasets.sources import has_splits, list_test_images
from model.errors import YolodError
from model.training.config import TrainingOptions

MIN_HOLDOUT_IMAGES, MAX_HOLDOUT_IMAGES = 5, 300


def load_splits(options: TrainingOptions) -> tuple[Dataset, Dataset]:
    """Return the training set and the validation set, which may be empty.

    Validation images come from `options.val`, else from the data's own split, else from
    `options.holdout`. Test images are removed from the training set. So are validation images,
    unless they include all of it.

    Raises:
        YolodError: A label is invalid, a split has no objects, a class is only in validation, or
            every training image is a test image.
    """
    training, validation = _load_datasets(options)
    test_paths = (
        image for path in options.data for image in list_test_images(path, options.images)
    )
    leaked_paths = _intersect_paths(training.samples, test_paths)
    training = _remove_images(training, leaked_paths, "test")
    if leaked_paths and not training.samples:
        raise YolodError("every training image is also in the `test` split; remove that split")
    training = _separate_validation(training, validation.samples, options)
    if not any(sample.labels for sample in training.samples):
        raise YolodError("no training image has a labeled object")

    validation = validation.match_classes(training.classes)
    labels = {label for sample in validation.samples for label in sample.labels}
    if (unknown := labels - set(training.classes)) and not options.classes:
        raise YolodError(
            f"only the validation images have the classes {', '.join(sorted(unknown))}; "
            "rename them with --class-map, or choose others with --classes"
        )
    samples = [sample.filter_classes(training.classes) for sample in validation.samples]
    if not samples:
        training, samples = _hold_out_images(training, options)
    if samples and not any(sample.evaluated_mask.any() for sample in samples):
        raise YolodError("no validation image has an object to evaluate; set --val or --holdout 0")
    return training, Dataset(samples, training.classes, validation.warnings)


def _load_datasets(options: TrainingOptions) -> tuple[Dataset, Dataset]:
    """Load both splits before raising for invalid labels, so that one run reports them all."""
    load_dataset = partial(
        datasets.load_dataset,
        names_path=options.names,
        image_directory=options.images,
        class_map=options.class_map,
        skip_invalid=True,
    )
    training = load_dataset(options.data, "train", selected_classes=options.classes)
    if options.val:
        validation = load_dataset([options.val], "val")
    else:
        paths = [path for path in options.data if has_splits(path, options.images)]
        validation = load_dataset(paths, "val")
    if not options.skip_invalid:
        datasets.raise_for_errors(training.errors + validation.errors)
    if not training.samples and not training.errors:
        raise YolodError(
            "the data has no `train` split; to train on another, pass its list or image directory"
        )
    if options.val and not validation.samples:
        raise YolodError(f"--val {options.val} has no validation images")
    return training, validation


def _intersect_paths(samples: Sequence[Sample], paths: Iterable[Path]) -> set[Path]:
    """Return the image paths of `samples` that are the same file as one of `paths`."""
    resolved_paths = {path.resolve() for path in paths}
    return {
        sample.image_path for sample in samples if sample.image_path.resolve() in resolved_paths
    }


def _remove_images(training: Dataset, paths: set[Path], split: str) -> Dataset:
    if not paths:
        return training
    samples = [sample for sample in training.samples if sample.image_path not in paths]
    warning = f"{len(paths)} images are also {split} images, and are not trained on: {min(paths)}"
    return replace(training, samples=samples, warnings=[*training.warnings, warning])


def _separate_validation(
    training: Dataset, validation_samples: Sequence[Sample], options: TrainingOptions
) -> Dataset:
    paths = _intersect_paths(training.samples, (sample.image_path for sample in validation_samples))
    if paths and options.images and options.val and options.val not in options.data:
        # Splits often reuse file names, so the validation labels may describe other images.
        raise YolodError(
            f"with --images, both the training data and --val name {min(paths)}; "
            "pass the directory that contains the directories of both splits"
        )
    if paths and all(sample.image_path in paths for sample in training.samples):
        warning = "every training image is also a validation image, so validation mAP is too high"
        return replace(training, warnings=[*training.warnings, warning])
    return _remove_images(training, paths, "validation")


def _hold_out_images(training: Dataset, options: TrainingOptions) -> tuple[Dataset, list[Sample]]:
    """Split off the fraction `options.holdout`. An image that is listed twice is on one side."""
    paths = [sample.image_path.resolve() for sample in training.samples]
    samples_by_path = dict(zip(paths, training.samples, strict=True))
    holdout_count = min(MAX_HOLDOUT_IMAGES, round(options.holdout * len(samples_by_path)))
    if holdout_count < MIN_HOLDOUT_IMAGES:
        return training, []
    held_out = set(random.Random(options.seed).sample(list(samples_by_path), holdout_count))
    remaining = [
        sample for path, sample in zip(paths, training.samples, strict=True) if path not in held_out
    ]
    samples = [sample for path, sample in samples_by_path.items() if path in held_out]
    return replace(training, samples=remaining), samples
