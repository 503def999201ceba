"""yolod's default network for GPU baselines: eager torch in float16, with batch norm folded."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.baselines.models import BaselineConfig, JsonDetections, format_detections
from model import checkpoint
from model.engines.cuda import build_inference_module
from model.processing.preprocessing import (
    ImageGeometry,
    PreprocessedImage,
    compute_geometry,
    preprocess_image,
)
from model.types import PostprocessParams


class BatchedNetwork:
    """Runs one batch per input shape, padded to a power of two so that warm-up covers all sizes."""

    def __init__(self, config: BaselineConfig) -> None:
        model_checkpoint = checkpoint.load("resnet18")
        self.config, self._device = model_checkpoint.config, config.device
        precision = "float32" if config.device == "cpu" else "float16"  # a CPU is for rehearsal
        self._module = build_inference_module(model_checkpoint, config.device, precision)
        for width, height in self.config.shapes:  # cuDNN builds its plans per input size
            for exponent in range((config.max_batch - 1).bit_length() + 1):
                image = torch.zeros(height, width, 3, dtype=torch.uint8)
                self._run_batch([image] * 2**exponent).cpu()

    def detect(
        self, images: Sequence[Tensor], geometries: Sequence[ImageGeometry]
    ) -> list[JsonDetections]:
        """Return the detections of each uint8 (input_height, input_width, 3) tensor in `images`."""
        groups = defaultdict(list)
        for index, geometry in enumerate(geometries):
            groups[geometry.input_shape].append(index)
        outputs = [self._run_batch([images[i] for i in indices]) for indices in groups.values()]
        results, threshold = {}, PostprocessParams().confidence
        for indices, output in zip(groups.values(), outputs, strict=True):
            for index, rows in zip(indices, output.cpu().numpy(), strict=True):
                candidates = rows[rows[:, 4:].max(1) >= threshold]
                results[index] = format_detections(
                    candidates, geometries[index], self.config.classes
                )
        return [results[index] for index in range(len(images))]

    @torch.inference_mode()
    def _run_batch(self, images: Sequence[Tensor]) -> Tensor:
        padded_size = 2 ** (len(images) - 1).bit_length()
        batch = torch.zeros(padded_size, *images[0].shape, dtype=torch.uint8, device=self._device)
        batch[: len(images)].copy_(torch.stack(list(images)), non_blocking=True)
        candidates: Tensor = self._module(batch)
        return candidates[: len(images)]


class CpuDecodingModel:
    """Uses yolod's own CPU preprocessing, which decodes large JPEGs at reduced scale."""

    def __init__(self, config: BaselineConfig) -> None:
        self._network = BatchedNetwork(config)

    def preprocess(self, data: bytes) -> PreprocessedImage:
        return preprocess_image(data, self._network.config)

    def detect(self, images: Sequence[PreprocessedImage]) -> list[JsonDetections]:
        pixels = [torch.from_numpy(image.pixels) for image in images]
        return self._network.detect(pixels, [image.geometry for image in images])


class GpuDecodingModel:
    """Decodes each batch with one TorchCodec call, and resizes it on the device."""

    def __init__(self, config: BaselineConfig) -> None:
        from torchcodec.decoders import decode_jpeg  # type: ignore[attr-defined]

        self._network, self._device = BatchedNetwork(config), config.device
        self._decode_jpeg = decode_jpeg
        self._padding = torch.tensor(self._network.config.padding).to(self._device, torch.uint8)

    def preprocess(self, data: bytes) -> bytes:
        return data

    def detect(self, images: Sequence[bytes]) -> list[JsonDetections]:
        decoded = self._decode_jpeg(list(images), device=self._device)
        sizes = [(image.shape[2], image.shape[1]) for image in decoded]
        geometries = [compute_geometry(size, self._network.config) for size in sizes]
        pixels = list(map(self._resize_and_pad, decoded, geometries, strict=True))
        return self._network.detect(pixels, geometries)

    def _resize_and_pad(self, image: Tensor, geometry: ImageGeometry) -> Tensor:
        (width, height), (left, top) = geometry.resized_size, geometry.offset
        resized = interpolate(image[None].float(), (height, width), mode="bilinear", antialias=True)
        pixels = self._padding.expand(*geometry.input_shape[::-1], 3).contiguous()
        pixels[top : top + height, left : left + width] = resized[0].permute(1, 2, 0)
        return pixels
