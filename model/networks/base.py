"""The interface between a network and the engines and trainer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from model.networks.box_decoders import BoxDecoder


class Network(nn.Module):
    """`forward` maps normalized pixels (N, 3, H, W) to one raw output per box decoder."""

    box_decoders: dict[str, BoxDecoder]  # keyed by the name of the module whose output is decoded
    stages: Sequence[Sequence[str]]  # backbone module names, grouped into the units of --freeze
    fixed_size: bool = False  # whether dense or locally connected layers fix the input size

    def decode(self, outputs: Sequence[Tensor]) -> Tensor:
        """Decode the `outputs` of `forward` to candidates (N, K, 4 + class_count).

        Each candidate is x1, y1, x2, y2 in input pixels, then one score per class.
        """
        # Decode in float32: float16 resolves coordinates to only a quarter of a pixel.
        pairs = zip(self.box_decoders.values(), outputs, strict=True)
        return torch.cat([decoder.decode(raw.float()) for decoder, raw in pairs], 1)
