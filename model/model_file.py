"""Reading and validating model files without torch. docs/models.md describes the format."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from model.config import ModelConfig
from model.errors import YolodError

FORMAT_VERSION = 4
LAST_TENSOR_HASH_VERSION = 3  # up to this format, the `sha256` field covers only tensor bytes
BUNDLED_MODEL_DIRECTORY = Path(__file__).with_name("weights")
WEIGHT_PREFIX, ACTIVATION_RANGE_PREFIX = "weights/", "int8/"


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file. `sha256` covers its metadata and tensors, in every format."""

    path: Path
    config: ModelConfig
    tensors: dict[str, NDArray[Any]]
    sha256: str

    @property
    def is_calibrated(self) -> bool:
        """Whether the file has the activation ranges that int8 inference needs."""
        return any(key.startswith(ACTIVATION_RANGE_PREFIX) for key in self.tensors)


def build_metadata(config: ModelConfig, tensors: Mapping[str, NDArray[Any]]) -> dict[str, str]:
    """Build the metadata of a model file that stores `config` and `tensors`."""
    metadata = {"yolod_format": str(FORMAT_VERSION), "spec": config.model_dump_json(by_alias=True)}
    model_sha256, _ = _compute_hashes(metadata, tensors)
    return metadata | {"sha256": model_sha256}


def read_model_file(name_or_path: str | Path) -> ModelFile:
    """Read a bundled model by name, or a model file by path.

    Raises:
        YolodError: The file is missing, corrupt, not a yolod model, or of a newer format.
    """
    bundled = {file.stem: file for file in sorted(BUNDLED_MODEL_DIRECTORY.glob("*.safetensors"))}
    path = bundled.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        raise YolodError(f"{path} is neither a file nor a bundled model ({', '.join(bundled)})")
    if path.suffix.lower() == ".onnx":
        command = ["yolod", "import", str(path), "--out", str(path.with_suffix(".safetensors"))]
        raise YolodError(f"{path} is an ONNX model; convert it first: {shlex.join(command)}")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            version = _parse_format_version(path, metadata.get("yolod_format"))
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not iterable)
    # A dtype that NumPy lacks raises AttributeError or TypeError.
    except (OSError, SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise YolodError(f"{path} cannot be read as a yolod model: {error}") from error
    for key, array in tensors.items():
        if array.dtype.isbuiltin != 1:  # NumPy knows bfloat16 once another library has added it
            raise YolodError(f"{path} cannot be read as a yolod model: {key!r} is {array.dtype}")
        if not key.startswith((WEIGHT_PREFIX, ACTIVATION_RANGE_PREFIX)):
            raise YolodError(f"{path} cannot be read as a yolod model: unknown tensor {key!r}")
    stored_sha256 = metadata.pop("sha256", None)
    model_sha256, tensor_sha256 = _compute_hashes(metadata, tensors)
    if stored_sha256 != (tensor_sha256 if version <= LAST_TENSOR_HASH_VERSION else model_sha256):
        raise YolodError(f"{path} is corrupt: its contents do not match their hash")
    return ModelFile(path, _parse_config(path, metadata.get("spec", "")), tensors, model_sha256)


def _compute_hashes(
    metadata: Mapping[str, str], tensors: Mapping[str, NDArray[Any]]
) -> tuple[str, str]:
    """Return the hash of `metadata` and `tensors` together, and that of the tensor bytes alone."""
    digest, layout = hashlib.sha256(), []
    for key, array in sorted(tensors.items()):
        digest.update(np.ascontiguousarray(array).data)
        layout.append((key, array.dtype.name, array.shape))
    tensor_sha256 = digest.hexdigest()
    manifest = json.dumps([metadata, layout, tensor_sha256], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(manifest.encode()).hexdigest(), tensor_sha256


def _parse_format_version(path: Path, version: str | None) -> int:
    if version is None:
        raise YolodError(f"{path} is a safetensors file, but not a yolod model")
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise YolodError(f"{path} is corrupt: yolod_format is {version[:80]!r}, expected a version")
    if int(version) > FORMAT_VERSION:
        raise YolodError(f"{path} has format {version}, from a newer yolod; upgrade to open it")
    return int(version)


def _parse_config(path: Path, spec: str) -> ModelConfig:
    try:
        return ModelConfig.model_validate_json(spec)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "spec"
        raise YolodError(f"{path} has an invalid {field}: {first['msg']}") from error
