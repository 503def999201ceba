import shutil
from dataclasses import replace

import pytest

from model.cache import DiskCache
from model.engines.openvino_cache import PACKAGE_DIRECTORY, compute_cache_key, load_converted_model
from model.errors import YolodError
from model.model_file import read_model_file


@pytest.fixture(scope="module")
def model_file():
    return read_model_file("resnet18")


def test_cache_key_depends_on_model_hash_and_precision(model_file):
    variants = [model_file, replace(model_file, sha256="0" * 64)]
    keys = {compute_cache_key(v, precision) for v in variants for precision in ("int8", "float32")}
    assert len(keys) == 2 * len(variants)


def test_cache_key_depends_on_source_code_but_not_paths(model_file, tmp_path):
    package_copy, expected = tmp_path / "model", compute_cache_key(model_file, "int8")
    ignore = shutil.ignore_patterns("weights", "__pycache__")
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=ignore, copy_function=shutil.copyfile)
    moved_file = replace(model_file, path=tmp_path / "moved")
    assert compute_cache_key(moved_file, "int8", package_copy) == expected
    (package_copy / "networks/blocks.py").write_text("")
    assert compute_cache_key(moved_file, "int8", package_copy) != expected


def test_conversion_rejects_file_that_changed_after_reading(model_file, tmp_path):
    stale_file = replace(model_file, sha256="0" * 64)
    with pytest.raises(YolodError, match="changed while it was being loaded"):
        load_converted_model(stale_file, "int8", 1, DiskCache(tmp_path))
    assert not list(tmp_path.iterdir())
