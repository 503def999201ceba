import pytest
import torch

from model.engines.cuda_fusion import CUDNN_KERNELS, FusedConvBlock
from model.networks.blocks import ConvBlock
from tests.support.engines import CPU_KERNELS


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("in_channels", "kernel_size"), [(3, 7), (64, 3), (64, 1)])
@pytest.mark.parametrize("has_shortcut", [False, True])
def test_fused_block_matches_unfused_block_in_uninitialized_memory(
    device, in_channels, kernel_size, has_shortcut
):
    torch.manual_seed(0)
    block = ConvBlock(in_channels, 64, kernel_size, 2, norm=False).requires_grad_(False)
    inputs = [torch.randn(2, in_channels, 24, 32), torch.randn(2, 64, 12, 16)][: 1 + has_shortcut]
    expected = block(*inputs)
    kernels = CPU_KERNELS if device == "cpu" else CUDNN_KERNELS
    fused = FusedConvBlock(block.to(device, torch.float16).conv, kernels)
    inputs = [x.to(device, torch.float16) for x in inputs]
    freed = [torch.full_like(inputs[0], torch.nan) for _ in range(16)]  # for the output to reuse
    del freed
    torch.testing.assert_close(fused(*inputs).float().cpu(), expected, atol=0.02, rtol=0)
