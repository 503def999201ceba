"""Inputs, assertions and a fake CUDA stream for engine tests."""

import io
from contextlib import nullcontext

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from model.engines.cuda_fusion import FusedKernels
from model.engines.verification import compute_score_error
from model.processing.orientation import transpose_size
from model.processing.preprocessing import EncodedJpeg, compute_geometry, preprocess_image
from tests.support.images import ASTRONAUT_JPEG, CAT_JPEG


def make_distinct_images(checkpoint, shape, count):
    """Return `count` different preprocessed images of `shape` (width, height)."""
    config = checkpoint.with_shapes([shape]).config
    images = [preprocess_image(image, config).pixels for image in (ASTRONAUT_JPEG, CAT_JPEG)]
    return [np.roll(images[n % 2], 8 * (n // 2), axis=1) for n in range(count)]


def assert_candidates_close(candidates, expected, *, scores, pixels):
    """Scores must be within `scores` after NMS, and confident boxes within 5 * `pixels`."""
    assert max(map(compute_score_error, candidates, expected, strict=True)) < scores
    is_confident = expected[..., 4:].max(-1) > 0.25  # the boxes that a client would get
    assert (np.abs(candidates - expected)[is_confident][:, :4] < 5 * pixels).all()


def wrap_jpeg(data, config, orientation=1):
    """Return `data` as an `EncodedJpeg`, reading only its size."""
    size = transpose_size(Image.open(io.BytesIO(data)).size, orientation)
    array = np.frombuffer(data, np.uint8).copy()
    return EncodedJpeg(array, orientation, compute_geometry(size, config))


CPU_KERNELS = FusedKernels(
    lambda *arguments: functional.conv2d(*arguments).relu(),
    lambda x, weight, z, alpha, *rest: (functional.conv2d(x, weight, *rest) + alpha * z).relu(),
)


class FakeGraphStream:
    """Emulates a CUDA stream on the CPU: the decoder's outputs reuse the last freed blocks."""

    activate = staticmethod(nullcontext)

    def __init__(self, device):
        self.device, self.blocks = device, []

    def synchronize(self, *, spin=False):
        pass

    def capture_graph(self, function):
        return function

    def allocate_filled(self, byte_counts, value):
        self.blocks = [value.repeat(count) for count in byte_counts]
        return self.blocks

    def decode_jpegs(self, files):
        images = [self.decode_jpeg(file.numpy().tobytes()) for file in files]
        blocks, self.blocks = self.blocks, []
        if [len(block) for block in blocks] != [image.numel() for image in images]:
            return images
        return [
            self.write_output(block.view(image.shape), image)
            for block, image in zip(blocks, images, strict=True)
        ]

    def write_output(self, output, image):
        return output.copy_(image)

    def decode_jpeg(self, data):
        try:
            return torch.from_numpy(np.array(Image.open(io.BytesIO(data)))).permute(2, 0, 1)
        except OSError as error:
            raise RuntimeError(error) from error
