import pytest
import torch

from model.engines.devices import (
    check_gpu_support,
    get_gpu_count,
    get_gpu_uuid,
    is_capability_supported,
    resolve_device,
    resolve_devices,
)
from model.errors import YolodError


@pytest.mark.parametrize(
    ("requested", "worker_index", "gpu_count", "expected"),
    [
        ("auto", 0, 2, "cuda:0"),
        ("auto", 1, 2, "cuda:1"),
        ("cuda", 2, 2, "cuda:0"),
        ("cuda:0", 1, 2, "cuda:0"),
        ("cpu", 0, 2, "cpu"),
        ("auto", 0, 0, "cpu"),
    ],
)
def test_resolve_device_assigns_gpus_round_robin(requested, worker_index, gpu_count, expected):
    assert resolve_device(requested, worker_index, lambda: gpu_count) == expected


@pytest.mark.parametrize(
    ("gpu_count", "expected_message"), [(2, "the last GPU is cuda:1"), (0, "or use --device cpu")]
)
def test_resolve_device_rejects_missing_gpu(gpu_count, expected_message):
    with pytest.raises(YolodError, match=expected_message):
        resolve_device("cuda:2", count_gpus=lambda: gpu_count)


@pytest.mark.gpu
def test_driver_gpu_count_matches_torch():
    assert get_gpu_count() == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("requested", "gpu_count", "expected"),
    [
        ("auto", 2, ["cuda:0", "cuda:1"]),
        ("cuda", 2, ["cuda:0", "cuda:1"]),
        ("cuda:1", 2, ["cuda:1"]),
        ("cpu", 2, ["cpu"]),
        ("auto", 0, ["cpu"]),
    ],
)
def test_resolve_devices_lists_every_gpu_unless_one_is_named(requested, gpu_count, expected):
    assert resolve_devices(requested, lambda: gpu_count) == expected


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
    ],
)
def test_capability_needs_binary_of_same_major_or_older_ptx(capability, architectures, expected):
    assert is_capability_supported(capability, architectures) == expected


@pytest.mark.gpu
def test_gpu_is_supported_and_its_uuid_is_known_to_nvml():
    import pynvml

    check_gpu_support("cuda:0")
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(get_gpu_uuid("cuda:0"))
    assert pynvml.nvmlDeviceGetName(handle) == torch.cuda.get_device_name(0)
