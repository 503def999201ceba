import pytest
import torch

from model.engines.cuda_stream import TORCH_STREAM_POOL_SIZE, GraphStream
from tests.support.images import ASTRONAUT, encode_image

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [(500, 375), (1920, 1080)])
def test_decoder_reuses_blocks_that_were_just_freed(size):
    stream = GraphStream(torch.device("cuda:0"))
    file = torch.frombuffer(bytearray(encode_image(ASTRONAUT.resize(size))), dtype=torch.uint8)
    with stream.activate():
        value = torch.full((1,), 7, dtype=torch.uint8, device=stream.device)
        for _ in range(2):  # the first pass grows the allocator's cache
            blocks = stream.allocate_filled([3 * size[0] * size[1]] * 8, value)
            expected = [block.data_ptr() for block in blocks]
            assert (blocks[-1] == 7).all()
            del blocks
            actual = [image.data_ptr() for image in stream.decode_jpegs([file] * 8)]
    assert actual == expected


def test_live_streams_are_never_shared():
    def get_handle(stream):
        with stream.activate():
            return torch.cuda.current_stream().cuda_stream

    device = torch.device("cuda:0")
    first = GraphStream(device)
    handles = {get_handle(GraphStream(device)) for _ in range(2 * TORCH_STREAM_POOL_SIZE)}
    assert get_handle(first) not in handles
