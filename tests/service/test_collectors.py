import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from service.collectors import GpuCollector, ProcessGroupCollector


class FakeNvml:
    """Two GPUs. The function named `failing_function` raises for the first one."""

    NVMLError = pynvml.NVMLError

    def __init__(self, failing_function=None):
        self.failing_function = failing_function
        self.gpus = {
            "GPU-a": SimpleNamespace(used=1000, total=8000, gpu=25),
            "GPU-b": SimpleNamespace(used=3000, total=16000, gpu=100),
        }
        self.is_initialized = False

    def query(self, function, uuid):
        if not self.is_initialized or (function, uuid) == (self.failing_function, "GPU-a"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return self.gpus[uuid]

    def nvmlInit(self):
        self.is_initialized = True

    def nvmlDeviceGetHandleByUUID(self, uuid):
        self.query("handle", uuid)
        return uuid

    def nvmlDeviceGetMemoryInfo(self, handle):
        return self.query("memory", handle)

    def nvmlDeviceGetUtilizationRates(self, handle):
        return self.query("utilization", handle)


def scrape(collector):
    """Return the value of each sample, keyed by its name and label values."""
    registry = CollectorRegistry()
    registry.register(collector)
    families = list(text_string_to_metric_families(generate_latest(registry).decode()))
    assert len({family.name for family in families}) == len(families)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_gpu_collector_reports_current_values_per_device():
    nvml = FakeNvml()
    collector = GpuCollector({"cuda:0": "GPU-b", "cuda:1": "a"}, nvml)
    assert scrape(collector) == {
        ("yolod_gpu_memory_bytes", "cuda:0"): 3000,
        ("yolod_gpu_memory_bytes", "cuda:1"): 1000,
        ("yolod_gpu_memory_total_bytes", "cuda:0"): 16000,
        ("yolod_gpu_memory_total_bytes", "cuda:1"): 8000,
        ("yolod_gpu_utilization_ratio", "cuda:0"): 1,
        ("yolod_gpu_utilization_ratio", "cuda:1"): 0.25,
    }
    nvml.gpus["GPU-b"].used = 5000
    assert scrape(collector)["yolod_gpu_memory_bytes", "cuda:0"] == 5000


@pytest.mark.parametrize(
    ("failing_function", "expected_names"),
    [
        ("handle", set()),
        ("memory", {"yolod_gpu_utilization_ratio"}),
        ("utilization", {"yolod_gpu_memory_bytes", "yolod_gpu_memory_total_bytes"}),
    ],
)
def test_gpu_collector_omits_only_samples_of_failed_query(failing_function, expected_names):
    samples = scrape(
        GpuCollector({"cuda:0": "GPU-a", "cuda:1": "GPU-b"}, FakeNvml(failing_function))
    )
    assert {name for name, device in samples if device == "cuda:0"} == expected_names
    assert sum(device == "cuda:1" for _, device in samples) == 3


def test_gpu_collector_reports_nothing_if_real_nvml_cannot_find_device():
    assert scrape(GpuCollector({"cuda:0": "GPU-00000000-0000-0000-0000-000000000000"})) == {}


def test_process_group_collector_labels_live_processes_and_skips_exited_ones():
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        collector = ProcessGroupCollector({"worker-0": os.getpid(), "engine-0": child.pid})
        samples = scrape(collector)
        assert samples["process_open_fds", "engine-0"] == psutil.Process(child.pid).num_fds()
        assert samples["process_cpu_seconds_total", "worker-0"] > 0
        assert (
            samples["process_resident_memory_bytes", "worker-0"]
            > samples["process_resident_memory_bytes", "engine-0"]
        )
        child.communicate(b"\n")
    assert {process for _, process in scrape(collector)} == {"worker-0"}
