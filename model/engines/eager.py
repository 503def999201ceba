"""The reference engine: the unmodified network in eager float32 torch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from model.checkpoint import Checkpoint
from model.types import Candidates, ImageArray


class InferenceModule(nn.Module):
    """Normalization, the network of `checkpoint` in `dtype`, and box decoding, without NMS.

    Every engine runs this module. It maps uint8 pixels (batch, height, width, 3) to candidates
    (batch, candidate_count, 4 + class_count).
    """

    mean: Tensor
    std: Tensor

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network, self.dtype = checkpoint.build_network(), dtype
        self.register_buffer("mean", torch.tensor(checkpoint.config.mean).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(checkpoint.config.std).view(1, 3, 1, 1))
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        return self.network.decode(self.network(x.to(self.dtype)))


ModuleFactory = Callable[[Checkpoint], InferenceModule]


class EagerEngine:
    """Runs `module_factory(checkpoint)` on `device`, in batches of at most `max_batch`."""

    name, precision, slot_count = "eager", "float32", 1

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "cpu",
        max_batch: int = 1,
        module_factory: ModuleFactory = InferenceModule,
    ) -> None:
        self.device, self.max_batch = device, max_batch
        self.module = module_factory(checkpoint).to(device)

    def run(self, images: Sequence[ImageArray], *, low_latency: bool = False) -> Candidates:
        """See `Engine.run`."""
        with torch.inference_mode():
            candidates: Tensor = self.module(torch.from_numpy(np.stack(images)).to(self.device))
        return candidates.cpu().numpy()
