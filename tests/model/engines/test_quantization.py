import torch

from model.engines.quantization import Int8Conv, calibrate_model
from tests.support.images import CAT_JPEG


def test_calibration_covers_every_input_shape(resnet18_checkpoint, tmp_path):
    (image_path := tmp_path / "cat.jpg").write_bytes(CAT_JPEG)

    def compute_ranges(shapes):
        checkpoint = resnet18_checkpoint.with_shapes(shapes)
        return calibrate_model(checkpoint, [image_path]).activation_ranges

    shapes = [(192, 128), (128, 192)]
    combined_ranges = compute_ranges(shapes)
    for shape in shapes:
        for name, (minimum, maximum) in compute_ranges([shape]).items():
            assert combined_ranges[name][0] <= 0.9 * minimum + 1e-3 or minimum > 0
            assert combined_ranges[name][1] >= 0.9 * maximum


def test_weight_quantization_preserves_sum():
    conv = torch.nn.Conv2d(100, 1, 3, bias=False).requires_grad_(False)
    conv.weight.fill_(0.4)[0, 0, 0, 0] = 127  # rounding to nearest would zero all other weights
    assert Int8Conv(conv, 127)(torch.ones(1, 100, 3, 3)).item() == round(127 + 899 * 0.4)
