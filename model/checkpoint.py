"""A model as torch tensors, and its conversion to and from a model file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from model import hub, networks
from model.config import ModelConfig
from model.errors import YolodError
from model.files import write_atomically
from model.model_file import (
    ACTIVATION_RANGE_PREFIX,
    WEIGHT_PREFIX,
    ModelFile,
    build_metadata,
    read_model_file,
)
from model.networks.base import Network
from model.types import Size


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, state dict and int8 calibration.

    `activation_ranges` maps each block's name to the (minimum, maximum) of its output. It is empty
    if the model is not calibrated.
    """

    config: ModelConfig
    weights: dict[str, Tensor]
    activation_ranges: dict[str, Tensor]

    @classmethod
    def from_model_file(cls, model_file: ModelFile) -> Self:
        """Wrap the tensors of `model_file`, and add those of the hub backbone that it names.

        Raises:
            YolodError: The backbone is unknown, unavailable or corrupt.
        """

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {
                key.removeprefix(prefix): torch.from_numpy(array)
                for key, array in model_file.tensors.items()
                if key.startswith(prefix)
            }

        weights = select_tensors(WEIGHT_PREFIX)
        if model_file.config.backbone:
            weights |= hub.load_backbone_weights(model_file.config.backbone)
        return cls(model_file.config, weights, select_tensors(ACTIVATION_RANGE_PREFIX))

    def build_network(self) -> Network:
        """Build a float32 network in inference mode, with its own copy of the weights.

        Raises:
            YolodError: The network is unknown, or the weights do not match it.
        """
        network = networks.build_network(self.config)
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise YolodError(f"the weights do not match {self.config.network}: {detail}") from error
        return network.eval().requires_grad_(False)

    def with_shapes(self, shapes: Sequence[Size]) -> Self:
        """Return a copy whose input shapes are `shapes`, each (width, height)."""
        return replace(self, config=self.config.model_copy(update={"shapes": tuple(shapes)}))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by their keys in the model file, which omits a hub backbone."""
        weights = {
            WEIGHT_PREFIX + name: tensor
            for name, tensor in self.weights.items()
            if not (self.config.backbone and name.startswith(hub.BACKBONE_PREFIX))
        }
        return weights | {
            ACTIVATION_RANGE_PREFIX + name: tensor
            for name, tensor in self.activation_ranges.items()
        }

    def build_metadata(self) -> dict[str, str]:
        """Build the metadata of the model file, in the current format."""
        arrays = {key: tensor.numpy() for key, tensor in self.get_stored_tensors().items()}
        return build_metadata(self.config, arrays)

    def compute_sha256(self) -> str:
        """Compute the model file's `sha256` field, which covers the config and the tensors."""
        return self.build_metadata()["sha256"]


def convert_to_storage_dtype(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the state dict `state` to the CPU, with its kernels in float16.

    Vectors keep their dtype, because batch norm statistics exceed the range of float16.
    """
    return {
        name: t.to("cpu", torch.float16 if t.ndim > 1 else t.dtype, copy=True).contiguous()
        for name, t in state.items()
    }


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path` atomically. Raises OutputError if that fails."""
    data = safetensors.torch.save(checkpoint.get_stored_tensors(), checkpoint.build_metadata())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def load(name_or_path: str | Path) -> Checkpoint:
    """Load a bundled model by name, or a model file by path.

    Raises:
        YolodError: The file or its hub backbone is missing or invalid.
    """
    return Checkpoint.from_model_file(read_model_file(name_or_path))
