import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def use_one_torch_thread():
    """On small tensors and busy cores, OpenMP's spinning costs several times the work itself."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
