import pytest

from model.errors import YolodError
from model.training.splits import load_splits
from tests.support.images import CAT_JPEG, LABELED_IMAGES, write_voc
from tests.support.training import make_options


@pytest.mark.parametrize(("holdout", "expected_count"), [(0.5, 5), (0.4, 0)])
def test_load_splits_holds_out_at_least_five_images_or_none(tmp_path, holdout, expected_count):
    options = make_options(write_voc(tmp_path, LABELED_IMAGES * 5), holdout=holdout)
    training, validation = load_splits(options)
    paths = [sample.image_path for sample in training.samples + validation.samples]
    assert len(validation.samples) == expected_count
    assert len(paths) == len(set(paths)) == 10


def test_load_splits_rejects_a_class_that_is_only_in_validation(split_path, tmp_path):
    validation_path = write_voc(tmp_path, [(CAT_JPEG, [("dog", 1, 1, 9, 9)])])
    with pytest.raises(YolodError, match="only the validation images have the classes dog"):
        load_splits(make_options(split_path, val=validation_path))
