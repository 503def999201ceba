"""A network and its optimizer on one device, and the training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from model import networks
from model.allocator import disable_malloc_trimming
from model.config import ModelConfig
from model.errors import YolodError
from model.networks.blocks import fold_batch_norm
from model.training.config import TrainingConfig
from model.training.dataloader import Batch
from model.training.distillation import FeatureDistillationLoss
from model.training.distributed import DistributedContext
from model.training.losses import compute_detection_loss
from model.training.state import Weights

WEIGHT_DECAY = 0.05


class Trainer:
    """Trains the network of `model_config` from `weights` with AdamW, on `context.device`."""

    def __init__(
        self,
        model_config: ModelConfig,
        weights: Weights,
        config: TrainingConfig,
        context: DistributedContext,
    ) -> None:
        disable_malloc_trimming()
        self._context, self._config, device = context, config, context.device
        self._mean = torch.tensor(model_config.mean, device=device)
        self._std = torch.tensor(model_config.std, device=device)
        self._network = network = networks.build_network(model_config).train()
        network.load_state_dict(weights)

        # Frozen stages run with batch norm folded, so keep their unfolded weights for saving.
        frozen_stages = network.stages[: config.frozen_stage_count]
        self._frozen_modules = [name for stage in frozen_stages for name in stage]
        self._frozen_weights = {
            key: value for key, value in weights.items() if _is_within(key, self._frozen_modules)
        }
        for module in map(network.get_submodule, self._frozen_modules):
            fold_batch_norm(module)
            module.requires_grad_(False)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self._dtype = _select_training_dtype(device)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._forward = DistributedDataParallel(network) if context.world_size > 1 else network
        self._distillation_loss = (
            FeatureDistillationLoss(network, model_config) if config.teacher_sha256 else nn.Module()
        ).to(device)
        self._optimizer = torch.optim.AdamW(self._build_parameter_groups(), fused=True)

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        """Group by learning rate and weight decay. Biases and batch norm are not decayed."""
        backbone = [name for stage in self._network.stages for name in stage]
        trainable = [(name, p) for name, p in self._network.named_parameters() if p.requires_grad]
        trainable += self._distillation_loss.named_parameters()
        peak_rates = {True: self._config.backbone_learning_rate, False: self._config.learning_rate}
        return [
            {
                "params": [
                    parameter
                    for name, parameter in trainable
                    if _is_within(name, backbone) == in_backbone and (parameter.ndim > 1) == decays
                ],
                "peak_lr": peak_rate,
                "weight_decay": WEIGHT_DECAY if decays else 0.0,
            }
            for in_backbone, peak_rate in peak_rates.items()
            for decays in (True, False)
        ]

    def get_weights(self) -> Weights:
        """Return references to the model's tensors, with the keys of a model file."""
        return self._frozen_weights | {
            key: value
            for key, value in self._network.state_dict().items()
            if not _is_within(key, self._frozen_modules)
        }

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs besides the weights."""
        return {
            "optimizer": self._optimizer.state_dict(),
            "distillation_loss": self._distillation_loss.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        self._optimizer.load_state_dict(state["optimizer"])
        self._distillation_loss.load_state_dict(state["distillation_loss"])

    def train_step(self, batch: Batch, lr_factor: float) -> Tensor:
        """Take one optimizer step on `batch`, at `lr_factor` times the peak learning rates.

        Returns:
            The terms of `LOSS_NAMES`, averaged over processes: (3,), or (4,) with a teacher.

        Raises:
            YolodError: A loss term is not finite.
        """
        device = self._context.device
        inputs = (batch.pixels.to(device, non_blocking=True) - self._mean) / self._std
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            outputs = self._forward(inputs.permute(0, 3, 1, 2))
        losses = compute_detection_loss(
            self._network, outputs, batch.targets, classic=self._config.classic_loss
        )
        if batch.teacher_features is not None:
            teacher_features = batch.teacher_features.to(device, non_blocking=True)
            losses = torch.cat([losses, self._distillation_loss(teacher_features)[None]])
        self._optimizer.zero_grad()
        torch.autograd.backward(self._scaler.scale(losses.sum()))
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self._scaler.step(self._optimizer)
        self._scaler.update()
        # This copy is the step's only GPU synchronization.
        mean_losses = self._context.all_reduce_mean(losses.detach().clone()).cpu()
        if not mean_losses.isfinite().all():
            raise YolodError(
                f"the loss is not finite at --rate {self._config.learning_rate:g}; "
                "restart with a lower --rate"
            )
        return mean_losses


def _is_within(key: str, module_names: Sequence[str]) -> bool:
    return key.startswith(tuple(f"{name}." for name in module_names))


def _select_training_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
