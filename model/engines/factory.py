"""Engine selection and creation.

Torch and OpenVINO are imported on demand: a CPU with a warm cache needs no torch, and a GPU needs
no OpenVINO.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from model.cache import DiskCache, get_cache_directory
from model.cpu import get_available_cpu_count
from model.detector import Detector
from model.engines import Engine
from model.engines.devices import check_gpu_support
from model.engines.verification import LazilyVerifiedEngine, compute_references, verify_engine
from model.errors import YolodError
from model.model_file import read_model_file

if TYPE_CHECKING:
    from model.checkpoint import Checkpoint
    from model.engines.eager import ModuleFactory

# Each engine's precisions, in order of preference.
PRECISIONS = {
    "cuda": ("float16", "float32"),
    "openvino": ("int8", "float32"),
    "eager": ("float32",),
}
DEFAULT_CPU_MAX_BATCH = 1
DEFAULT_CUDA_MAX_BATCH = 32


def load_detector(
    name_or_path: str,
    device: str,
    *,
    core_count: int,
    eager: bool = False,
    precision: str = "auto",
    max_batch: int | None = None,
    warm_up: bool = True,
    decoder: str = "auto",
) -> Detector:
    """Load a model and create its engine, from the cache of converted models on a CPU.

    Args:
        name_or_path: A bundled model's name, or a model file's path.
        device, core_count, eager, precision, max_batch: As for `create_engine`.
        warm_up: Compile and verify every input shape now. Otherwise the OpenVINO engine does so on
            each shape's first use, and its `run` raises YolodError if verification fails.
        decoder: Where baseline JPEGs are decoded: "auto", "cpu" or "gpu".

    Raises:
        YolodError: The model file is invalid, `decoder` is "gpu" and unusable, or as for
            `create_engine`.
    """
    model_file = read_model_file(name_or_path)
    name = _select_engine_name(device, eager)
    if decoder == "gpu" and name != "cuda":
        raise YolodError(
            f"--decoder gpu requires the cuda engine on a GPU, not the {name} engine on {device}"
        )
    engine: Engine
    if name == "openvino":
        from model.engines.openvino import OpenVinoEngine
        from model.engines.openvino_cache import load_converted_model

        precision = _resolve_precision("openvino", precision, model_file.is_calibrated)
        cache = DiskCache(get_cache_directory())
        model, references = load_converted_model(model_file, precision, core_count, cache)
        engine = OpenVinoEngine(model, core_count, max_batch or DEFAULT_CPU_MAX_BATCH)
        if warm_up:
            verify_engine(engine, references)
        else:
            engine = LazilyVerifiedEngine(engine, references)
    else:
        from model.checkpoint import Checkpoint

        engine = create_engine(
            Checkpoint.from_model_file(model_file),
            device,
            core_count=core_count,
            eager=eager,
            precision=precision,
            max_batch=max_batch,
        )
    if name == "cuda":
        from model.engines.cuda import CudaDetector, CudaEngine
        from model.engines.cuda_selection import select_decoder

        assert isinstance(engine, CudaEngine)
        with _translate_out_of_memory(device, engine.max_batch):
            decoder = select_decoder(engine, model_file.config, decoder, core_count)
        return CudaDetector(model_file.config, model_file.sha256, engine, decoder)
    return Detector(model_file.config, model_file.sha256, engine)


def create_engine(
    checkpoint: Checkpoint,
    device: str,
    *,
    core_count: int,
    eager: bool = False,
    precision: str = "auto",
    max_batch: int | None = None,
) -> Engine:
    """Create an engine that is compiled and verified at every input shape, without the cache.

    Args:
        checkpoint: The model to run.
        device: "cpu" or "cuda:N".
        core_count: The number of CPU cores to use. It also becomes torch's thread count.
        eager: Use the reference engine, instead of OpenVINO or CUDA graphs.
        precision: One of the engine's PRECISIONS, or "auto" for the first that the model supports.
        max_batch: The largest batch, or None for the device's default.

    Raises:
        YolodError: The precision or the GPU is unsupported, GPU memory is exhausted, or
            verification fails.
    """
    import torch

    from model.engines.cuda_selection import create_cuda_engine
    from model.engines.eager import EagerEngine

    name = _select_engine_name(device, eager)
    precision = _resolve_precision(name, precision, bool(checkpoint.activation_ranges))
    torch.set_num_threads(core_count)
    max_batch = max_batch or (DEFAULT_CPU_MAX_BATCH if device == "cpu" else DEFAULT_CUDA_MAX_BATCH)
    if device != "cpu":
        check_gpu_support(device)
        if precision == "float32":  # by default, cuDNN rounds float32 to TF32's 10-bit mantissa
            torch.backends.cudnn.allow_tf32 = False
    engine: Engine
    with _translate_out_of_memory(device, max_batch):
        if name == "cuda":
            return create_cuda_engine(checkpoint, device, precision, max_batch)
        if name == "eager":
            engine = EagerEngine(checkpoint, device, max_batch)
        else:
            from model.engines.openvino import OpenVinoEngine
            from model.engines.openvino_conversion import convert_checkpoint

            engine = OpenVinoEngine(
                convert_checkpoint(checkpoint, precision), core_count, max_batch
            )
    verify_engine(engine, compute_references(checkpoint))
    return engine


def create_feature_engine(
    checkpoint: Checkpoint,
    device: str,
    module_factory: ModuleFactory,
    *,
    core_count: int,
    max_batch: int,
) -> Engine:
    """Create an unverified engine for `module_factory(checkpoint)`, which may output features.

    A calibrated model on a CPU runs in OpenVINO int8, and any other in eager float32. The other
    parameters are as for `create_engine`.
    """
    if device != "cpu" or not checkpoint.activation_ranges:
        from model.engines.eager import EagerEngine

        return EagerEngine(checkpoint, device, max_batch, module_factory)
    from model.engines.openvino import OpenVinoEngine
    from model.engines.openvino_conversion import convert_checkpoint

    model = convert_checkpoint(checkpoint, "int8", module_factory)
    return OpenVinoEngine(model, core_count, max_batch)


def try_calibrate_int8(
    checkpoint: Checkpoint, image_paths: Sequence[Path]
) -> tuple[Checkpoint, str]:
    """Calibrate `checkpoint` on `image_paths`, unless its int8 engine would fail verification.

    Returns:
        The calibrated or the unchanged checkpoint, and a message that tells the user which.
    """
    from model.engines.quantization import calibrate_model

    calibrated = calibrate_model(checkpoint, image_paths)
    print("Compiling and verifying the int8 engine", file=sys.stderr)
    try:
        create_engine(calibrated, "cpu", core_count=get_available_cpu_count())
    except YolodError:
        return checkpoint, "The int8 quantization error is too large, so a CPU will use float32"
    return calibrated, "Calibrated for int8"


@contextmanager
def _translate_out_of_memory(device: str, max_batch: int) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise YolodError(
            f"CUDA out of memory on {device} while creating the engine with max_batch={max_batch}; "
            "reduce --max-batch"
        ) from error


def _select_engine_name(device: str, eager: bool) -> str:
    if eager:
        return "eager"
    return "openvino" if device == "cpu" else "cuda"


def _resolve_precision(engine_name: str, requested: str, is_calibrated: bool) -> str:
    supported = [name for name in PRECISIONS[engine_name] if name != "int8" or is_calibrated]
    if requested == "auto":
        return supported[0]
    if requested not in supported:
        raise YolodError(
            f"the {engine_name} engine runs this model in {' or '.join(supported)}, "
            f"not in {requested}"
        )
    return requested
