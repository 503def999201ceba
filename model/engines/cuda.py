"""The GPU engine: half precision, channels-last, and a CUDA graph per shape and batch size."""

import math
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.detector import Detector
from model.engines.cuda_fusion import FusedKernels, fuse_convolutions
from model.engines.cuda_stream import GraphStream, Stream
from model.engines.eager import InferenceModule
from model.engines.graph_runner import GraphRunner
from model.errors import GpuDecodeError, YolodError
from model.networks.blocks import fold_batch_norm
from model.processing.preprocessing import EncodedJpeg
from model.types import Candidates, ImageArray

SLOT_COUNT = 4  # each with its own stream, so that some batches decode while others compute

StreamFactory = Callable[[torch.device], Stream]


def build_inference_module(checkpoint: Checkpoint, device: str, precision: str) -> InferenceModule:
    """Build `checkpoint` on `device` in `precision`, channels-last, with batch norm folded."""
    module = InferenceModule(checkpoint, getattr(torch, precision))
    fold_batch_norm(module)
    for weight in module.requires_grad_(False).parameters():  # buffers, such as anchors, stay exact
        weight.data = weight.to(module.dtype)
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


class CudaEngine:
    """Replays CUDA graphs of `checkpoint` on one stream from `stream_factory` per slot.

    With `fused_kernels`, each convolution with ReLU runs as one of them.
    """

    name = "cuda"

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        precision: str,
        max_batch: int,
        stream_factory: StreamFactory = GraphStream,
        fused_kernels: FusedKernels | None = None,
    ) -> None:
        self.device, self.precision, self.max_batch = device, precision, max_batch
        self.slot_count, self.is_fused = SLOT_COUNT, fused_kernels is not None
        module = build_inference_module(checkpoint, device, precision)
        if fused_kernels:
            fuse_convolutions(module, fused_kernels)
        self._runners: list[GraphRunner] = []
        # LIFO, so that a lightly loaded engine keeps reusing one slot's memory.
        self._idle_runners: queue.LifoQueue[GraphRunner] = queue.LifoQueue()
        for _ in range(self.slot_count):
            stream = stream_factory(torch.device(device))
            self._runners.append(GraphRunner(module, stream, checkpoint.config, max_batch))
            self._idle_runners.put(self._runners[-1])
            torch.cuda.empty_cache()  # of the warm-up runs; the graphs have their own pool

    def enable_jpeg_decoding(self) -> None:
        """Make every slot accept `EncodedJpeg` inputs. No batch may be running."""
        for runner in self._runners:
            runner.enable_jpeg_decoding()
            torch.cuda.empty_cache()

    @contextmanager
    def acquire_runner(self) -> Iterator[GraphRunner]:
        """Hold an idle slot for the duration of the block."""
        runner = self._idle_runners.get()
        try:
            yield runner
        finally:
            self._idle_runners.put(runner)

    def run(self, images: Sequence[ImageArray], *, low_latency: bool = False) -> Candidates:
        """See `Engine.run`."""
        with self.acquire_runner() as runner:
            outputs = runner.run(images, [-math.inf] * len(images), low_latency=low_latency)
        return np.stack([output.candidates for output in outputs if output])


class CudaDetector(Detector):
    """Applies the score threshold on the GPU, and decodes JPEGs there if `decoder` is "gpu"."""

    engine: CudaEngine

    def __init__(self, config: ModelConfig, sha256: str, engine: CudaEngine, decoder: str) -> None:
        super().__init__(config, sha256, engine)
        self.decoder = decoder

    def infer(
        self,
        images: Sequence[ImageArray | EncodedJpeg],
        thresholds: Sequence[float],
        *,
        low_latency: bool = False,
    ) -> list[Candidates | YolodError]:
        """See `Detector.infer`."""
        with self.engine.acquire_runner() as runner:
            outputs = runner.run(images, thresholds, low_latency=low_latency)
        results: list[Candidates | YolodError] = []
        for output in outputs:
            if output is None:
                results.append(GpuDecodeError("the GPU did not decode the whole JPEG"))
            elif output.is_finite:
                results.append(output.candidates)
            else:
                results.append(self._build_non_finite_error())
        return results
