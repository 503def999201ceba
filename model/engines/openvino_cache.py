"""The cache of converted models and their reference outputs, which spares start-up from torch.

On a miss, this module runs as a child process, so that the caller never holds torch's memory.
"""

import hashlib
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from model.cache import DiskCache
from model.engines.openvino import ConvertedModel
from model.engines.verification import Reference, compute_references
from model.errors import YolodError
from model.model_file import ModelFile, read_model_file

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The code, data and libraries that determine an entry. It stores its own input pixels, so the
# versions of the image libraries are irrelevant.
SOURCE_PATTERNS = ("*.py", "*.jpg", "engines/*.py", "networks/*.py", "processing/*.py")
LIBRARIES = ("numpy", "openvino", "torch")
YOLOD_ERROR_EXIT_CODE = 3  # the child's output is an error message


def load_converted_model(
    model_file: ModelFile, precision: str, core_count: int, cache: DiskCache
) -> tuple[ConvertedModel, list[Reference]]:
    """Return `model_file` converted to `precision`, and a reference for each input shape.

    If `cache` has no valid entry, convert the model on `core_count` cores and store the result.

    Raises:
        YolodError: The model or its backbone is invalid, or the conversion process failed.
    """
    key = compute_cache_key(model_file, precision)
    entry = cache.read_entry(key)
    if entry is None:
        entry = _run_conversion_process(model_file, precision, core_count)
        cache.write_entry(key, entry)
    arrays, shapes = safetensors.numpy.load(entry), model_file.config.shapes
    xml, weights = arrays["xml"].tobytes(), arrays["weights"].tobytes()
    model = ConvertedModel(xml, weights, precision, shapes, arrays["parameter_count"].item())
    references = [
        Reference(arrays[f"pixels/{index}"], arrays[f"candidates/{index}"])
        for index in range(len(shapes))
    ]
    return model, references


def compute_cache_key(
    model_file: ModelFile, precision: str, package_directory: Path = PACKAGE_DIRECTORY
) -> str:
    """Hash `model_file`'s contents, `precision`, library versions and the converting source code.

    The location of `package_directory` and of the model file has no effect, nor have their mtimes.
    """
    parts = [model_file.sha256, precision]
    parts += map(importlib.metadata.version, LIBRARIES)
    parts += [
        hashlib.sha256(path.read_bytes()).hexdigest()
        for pattern in SOURCE_PATTERNS
        for path in sorted(package_directory.glob(pattern))
    ]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _run_conversion_process(model_file: ModelFile, precision: str, core_count: int) -> bytes:
    arguments = [str(model_file.path.absolute()), model_file.sha256, precision]
    process = subprocess.run(
        # -P and PYTHONPATH select this package, even if the working directory has a `model`.
        [sys.executable, "-P", "-m", __name__, *arguments, str(core_count)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C interrupts only the caller, which then kills the child
    )
    if process.returncode == YOLOD_ERROR_EXIT_CODE:
        raise YolodError(os.fsdecode(process.stdout))
    if process.returncode:
        raise YolodError(
            f"the process that converts {model_file.path} to OpenVINO failed "
            f"with exit code {process.returncode}"
        )
    return process.stdout


def _build_entry(path: str, sha256: str, precision: str, core_count: int) -> bytes:
    import torch

    from model.checkpoint import Checkpoint
    from model.engines.openvino_conversion import convert_checkpoint

    model_file = read_model_file(Path(path))
    if model_file.sha256 != sha256:
        raise YolodError(f"{path} changed while it was being loaded; try again")
    torch.set_num_threads(core_count)
    checkpoint = Checkpoint.from_model_file(model_file)
    model = convert_checkpoint(checkpoint, precision)
    arrays = {
        "xml": np.frombuffer(model.xml, np.uint8),
        "weights": np.frombuffer(model.weights, np.uint8),
        "parameter_count": np.array([model.parameter_count]),
    }
    for index, reference in enumerate(compute_references(checkpoint)):
        arrays[f"pixels/{index}"] = reference.pixels
        arrays[f"candidates/{index}"] = np.ascontiguousarray(reference.candidates)
    return safetensors.numpy.save(arrays)


def _write_entry_to_stdout() -> None:
    path, sha256, precision, core_count = sys.argv[1:]
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries must not print into the entry
        try:
            entry = _build_entry(path, sha256, precision, int(core_count))
        except YolodError as error:
            output.write(os.fsencode(str(error)))
            sys.exit(YOLOD_ERROR_EXIT_CODE)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently if the parent was killed
        output.write(entry)


if __name__ == "__main__":
    _write_entry_to_stdout()
