"""Start-up verification and selection of the CUDA engine's fast paths."""

import io
import logging
import math
import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.engines.cuda import CudaEngine, StreamFactory
from model.engines.cuda_fusion import CUDNN_KERNELS, FusedKernels
from model.engines.cuda_stream import GraphStream
from model.engines.graph_runner import GraphRunner
from model.engines.verification import compute_references, verify_engine
from model.errors import YolodError
from model.files import SAMPLE_IMAGE_PATH
from model.processing.jpeg import EOI_MARKER
from model.processing.preprocessing import EncodedJpeg, compute_geometry, preprocess_image
from model.types import ImageArray

logger = logging.getLogger("yolod")

AUTO_SELECTS_GPU_DECODER = False  # true only once the tests marked `gpu` have passed on a real GPU
TEST_IMAGE_SIZE = (500, 375)
PIXEL_TOLERANCE = 3.0  # mean absolute error; decoders differ in IDCT rounding and chroma upsampling
DECODING_CORE_FRACTION = 0.5  # with CPU decoding; HTTP handling takes the other cores


def create_cuda_engine(
    checkpoint: Checkpoint,
    device: str,
    precision: str,
    max_batch: int,
    stream_factory: StreamFactory = GraphStream,
    fused_kernels: FusedKernels = CUDNN_KERNELS,
) -> CudaEngine:
    """Create a verified `CudaEngine`, with `fused_kernels` unless they fail or disagree.

    Raises:
        YolodError: The unfused engine fails verification too.
    """
    references = compute_references(checkpoint)

    def create_verified_engine(kernels: FusedKernels | None) -> CudaEngine:
        engine = CudaEngine(checkpoint, device, precision, max_batch, stream_factory, kernels)
        for batch_size in {1, max_batch}:  # cuDNN chooses its kernels by batch size
            verify_engine(engine, references, batch_size)
        return engine

    try:
        return create_verified_engine(fused_kernels)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, YolodError) as error:
        logger.warning("Using unfused convolutions, because the fused ones failed: %s", error)
    return create_verified_engine(None)


def verify_decoder(runner: GraphRunner, config: ModelConfig, batch_size: int) -> None:
    """Check the GPU decoder of `runner` against the CPU's, in batches of `batch_size`.

    Raises:
        ImportError, RuntimeError: TorchCodec is missing, or cannot decode on this GPU.
        YolodError: A complete file is decoded wrongly, or the pixels of an incomplete file depend
            on the images decoded before it.
    """
    sample = _load_test_image()
    complete, with_restarts = _encode_jpeg(sample), _encode_jpeg(sample, restart_marker_rows=1)
    markers = [_encode_jpeg(Image.new("RGB", TEST_IMAGE_SIZE, color)) for color in ("red", "blue")]

    def decode_after(marker: bytes, data: bytes) -> ImageArray | None:
        _decode_first(runner, config, [marker] * batch_size)
        return _decode_first(runner, config, [data] + [marker] * (batch_size - 1))

    with runner.stream.activate():  # `runner.run` would hide the cause of a failure
        runner.stream.decode_jpegs([torch.from_numpy(_wrap_test_jpeg(complete, config).data)])
    actual = decode_after(markers[0], complete)
    if actual is None:
        raise YolodError("the GPU decoder rejects a valid JPEG")
    error = np.abs(actual.astype(int) - preprocess_image(complete, config).pixels).mean()
    if error > PIXEL_TOLERANCE:
        raise YolodError(f"the GPU decoder differs from the CPU's by {error:.1f} levels per pixel")
    third = len(with_restarts) // 3
    incomplete_files = {
        "truncated JPEG": complete[: len(complete) // 2] + EOI_MARKER,
        "truncated JPEG with restart markers": with_restarts[:third] + EOI_MARKER,
        "JPEG with missing restart intervals": with_restarts[:third] + with_restarts[-third:],
    }
    for name, data in incomplete_files.items():
        first, second = (decode_after(marker, data) for marker in markers)
        if first is None and second is None:
            continue
        if first is None or second is None or not np.array_equal(first, second):
            raise YolodError(f"the GPU decoder fills a {name} with pixels of earlier images")
        logger.warning("The GPU decoder accepts a %s, which the CPU decoder may reject", name)


def measure_decoder_speedup(engine: CudaEngine, config: ModelConfig, core_count: int) -> float:
    """Estimate the GPU decoder's throughput relative to decoding on a host of `core_count`."""
    data = _encode_jpeg(_load_test_image())
    jpegs = [_wrap_test_jpeg(data, config)] * engine.max_batch
    arrays = [preprocess_image(data, config).pixels] * engine.max_batch
    thresholds = [math.inf] * engine.max_batch

    def measure_time(function: Callable[[], object]) -> float:
        return min(timeit.repeat(function, number=1, repeat=5))

    with engine.acquire_runner() as runner:
        added_time = measure_time(lambda: runner.run(jpegs, thresholds))
        added_time -= measure_time(lambda: runner.run(arrays, thresholds))
    cpu_time = measure_time(lambda: preprocess_image(data, config)) * engine.max_batch
    cpu_time /= max(1, core_count * DECODING_CORE_FRACTION)
    return cpu_time / added_time if added_time > 0 else math.inf


def select_decoder(
    engine: CudaEngine,
    config: ModelConfig,
    requested: str,
    core_count: int,
    *,
    auto_selects_gpu: bool = AUTO_SELECTS_GPU_DECODER,
    measure_speedup: Callable[[CudaEngine, ModelConfig, int], float] = measure_decoder_speedup,
) -> str:
    """Resolve the `requested` decoder to "cpu" or "gpu", and prepare `engine` for it.

    Raises:
        YolodError: `requested` is "gpu", and that decoder is not installed or fails verification.
    """
    if requested == "cpu" or (requested == "auto" and not auto_selects_gpu):
        return "cpu"
    engine.enable_jpeg_decoding()
    try:
        with engine.acquire_runner() as runner:
            for batch_size in {1, engine.max_batch}:
                verify_decoder(runner, config, batch_size)
    except (ImportError, RuntimeError, YolodError) as error:
        if requested == "gpu":
            raise YolodError(f"--decoder gpu is unusable: {error}; use --decoder cpu") from error
        logger.warning("Decoding JPEGs on the CPU: %s", error)
        return "cpu"
    if requested == "auto" and (speedup := measure_speedup(engine, config, core_count)) <= 1:
        logger.info("Decoding JPEGs on the CPU: the GPU decoder is %.2f times as fast", speedup)
        return "cpu"
    return "gpu"


def _load_test_image() -> Image.Image:
    with Image.open(SAMPLE_IMAGE_PATH) as image:
        return image.convert("RGB").resize(TEST_IMAGE_SIZE)


def _encode_jpeg(image: Image.Image, restart_marker_rows: int = 0) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, restart_marker_rows=restart_marker_rows)
    return buffer.getvalue()


def _wrap_test_jpeg(data: bytes, config: ModelConfig) -> EncodedJpeg:
    geometry = compute_geometry(TEST_IMAGE_SIZE, config)
    return EncodedJpeg(np.frombuffer(data, np.uint8).copy(), 1, geometry)


def _decode_first(
    runner: GraphRunner, config: ModelConfig, files: Sequence[bytes]
) -> ImageArray | None:
    """Return the network input of the first of `files`, or None if `runner` rejects it."""
    jpegs = [_wrap_test_jpeg(data, config) for data in files]
    if runner.run(jpegs, [math.inf] * len(jpegs))[0] is None:
        return None
    return runner.read_first_input(jpegs[0].geometry.input_shape)
