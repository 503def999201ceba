"""The targets on one H100 or H200 with 16 vCPUs."""

from benchmarks import inputs
from benchmarks.tables import Target

THROUGHPUT = Target("VOC images, resnet18", "at least", 10_000, "{:,.0f} requests/s")
# Keyed by where the baseline decodes, then by input name.
SPEEDUPS = {
    decoder: {
        name: Target(
            f"{name}, against baselines with {decoder.upper()} decoding",
            "at least",
            bound,
            "{:.2f}x",
        )
        for name in inputs.JPEG_NAMES
    }
    for decoder, bound in (("cpu", 2), ("gpu", 1))
}
RESNET50_THROUGHPUT = Target("VOC images, resnet50", "at least", 4_000, "{:,.0f} requests/s")
LATENCY = Target("p50 at one connection", "at most", 3, "{:.2f} ms")
GPU_MEMORY = Target("GPU memory", "at most", 4, "{:.2f} GB")
HOST_MEMORY = Target("host memory, PSS", "at most", 4, "{:.2f} GB")
MAP_DIFFERENCE = Target("mAP difference from CPU decoding", "at most", 0.5, "{:.2f}")

ALL = (
    THROUGHPUT,
    *SPEEDUPS["cpu"].values(),
    *SPEEDUPS["gpu"].values(),
    RESNET50_THROUGHPUT,
    LATENCY,
    GPU_MEMORY,
    HOST_MEMORY,
    MAP_DIFFERENCE,
)
