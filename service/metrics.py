"""The Prometheus metrics. docs/monitoring.md explains each."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)
from prometheus_client.registry import Collector

# With several workers, each writes its values to this directory, and any of them sums the files.
MULTIPROC_DIR_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

LATENCY_BUCKETS = (
    *(0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25),
    *(0.5, 1, 2, 4, 8, 15, 30),
)
DROP_REASONS = ("queue_full", "upload_memory", "upload_timeout", "deadline", "disconnect")
CLOSE_REASONS = (
    "read_timeout",
    "write_timeout",
    "idle_timeout",
    "connection_limit",
    "response_memory",
)

disable_created_metrics()

requests = Counter("yolod_requests", "Responses sent.", ["route", "code", "model"])
request_seconds = Histogram(
    "yolod_request_duration_seconds",
    "Time from a request's headers to its response.",
    ["route", "model"],
    buckets=LATENCY_BUCKETS,
)
stage_seconds = Histogram(
    "yolod_stage_duration_seconds",
    "Time spent in each stage.",
    ["stage", "model"],
    buckets=LATENCY_BUCKETS,
)
batch_size = Histogram(
    "yolod_batch_size",
    "Images in each engine call.",
    ["device", "model"],
    buckets=(1, 2, 4, 8, 16, 32, 64, 128),
)
queue_depth = Gauge(
    "yolod_queue_depth", "Images admitted and not yet completed.", multiprocess_mode="livesum"
)
in_flight = Gauge("yolod_requests_in_flight", "Requests being served.", multiprocess_mode="livesum")
dropped = Counter("yolod_dropped", "Requests refused or abandoned.", ["reason"])
engine_busy_seconds = Counter(
    "yolod_engine_busy_seconds",
    "Engine time as a fraction of all slots: a rate of 1 is saturation.",
    ["device", "model"],
)
detections = Counter("yolod_detections", "Objects reported.", ["label", "model"])
model_info = Gauge(
    "yolod_model_info",
    "The number of workers that run this model on this engine.",
    ["model", "sha256", "device", "engine", "precision"],
    multiprocess_mode="livesum",
)
open_connections = Gauge("yolod_connections", "Open connections.", multiprocess_mode="livesum")
unsent_response_bytes = Gauge(
    "yolod_unsent_response_bytes",
    "Response bytes that wait for a client.",
    multiprocess_mode="livesum",
)
closed_connections = Counter(
    "yolod_connections_closed", "Connections closed at a deadline or a limit.", ["reason"]
)
reload_failed = Gauge(
    "yolod_reload_failed",
    "1 if the last reload of this model or file failed.",
    ["target"],
    multiprocess_mode="livemax",
)
process_restarts = Counter("yolod_process_restarts", "Child processes replaced.", ["role"])
dropped_log_lines = Counter("yolod_log_lines_dropped", "Log lines that could not be written.")

for _reason in CLOSE_REASONS:
    closed_connections.labels(_reason)
for _role in ("worker", "engine"):
    process_restarts.labels(_role)
for _reason in DROP_REASONS:  # a counter that first appears at 1 shows no increase
    dropped.labels(_reason)


@cache  # `labels` checks, converts and locks on every call
def get_labeled_metric(metric: Counter | Histogram, *labels: object) -> Any:
    """Return the child of `metric` with the given `labels`."""
    return metric.labels(*labels)


def render_metrics(collectors: Sequence[Collector]) -> bytes:
    """Render the metrics, summed over all processes, and those of `collectors`, as text."""
    registry = CollectorRegistry()
    if MULTIPROC_DIR_VARIABLE in os.environ:
        multiprocess.MultiProcessCollector(registry)
    else:
        registry.register(REGISTRY)
    for collector in collectors:
        registry.register(collector)
    return generate_latest(registry)
