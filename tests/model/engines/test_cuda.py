"""The CUDA detector's contract, on an emulated stream and, if there is one, on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from model import checkpoint as checkpoints
from model.detector import Detector
from model.engines.cuda import CudaDetector, CudaEngine
from model.engines.cuda_selection import create_cuda_engine, select_decoder
from model.engines.eager import EagerEngine
from model.engines.factory import create_engine, load_detector
from model.errors import GpuDecodeError, InferenceError
from model.processing.preprocessing import preprocess_image
from tests.support.engines import (
    CPU_KERNELS,
    FakeGraphStream,
    assert_candidates_close,
    make_distinct_images,
    wrap_jpeg,
)
from tests.support.images import ASTRONAUT, CAT, encode_image, mean_absolute_error

MAX_BATCH = 6


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(resnet18_checkpoint, device):
    shapes = [(96, 64), (64, 96)] if device == "cpu" else [(320, 240), (240, 320)]
    return resnet18_checkpoint.with_shapes(shapes)


@pytest.fixture(scope="module")
def engine(checkpoint, device):
    if device == "cpu":
        return create_cuda_engine(
            checkpoint, device, "float32", MAX_BATCH, FakeGraphStream, CPU_KERNELS
        )
    return create_engine(checkpoint, device, core_count=4, max_batch=MAX_BATCH)


@pytest.fixture(scope="module")
def detector(checkpoint, engine):
    """Enables GPU decoding unverified, so that each test shows its own failure."""
    engine.enable_jpeg_decoding()
    return CudaDetector(checkpoint.config, "", engine, "gpu")


def assert_all_batch_sizes_match_reference(engine, checkpoint, **tolerances):
    for shape in checkpoint.config.shapes:
        images = make_distinct_images(checkpoint, shape, engine.max_batch)
        expected = EagerEngine(checkpoint).run(images)
        batch_sizes = [*range(engine.max_batch, 0, -1), engine.max_batch]
        with ThreadPoolExecutor(engine.slot_count) as executor:
            results = list(executor.map(engine.run, [images[-size:] for size in batch_sizes]))
        for size, result in zip(batch_sizes, results, strict=True):
            assert_candidates_close(result, expected[-size:], **tolerances)


def load_input(detector, jpeg):
    with detector.engine.acquire_runner() as runner:
        assert runner.run([jpeg], [1])[0] is not None
        return runner.read_first_input(jpeg.geometry.input_shape)


def test_fused_engine_matches_reference_at_every_batch_size(engine, checkpoint):
    assert engine.is_fused
    scores, pixels = (1e-3, 0.01) if engine.precision == "float32" else (0.02, 0.5)
    assert_all_batch_sizes_match_reference(engine, checkpoint, scores=scores, pixels=pixels)


def test_unfused_float16_matches_reference(resnet18_checkpoint, device):
    checkpoint = resnet18_checkpoint.with_shapes([(64, 64)])
    options = {"stream_factory": FakeGraphStream} if device == "cpu" else {}
    engine = CudaEngine(checkpoint, device, "float16", max_batch=1, **options)
    assert_all_batch_sizes_match_reference(engine, checkpoint, scores=0.02, pixels=0.5)


@pytest.mark.parametrize("prefetched_count", [1, 1000])
def test_threshold_equals_cpu_threshold(detector, checkpoint, monkeypatch, prefetched_count):
    monkeypatch.setattr("model.engines.graph_runner.PREFETCHED_CANDIDATE_COUNT", prefetched_count)
    images = make_distinct_images(checkpoint, checkpoint.config.shapes[0], 5)
    top_score = float(detector.engine.run(images)[4, :, 4:].max())
    thresholds = [0.01, 0, 1, 0.001, top_score]
    expected = Detector(detector.config, "", detector.engine).infer(images, thresholds)
    actual = detector.infer(images, thresholds, low_latency=True)
    assert [len(actual[2]), len(actual[4])] == [0, 1]
    assert all(map(np.array_equal, actual, expected, strict=True))


@pytest.mark.parametrize("size", [(500, 375), (33, 47), (1283, 721), (2001, 35), (640, 480)])
def test_resized_jpeg_matches_cpu_preprocessing(detector, size):
    data = encode_image(ASTRONAUT.resize(size), subsampling=0)
    actual = load_input(detector, wrap_jpeg(data, detector.config))
    assert mean_absolute_error(actual, preprocess_image(data, detector.config).pixels) < 1.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_cpu_preprocessing(detector, orientation):
    image, exif = ASTRONAUT.resize((701, 333)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = preprocess_image(encode_image(image, exif=exif), detector.config).pixels
    actual = load_input(detector, wrap_jpeg(encode_image(image), detector.config, orientation))
    assert mean_absolute_error(actual, expected) < 2


@pytest.mark.parametrize("max_chunk_pixels", [400_000, 25_000_000])
def test_mixed_batches_match_single_images_concurrently(detector, monkeypatch, max_chunk_pixels):
    monkeypatch.setattr("model.engines.cuda_decoding.MAX_CHUNK_PIXELS", max_chunk_pixels)
    sources = [
        (CAT, (500, 375)),
        (ASTRONAUT, (1000, 700)),
        (ASTRONAUT, (500, 375)),
        (CAT, (90, 50)),
    ]
    files = [encode_image(image.resize(size)) for image, size in sources]
    images = [wrap_jpeg(data, detector.config) for data in files]
    images.insert(1, preprocess_image(files[0], detector.config).pixels[::-1])
    expected = np.stack([detector.infer([image], [0])[0] for image in images])
    orders = [np.roll(range(5), shift) for shift in range(5)]
    with ThreadPoolExecutor(detector.engine.slot_count) as executor:
        batches = [[images[index] for index in order] for order in orders]
        results = list(executor.map(lambda batch: detector.infer(batch, [0] * 5), batches))
    for order, result in zip(orders, results, strict=True):
        assert_candidates_close(np.stack(result), expected[order], scores=0.02, pixels=0.5)


@pytest.mark.parametrize("fault", ["truncated", "invalid", "wrong size"])
def test_bad_jpeg_fails_alone(detector, fault):
    data = encode_image(CAT.resize((500, 375)))
    valid = wrap_jpeg(data, detector.config)
    bad_data = {
        "truncated": data[: len(data) // 2] + b"\xff\xd9",
        "invalid": data[:2] + bytes(500) + b"\xff\xd9",
        "wrong size": encode_image(CAT.resize((375, 500))),
    }[fault]
    bad = replace(valid, data=np.frombuffer(bad_data, np.uint8).copy())
    expected = np.stack(detector.infer([valid] * 3, [0] * 3))
    first, error, *others = detector.infer([valid, bad, valid, valid], [0] * 4)
    assert isinstance(error, GpuDecodeError)
    assert_candidates_close(np.stack([first, *others]), expected, scores=0.02, pixels=0.5)
    assert isinstance(detector.infer([bad], [0])[0], GpuDecodeError)


def test_decoder_passes_start_up_verification(engine, checkpoint):
    assert select_decoder(engine, checkpoint.config, "gpu", core_count=1) == "gpu"


def test_non_finite_output_fails_only_its_image(resnet18_checkpoint):
    def convolve_or_overflow(x, *arguments):
        output = CPU_KERNELS.convolution_relu(x, *arguments)
        output[1:2] = torch.inf
        return output

    checkpoint = resnet18_checkpoint.with_shapes([(64, 64)])
    kernels = CPU_KERNELS._replace(convolution_relu=convolve_or_overflow)
    engine = CudaEngine(checkpoint, "cpu", "float32", 3, FakeGraphStream, kernels)
    images = make_distinct_images(checkpoint, (64, 64), 1) * 3
    first, error, last = CudaDetector(checkpoint.config, "", engine, "cpu").infer(images, [0] * 3)
    assert isinstance(error, InferenceError)
    np.testing.assert_allclose(first, last, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_float32_on_gpu_does_not_use_tf32(resnet18_checkpoint, eager):
    torch.backends.cudnn.allow_tf32 = True
    checkpoint = resnet18_checkpoint.with_shapes([(320, 240)])
    engine = create_engine(
        checkpoint, "cuda:0", core_count=4, eager=eager, precision="float32", max_batch=2
    )
    assert_all_batch_sizes_match_reference(engine, checkpoint, scores=2e-4, pixels=0.01)


@pytest.mark.gpu
def test_large_jpegs_decode_in_bounded_gpu_memory(resnet18_checkpoint, tmp_path):
    path = tmp_path / "model.safetensors"
    checkpoints.save(resnet18_checkpoint.with_shapes([(320, 240)]), path)
    detector = load_detector(str(path), "cuda:0", core_count=4, max_batch=16, decoder="gpu")
    data = encode_image(ASTRONAUT.resize((4032, 3024)))
    expected = detector.engine.run([preprocess_image(data, detector.config).pixels] * 16)
    reserved_bytes = torch.cuda.memory_reserved()
    actual = detector.infer([wrap_jpeg(data, detector.config)] * 16, [0] * 16)
    assert torch.cuda.memory_reserved() - reserved_bytes < 500e6
    assert_candidates_close(np.stack(actual), expected, scores=0.1, pixels=2)
