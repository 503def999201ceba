"""Prometheus collectors that read GPUs and processes at the time of each scrape."""

import importlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector


class GpuCollector(Collector):
    """Collect GPU memory and utilization from NVML, which needs no CUDA context.

    A query that fails or is unsupported, such as utilization under MIG, omits only its own samples.

    Args:
        uuids_by_device: The UUID of each device, keyed by its `device` label, such as "cuda:0".
            NVML's "GPU-" prefix, which torch omits, is optional.
        nvml: The `pynvml` module. By default it is imported when there is a device to query.
    """

    def __init__(self, uuids_by_device: Mapping[str, str], nvml: Any = None) -> None:
        self._uuids_by_device = uuids_by_device
        self._nvml = nvml

    def collect(self) -> Iterable[Metric]:
        """Return the `yolod_gpu_*` metrics, or none if there is no device."""
        if not self._uuids_by_device:
            return []
        nvml = self._nvml or importlib.import_module("pynvml")
        used = _create_gauge("yolod_gpu_memory_bytes", "GPU memory in use by all processes.")
        total = _create_gauge("yolod_gpu_memory_total_bytes", "Total GPU memory.")
        utilization = _create_gauge(
            "yolod_gpu_utilization_ratio", "Fraction of NVML's sample period in which a kernel ran."
        )
        for device, uuid in self._uuids_by_device.items():
            try:
                nvml.nvmlInit()  # Reference counted: only the first call loads the library.
                handle = nvml.nvmlDeviceGetHandleByUUID(
                    uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
                )
            except nvml.NVMLError:
                continue
            with suppress(nvml.NVMLError):
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                used.add_metric([device], memory.used)
                total.add_metric([device], memory.total)
            with suppress(nvml.NVMLError):
                utilization.add_metric(
                    [device], nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                )
        return [used, total, utilization]


class ProcessGroupCollector(Collector):
    """Collect the standard `process_*` metrics of several processes, skipping any that has exited.

    Args:
        pids_by_name: The ID of each process, keyed by its `process` label, such as "worker-0".
    """

    def __init__(self, pids_by_name: Mapping[str, int]) -> None:
        self._pids_by_name = pids_by_name

    def collect(self) -> Iterable[Metric]:
        """Return each `process_*` metric once, with one sample for each live process."""
        metrics: dict[str, Metric] = {}
        for name, pid in self._pids_by_name.items():
            for metric in _collect_process_metrics(pid):
                merged = metrics.setdefault(
                    metric.name, Metric(metric.name, metric.documentation, metric.type)
                )
                for sample in metric.samples:
                    merged.add_sample(sample.name, {"process": name}, sample.value)
        return metrics.values()


def _create_gauge(name: str, documentation: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, documentation, labels=["device"])


def _collect_process_metrics(pid: int) -> Iterable[Metric]:
    return ProcessCollector(pid=lambda: pid, registry=None).collect()
