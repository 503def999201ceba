import pytest
from PIL import Image

from model.errors import YolodError
from model.networks.darknet_configs import DARKNET_NETWORKS
from tests.support.images import encode_image, write_voc
from tests.support.training import make_plan


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"freeze": 6}, "has 5 stages"),
        ({"network": "yolov1", "multi_scale": True}, "--multi-scale cannot change the input size"),
        ({"network": "yolov2", "loss": "classic"}, "requires yolov1-resnet18"),
        ({"network": "yolov2", "start": "resnet18"}, "but --network is yolov2"),
        ({"network": "yolov1-resnet18", "start": "coco"}, "coco is a yolov1-resnet50"),
        ({"widths": "8,8"}, "expected 8 values"),
        ({"widths": "8,8,8,8,8,8,8,600"}, "do not exceed the initial widths"),
        ({"network": "yolov2-tiny", "widths": "8"}, "--widths requires the network"),
        ({"mosaic": True, "no_augment": True}, "mutually exclusive"),
        ({"network": "yolov2-tiny", "teacher": "resnet18"}, "the student is a yolov2-tiny"),
    ],
)
def test_build_plan_rejects_conflicting_options(split_path, flags, expected_message):
    with pytest.raises(YolodError, match=expected_message):
        make_plan(split_path, **flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (2e-4, 4e-5, 3)),
        ({"teacher": "resnet18"}, (2e-4, 1e-4, 3)),
        ({"start": "imagenet"}, (1e-3, 2e-4, 3)),
        ({"start": "coco", "rate": 0.01}, (0.01, 0.002, 5)),
        ({"start": "random"}, (1e-3, 1e-3, 0)),
        ({"network": "yolov1"}, (5e-5, 5e-5, 0)),
    ],
)
def test_build_plan_resolves_learning_rates_and_frozen_stages(split_path, flags, expected):
    config = make_plan(split_path, **flags).config
    actual = config.learning_rate, config.backbone_learning_rate, config.frozen_stage_count
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("network", DARKNET_NETWORKS)
def test_build_plan_accepts_every_darknet_network(split_path, network):
    assert make_plan(split_path, network=network).model_config.network == network


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"start": "coco"}, "resnet50-coco"),
        ({"start": "coco", "freeze": 4}, None),
        ({"start": "imagenet", "freeze": 5}, None),
    ],
)
def test_build_plan_omits_only_a_hub_backbone_frozen_by_default(split_path, flags, expected):
    assert make_plan(split_path, **flags).model_config.backbone == expected


def test_build_plan_inherits_the_widths_of_a_pruned_model(split_path, resnet18_checkpoint):
    assert make_plan(split_path).model_config.inner == resnet18_checkpoint.config.inner != ()


@pytest.mark.parametrize(
    ("label", "box_side", "image_width", "flags", "expected"),
    [  # input width, learning rate, batch size, epochs
        ("platelet", 40, 640, {}, (432, 1e-3, 6, 600)),
        ("platelet", 100, 640, {}, (320, 1e-3, 6, 600)),
        ("platelet", 10, 320, {}, (320, 1e-3, 6, 600)),
        ("cat", 40, 640, {}, (320, 2e-4, 6, 100)),
        ("platelet", 40, 640, {"minutes": 5}, (432, 1e-3, 6, None)),
        (
            "platelet",
            40,
            640,
            {"size": 320, "rate": 0.1, "batch": 9, "epochs": 3},
            (320, 0.1, 9, 3),
        ),
    ],
)
def test_build_plan_derives_unset_options_from_the_data(
    tmp_path, label, box_side, image_width, flags, expected
):
    image = encode_image(Image.new("RGB", (image_width, image_width * 3 // 4)))
    path = write_voc(tmp_path, [(image, [(label, 1, 1, box_side, box_side)])])
    plan = make_plan(path, **flags)
    width, config = plan.model_config.shapes[0][0], plan.config
    assert (width, config.learning_rate, config.batch_size, config.epochs) == expected
