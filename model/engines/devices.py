"""Device selection. Torch is imported only if a GPU is present or requested."""

import ctypes
import warnings
from collections.abc import Callable, Sequence

from model.errors import YolodError

CUDA_SUCCESS = 0


def get_gpu_count() -> int:
    """Count the GPUs that the CUDA driver exposes, honoring CUDA_VISIBLE_DEVICES; 0 without one.

    This never imports torch. It initializes the driver, so a child process that uses CUDA must be
    spawned, not forked.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) != CUDA_SUCCESS:
        return 0
    return count.value if driver.cuDeviceGetCount(ctypes.byref(count)) == CUDA_SUCCESS else 0


def _get_usable_gpu_count() -> int:
    """Count the GPUs that torch can use: none if it is a CPU build or the driver is too old."""
    if not get_gpu_count():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(
    requested: str, worker_index: int = 0, count_gpus: Callable[[], int] = _get_usable_gpu_count
) -> str:
    """Resolve a device setting to "cpu" or "cuda:N".

    Args:
        requested: "auto", "cpu", "cuda" or "cuda:N".
        worker_index: Selects a GPU round-robin, unless `requested` has an index.
        count_gpus: Returns the number of usable GPUs.

    Raises:
        YolodError: The requested GPU is unavailable.
    """
    gpu_count = 0 if requested == "cpu" else count_gpus()
    if not gpu_count:
        if requested in ("auto", "cpu"):
            return "cpu"
        import torch

        cause = (
            "no usable GPU is visible; check the NVIDIA driver, and in Docker pass --gpus all"
            if torch.version.cuda
            else f"torch {torch.__version__} is built without CUDA"
        )
        raise YolodError(f"device {requested} was requested, but {cause} (or use --device cpu)")
    index = int(requested.partition(":")[2] or worker_index % gpu_count)
    if index >= gpu_count:
        raise YolodError(
            f"device {requested} was requested, but the last GPU is cuda:{gpu_count - 1}"
        )
    return f"cuda:{index}"


def resolve_devices(
    requested: str, count_gpus: Callable[[], int] = _get_usable_gpu_count
) -> list[str]:
    """Resolve a device setting as `resolve_device` does, but "auto" and "cuda" to every GPU."""
    gpu_count = 0 if requested == "cpu" else count_gpus()
    indices = range(max(1, gpu_count))
    return list(dict.fromkeys(resolve_device(requested, i, lambda: gpu_count) for i in indices))


def get_gpu_uuid(device: str) -> str:
    """Return the UUID of the GPU "cuda:N" in NVML's form, "GPU-...". NVML's indices may differ."""
    import torch

    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def check_gpu_support(device: str) -> None:
    """Raise YolodError if this torch build has no kernels for the GPU "cuda:N"."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch's own warning spans many lines
        properties = torch.cuda.get_device_properties(device)
    architectures = torch.cuda.get_arch_list()
    if not is_capability_supported((properties.major, properties.minor), architectures):
        raise YolodError(
            f"{device} ({properties.name}) has compute capability {properties.major}."
            f"{properties.minor}, but torch {torch.__version__} is built for "
            f"{', '.join(architectures)}; install a matching build, or use --device cpu"
        )


def is_capability_supported(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether code for any of `architectures` runs on a GPU of (major, minor) `capability`.

    A binary ("sm_80") runs on later minor versions, and PTX ("compute_80") on all later versions.
    """
    for architecture in architectures:
        kind, _, version = architecture.partition("_")
        target = divmod(int(version.rstrip("af")), 10)
        if target <= capability and (kind == "compute" or target[0] == capability[0]):
            return True
    return False
