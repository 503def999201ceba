"""Conversion of a checkpoint from torch to OpenVINO."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from torch import Tensor

from model.checkpoint import Checkpoint
from model.engines.eager import InferenceModule, ModuleFactory
from model.engines.openvino import ConvertedModel
from model.engines.quantization import insert_fake_quantizers
from model.files import create_memory_file
from model.networks.blocks import fold_batch_norm


# torch.export needs a fake kernel for FakeQuantize's operator, and torch has none.
@torch.library.register_fake("aten::fake_quantize_per_tensor_affine_cachemask", allow_override=True)  # type: ignore[untyped-decorator]
def _infer_fake_quantize_outputs(x: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def convert_checkpoint(
    checkpoint: Checkpoint, precision: str, module_factory: ModuleFactory = InferenceModule
) -> ConvertedModel:
    """Convert `module_factory(checkpoint)` to "int8" or "float32", as `precision` says.

    The input is uint8 (1, height, width, 3), with dynamic sides if the model has several shapes.
    """
    module = module_factory(checkpoint)
    fold_batch_norm(module)
    shapes = checkpoint.config.shapes
    width, height = shapes[0]
    noise = np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8)
    example_input = torch.from_numpy(noise)
    if precision == "int8":
        insert_fake_quantizers(module, checkpoint.activation_ranges, example_input)
    sides = [height, width] if len(shapes) == 1 else [-1, -1]
    graph = ov.convert_model(
        module, example_input=example_input, input=[([1, *sides, 3], ov.Type.u8)], dynamo=True
    )
    xml, weights = _serialize_graph(graph)
    parameter_count = sum(tensor.numel() for tensor in checkpoint.weights.values())
    return ConvertedModel(xml, weights, precision, shapes, parameter_count)


def _serialize_graph(graph: ov.Model) -> tuple[bytes, bytes]:
    """Return the XML and the weights of `graph`, which OpenVINO can write only to paths."""
    with ExitStack() as stack:
        xml_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.xml")
        weights_path = xml_path.with_suffix(".bin")
        if sys.platform == "linux":  # a container's temporary directory may hold only 64 MB
            descriptor = create_memory_file("weights")
            stack.callback(os.close, descriptor)
            weights_path.symlink_to(f"/proc/self/fd/{descriptor}")
        ov.save_model(graph, xml_path, compress_to_fp16=False)
        return xml_path.read_bytes(), weights_path.read_bytes()
