import numpy as np
import pytest
import torch
from PIL import Image

from model.training.dataloader import BatchDataset, BatchKey
from model.training.distillation import TeacherFeatures
from tests.support.images import encode_image, write_voc
from tests.support.training import SINGLE_PROCESS, make_plan


@pytest.mark.parametrize("flags", [{"mosaic": True}, {}, {"no_augment": True}])
def test_teacher_features_align_with_pixels_and_do_not_change_targets(tmp_path, flags):
    """Each image has random black and white squares, and its single feature is their color."""
    rng, images, teacher_features = np.random.default_rng(0), [], []
    top_left = np.mgrid[:24, :32][::-1].reshape(2, -1).T.astype(np.float32) * 16
    for _ in range(4):
        mask = (rng.random((3, 4)) < 0.5).repeat(8, 0).repeat(8, 1)
        image = Image.fromarray(mask.repeat(16, 0).repeat(16, 1)).convert("RGB")
        images.append((encode_image(image), [("cat", 100, 100, 400, 300)]))
        features = torch.from_numpy(mask.reshape(-1, 1) + 1).half()
        teacher_features.append(TeacherFeatures(np.hstack([top_left, top_left + 16]), features))
    plan = make_plan(write_voc(tmp_path, images), **flags)
    arguments = plan.training.samples, plan.model_config, plan.config, SINGLE_PROCESS
    dataset, baseline = BatchDataset(*arguments, teacher_features), BatchDataset(*arguments)
    for key in (BatchKey(step, 0.5) for step in range(4)):
        pixels, targets, features = dataset[key]
        brightness = pixels.float().view(4, 15, 16, 20, 16, 3).mean((2, 4, 5)).flatten()
        has_features = features.flatten() > 0
        assert has_features.sum() > 400
        assert np.corrcoef(brightness[has_features], features.flatten()[has_features])[0, 1] > 0.85
        assert [x.tolist() for x in targets] == [x.tolist() for x in baseline[key].targets]
