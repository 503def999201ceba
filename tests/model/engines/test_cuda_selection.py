import pytest
import torch

from model.engines.cuda import CudaDetector, CudaEngine
from model.engines.cuda_fusion import FusedKernels
from model.engines.cuda_selection import create_cuda_engine, measure_decoder_speedup, select_decoder
from model.engines.factory import load_detector
from model.errors import GpuDecodeError, YolodError
from tests.support.engines import CPU_KERNELS, FakeGraphStream, wrap_jpeg
from tests.support.images import CAT_JPEG


class PartiallyWritingStream(FakeGraphStream):
    """Leaves the missing blocks of a truncated file unwritten."""

    def write_output(self, output, image):
        return output.copy_(torch.where((image == 128).all(0), output, image))


class LeakingStream(FakeGraphStream):
    """Fills the missing blocks of a truncated file from an internal buffer."""

    previous = None

    def decode_jpegs(self, files):
        images = super().decode_jpegs(files)
        if self.previous is not None:
            images[0].copy_(torch.where((images[0] == 128).all(0), self.previous, images[0]))
        self.previous = images[0].clone()
        return images


class UnscrubbedStream(FakeGraphStream):
    def decode_jpegs(self, files):
        return [image.clone() for image in super().decode_jpegs(files)]


class BgrStream(FakeGraphStream):
    def decode_jpeg(self, data):
        return super().decode_jpeg(data).flip(0)


class UnsupportedStream(FakeGraphStream):
    def decode_jpeg(self, data):
        raise RuntimeError("not compiled with nvJPEG")


@pytest.fixture(scope="module")
def checkpoint(resnet18_checkpoint):
    return resnet18_checkpoint.with_shapes([(64, 48)])


def create_fake_engine(checkpoint, stream_factory=FakeGraphStream):
    return CudaEngine(checkpoint, "cpu", "float32", 2, stream_factory)


@pytest.mark.parametrize(
    ("stream_factory", "expected_message"),
    [
        (LeakingStream, "pixels of earlier images"),
        (UnscrubbedStream, "rejects a valid JPEG"),
        (BgrStream, "differs from the CPU's"),
        (UnsupportedStream, "not compiled with nvJPEG"),
    ],
)
def test_faulty_decoder_is_refused(checkpoint, caplog, stream_factory, expected_message):
    engine = create_fake_engine(checkpoint, stream_factory)
    with pytest.raises(YolodError, match=f"--decoder gpu is unusable: .*{expected_message}"):
        select_decoder(engine, checkpoint.config, "gpu", 1)
    assert select_decoder(engine, checkpoint.config, "auto", 1, auto_selects_gpu=True) == "cpu"
    assert expected_message in caplog.text


def test_unwritten_pixels_are_scrubbed_and_detected(checkpoint):
    engine = create_fake_engine(checkpoint, PartiallyWritingStream)
    decoder = select_decoder(engine, checkpoint.config, "gpu", 1)
    truncated = wrap_jpeg(CAT_JPEG[: len(CAT_JPEG) // 2] + b"\xff\xd9", checkpoint.config)
    (result,) = CudaDetector(checkpoint.config, "", engine, decoder).infer([truncated], [0])
    assert isinstance(result, GpuDecodeError)


@pytest.mark.parametrize(
    ("requested", "auto_selects_gpu", "speedup", "expected"),
    [
        ("auto", True, 2, "gpu"),
        ("auto", True, 0.5, "cpu"),
        ("auto", False, 2, "cpu"),
        ("cpu", True, 2, "cpu"),
        ("gpu", False, 0.5, "gpu"),
    ],
)
def test_decoder_selection_follows_request_and_speed(
    checkpoint, requested, auto_selects_gpu, speedup, expected
):
    options = {"auto_selects_gpu": auto_selects_gpu, "measure_speedup": lambda *_: speedup}
    engine = create_fake_engine(checkpoint)
    assert select_decoder(engine, checkpoint.config, requested, 1, **options) == expected


def test_decoder_speedup_is_positive(checkpoint):
    engine = create_fake_engine(checkpoint)
    engine.enable_jpeg_decoding()
    assert measure_decoder_speedup(engine, checkpoint.config, 16) > 0


@pytest.mark.parametrize("eager", [False, True])
def test_gpu_decoder_is_refused_on_cpu(eager):
    with pytest.raises(YolodError, match="--decoder gpu requires the cuda engine"):
        load_detector("resnet18", "cpu", core_count=1, eager=eager, decoder="gpu")


def raise_unsupported(*arguments):
    raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")


@pytest.mark.parametrize(
    ("kernel", "expected_message"),
    [
        (raise_unsupported, "CUDNN_STATUS_NOT_SUPPORTED"),
        (lambda x, weight, z, *_: z * torch.nan, "disagrees with the reference"),
    ],
)
def test_faulty_fused_kernel_is_replaced(checkpoint, caplog, kernel, expected_message):
    kernels = FusedKernels(CPU_KERNELS.convolution_relu, kernel)
    engine = create_cuda_engine(checkpoint, "cpu", "float32", 1, FakeGraphStream, kernels)
    assert not engine.is_fused
    assert expected_message in caplog.text
