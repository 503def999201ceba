"""Pretrained backbones from the Hugging Face hub, each pinned to one file by its hash."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from model.errors import YolodError


@dataclass(frozen=True)
class BackboneSource:
    """The location and hash of a backbone's model.safetensors."""

    repository: str
    revision: str
    sha256: str
    prefix: str = ""  # of the backbone's tensors in the file


# Model files refer to these names, so never change or remove an entry.
SOURCES = {
    "resnet18-imagenet": BackboneSource(
        "timm/resnet18.tv_in1k",
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    ),
    "resnet50-coco": BackboneSource(
        "facebook/detr-resnet-50",
        "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
        "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        "model.backbone.conv_encoder.model.",
    ),
}
BACKBONE_PREFIX = "backbone."
# From torchvision's parameter names to yolod's.
KEY_REPLACEMENTS = (
    (r"^conv1", "0.0.conv"),
    (r"^bn1", "0.0.norm"),
    (r"^layer", ""),
    (r"(conv|bn)1", r"first.\1"),
    (r"(conv|bn)2", r"second.\1"),
    (r"(conv|bn)3", r"third.\1"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"\.bn\.", ".norm."),
)


def load_backbone_weights(name: str) -> dict[str, Tensor]:
    """Return the state dict of the backbone `name`. A cached file needs no network connection.

    Raises:
        YolodError: `name` is not in SOURCES, or its file is unavailable or corrupt.
    """
    if name not in SOURCES:
        raise YolodError(f"the model needs the unknown backbone {name!r}; upgrade yolod")
    source, weights = SOURCES[name], {}
    for key, tensor in load(_download_and_verify(source)).items():
        if key.startswith(source.prefix) and not re.search(r"^fc\.|num_batches_tracked", key):
            key = key.removeprefix(source.prefix)
            for pattern, replacement in KEY_REPLACEMENTS:
                key = re.sub(pattern, replacement, key)
            weights[BACKBONE_PREFIX + key] = tensor
    return weights


def _download_and_verify(source: BackboneSource) -> bytes:
    from huggingface_hub import hf_hub_download  # slow to import, and most models never need it

    try:
        path = hf_hub_download(source.repository, "model.safetensors", revision=source.revision)
    except Exception as error:  # the hub's and its HTTP client's errors have no common base class
        cause = str(error).partition("\n")[0]
        raise YolodError(
            f"the backbone {source.repository} is not cached, and could not be downloaded from "
            "huggingface.co. Run this once with network access and a writable HF_HOME, and keep "
            f"or copy that directory; for an image, build with --build-arg MODEL=resnet50 ({cause})"
        ) from error
    data = Path(path).read_bytes()
    if hashlib.sha256(data).hexdigest() != source.sha256:
        raise YolodError(f"{Path(path).resolve()} does not match its hash; delete it and try again")
    return data
