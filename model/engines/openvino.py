"""The CPU engine: OpenVINO, with one image per core. This module does not import torch.

On a CPU, batching only adds cache misses, while independent streams saturate every core. An image
that arrives while the engine is idle is spread over several cores instead.

Where memory allows, each core has its own statically compiled replica of each input shape. OpenVINO
runs such a replica on the calling thread, with no shape inference between images.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import openvino as ov

from model.types import Candidates, ImageArray, Size

MAX_THREADS_PER_IMAGE = 8  # the last layers have too few rows for more
MAX_REPLICA_BYTES = 320 << 20


@dataclass(frozen=True)
class ConvertedModel:
    """A model in OpenVINO's intermediate representation (IR)."""

    xml: bytes
    weights: bytes
    precision: str
    shapes: Sequence[Size]
    parameter_count: int


@dataclass(frozen=True)
class _RequestPools:
    """The idle inference requests of one input shape."""

    throughput: list[ov.InferRequest]  # one per slot, single-threaded
    latency: list[ov.InferRequest]  # at most one, multithreaded


@dataclass(frozen=True)
class _CompiledModel:
    model: ov.CompiledModel
    stream_count: int  # as requested; OpenVINO may create fewer


class OpenVinoEngine:
    """Compiles each input shape on its first use. Results never depend on the load.

    Args:
        model: The model to run.
        core_count: The number of slots.
        max_batch: The largest batch that callers may pass.
        max_replica_bytes: If static replicas would need more memory for their weights, all slots
            share one model with a dynamic shape. The two kinds round differently, so an engine
            never mixes them.
    """

    name, device = "openvino", "cpu"

    def __init__(
        self,
        model: ConvertedModel,
        core_count: int,
        max_batch: int,
        max_replica_bytes: int = MAX_REPLICA_BYTES,
    ) -> None:
        self.precision, self.slot_count, self.max_batch = model.precision, core_count, max_batch
        self._graph = ov.Core().read_model(model.xml, model.weights)
        # Integer sums are the same on any number of threads, but floating-point sums are not.
        has_latency_request = model.precision == "int8" and core_count > 1
        self._latency_thread_counts = (
            [min(core_count, MAX_THREADS_PER_IMAGE)] if has_latency_request else []
        )
        replica_count = len(model.shapes) * (core_count + len(self._latency_thread_counts))
        weight_bytes = model.parameter_count * np.dtype(model.precision).itemsize
        self._uses_replicas = replica_count * weight_bytes <= max_replica_bytes
        self._pools: dict[Size, _RequestPools] = {}
        self._pool_lock, self._compile_lock = threading.Lock(), threading.Lock()

    def run(self, images: Sequence[ImageArray], *, low_latency: bool = False) -> Candidates:
        """See `Engine.run`."""
        height, width, _ = images[0].shape
        pools = self._get_pools((width, height))
        with self._pool_lock:
            pool = pools.latency if low_latency and pools.latency else pools.throughput
            request = pool.pop()
        results = []
        try:
            for pixels in images:
                outputs = request.infer(pixels[None], share_inputs=True, share_outputs=True)
                results.append(outputs[0][0].copy())
        finally:
            pool.append(request)
        return np.stack(results)

    def _get_pools(self, shape: Size) -> _RequestPools:
        if shape not in self._pools:
            with self._compile_lock:
                if shape not in self._pools:
                    requests = self._create_requests(shape)
                    self._pools[shape] = _RequestPools(
                        requests[: self.slot_count], requests[self.slot_count :]
                    )
        return self._pools[shape]

    def _create_requests(self, shape: Size) -> list[ov.InferRequest]:
        """Create the throughput requests of `shape`, followed by its latency request."""
        if self._uses_replicas:
            thread_counts = [1] * self.slot_count + self._latency_thread_counts
            with ThreadPoolExecutor(self.slot_count) as executor:
                compile_replica = partial(self._compile_replica, shape)
                compiled_models = list(executor.map(compile_replica, thread_counts))
        else:
            compiled_models = self._dynamic_models
        # On one thread: the bindings deadlock if two threads pass their first arrays at once.
        return [
            request
            for compiled_model in compiled_models
            for request in _create_infer_requests(compiled_model, shape)
        ]

    def _compile_replica(self, shape: Size, thread_count: int) -> _CompiledModel:
        width, height = shape
        graph = self._graph.clone()
        graph.reshape([1, height, width, 3])
        return _compile_graph(graph, 1, thread_count)

    @cached_property
    def _dynamic_models(self) -> list[_CompiledModel]:
        throughput_model = _compile_graph(self._graph, self.slot_count, self.slot_count)
        latency_models = [_compile_graph(self._graph, 1, n) for n in self._latency_thread_counts]
        return [throughput_model, *latency_models]


def _compile_graph(graph: ov.Model, stream_count: int, thread_count: int) -> _CompiledModel:
    properties = {
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_CPU_PINNING": False,  # decoding and other workers share these cores
        "INFERENCE_PRECISION_HINT": "f32",  # by default, some CPUs decode boxes in bfloat16
    }
    return _CompiledModel(ov.Core().compile_model(graph, "CPU", properties), stream_count)


def _create_infer_requests(compiled: _CompiledModel, shape: Size) -> list[ov.InferRequest]:
    """Create a request per stream, and run them together so that each stream builds its kernels."""
    width, height = shape
    requests = [compiled.model.create_infer_request() for _ in range(compiled.stream_count)]
    for request in requests:
        request.start_async(np.zeros((1, height, width, 3), np.uint8))
    for request in requests:
        request.wait()
    return requests
