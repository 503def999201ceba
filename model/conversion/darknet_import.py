"""Conversion of a Darknet model (.cfg, .weights and class names) to a checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from model import darknet_layers
from model.checkpoint import Checkpoint
from model.class_names import read_class_names
from model.config import Resize
from model.conversion.darknet_cfg import parse_cfg
from model.errors import LayerError, YolodError, add_path_to_errors
from model.networks.blocks import ConvBlock
from model.networks.darknet import Darknet
from model.networks.darknet_configs import build_darknet_config
from model.networks.darknet_modules import Dense, LocallyConnected


def read_darknet(
    name: str, cfg_path: Path, weights_path: Path, names_path: Path, resize: Resize | None = None
) -> tuple[Checkpoint, list[str]]:
    """Read a Darknet model.

    Args:
        name: The name of the resulting model.
        cfg_path: The .cfg file.
        weights_path: The .weights file.
        names_path: A file with one class name per line.
        resize: The resize mode. By default it follows `letter_box` in the .cfg file.

    Returns:
        The checkpoint, and one warning per option that is ignored.

    Raises:
        YolodError: A file is invalid or uses an unsupported feature, or the files do not match.
    """
    classes = read_class_names(names_path)
    with add_path_to_errors(cfg_path):
        cfg = parse_cfg(cfg_path.read_text("utf-8-sig", "replace"))
        try:
            network = Darknet(cfg.layers, cfg.input_size)
        except LayerError as error:
            raise ValueError(f"line {cfg.line_numbers[error.index]}: {error}") from None
    for layer in cfg.layers:
        if isinstance(layer, darknet_layers.Output) and layer.classes != len(classes):
            raise YolodError(
                f"{cfg_path} has classes={layer.classes}, but {names_path} has {len(classes)} names"
            )
    with add_path_to_errors(weights_path):
        _load_weights(network, weights_path.read_bytes())
    resize = resize or ("centred" if cfg.is_letterboxed else "stretch")
    config = build_darknet_config(name, "darknet", classes, cfg.layers, cfg.input_size, resize)
    warnings = [
        f"{key}={value} is ignored: NMS uses standard IoU" for key, value in cfg.nms_options.items()
    ]
    return Checkpoint(config, network.state_dict(), {}), warnings


def _load_weights(network: Darknet, data: bytes) -> None:
    major, minor, _ = np.frombuffer(data[:12].ljust(12, b"\0"), "<i4").tolist()
    is_transposed = major > 1000 or minor > 1000  # the oldest files transpose [connected] weights
    # Version 0.2 widened the header's count of training images from 4 bytes to 8.
    header_size = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
    tensors = [
        tensor for layer in network.layers for tensor in _iter_weight_tensors(layer, is_transposed)
    ]
    element_counts = [tensor.numel() for tensor in tensors]
    expected_size = header_size + 4 * sum(element_counts)
    if len(data) != expected_size:
        raise ValueError(f"the .cfg file requires {expected_size} bytes, got {len(data)}")
    values = torch.tensor(np.frombuffer(data, "<f4", offset=header_size))
    if not values.isfinite().all():
        raise ValueError("the weights contain NaN or infinity")
    for tensor, chunk in zip(tensors, values.split(element_counts), strict=True):
        tensor.detach().copy_(chunk.view(tensor.shape))


def _iter_weight_tensors(module: nn.Module, is_transposed: bool) -> Iterator[Tensor]:
    """Yield views of the tensors of `module`, in the order of the .weights file."""
    if isinstance(module, LocallyConnected):
        yield from (module.bias, module.weight)
    elif isinstance(module, ConvBlock):
        norm, weight = module.norm.state_dict(), module.conv.weight.detach()
        norm_tensors = [norm[key] for key in ("weight", "running_mean", "running_var") if norm]
        yield (norm or module.conv.state_dict())["bias"]
        if isinstance(module, Dense):
            yield from (weight.transpose(0, 1) if is_transposed else weight, *norm_tensors)
        else:
            yield from (*norm_tensors, weight)
