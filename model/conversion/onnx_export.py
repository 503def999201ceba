"""Export to ONNX. The graph includes normalization and box decoding, but not NMS."""

import logging
import warnings
from pathlib import Path

import torch

from model.checkpoint import Checkpoint
from model.engines.eager import InferenceModule
from model.files import write_atomically
from model.networks.blocks import fold_batch_norm
from model.types import Size

OPSET = 18


def export_onnx(checkpoint: Checkpoint, shape: Size, path: Path) -> None:
    """Write `checkpoint` to `path` as an ONNX graph for inputs of `shape` (width, height).

    The graph maps uint8 `pixels` (batch, H, W, 3) to `candidates` (batch, K, 4 + class_count), with
    a dynamic batch size. The metadata key `yolod` holds the model's config as JSON.
    """
    module = InferenceModule(checkpoint)
    fold_batch_norm(module)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (torch.zeros(2, shape[1], shape[0], 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["candidates"],
            dynamic_shapes=[{0: "batch"}],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    config = checkpoint.with_shapes([shape]).config
    program.model.metadata_props["yolod"] = config.model_dump_json(
        exclude={"graph", "layers", "mean", "std"}
    )
    for node in program.model.graph:  # their stack traces contain the paths of this installation
        node.metadata_props.clear()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
