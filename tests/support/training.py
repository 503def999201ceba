"""Options and data for small training runs."""

from contextlib import contextmanager

import torch

from model.training.config import TrainingOptions
from model.training.distributed import DistributedContext
from model.training.policy import build_plan
from service.settings import TrainSettings

SINGLE_PROCESS = DistributedContext(torch.device("cpu"))


def make_options(data_path, **flags):
    """Return the options of `yolod train data_path`, with `flags` and the command's defaults."""
    flags = {"out": "pets", "device": "cpu"} | flags
    return TrainingOptions(**dict(TrainSettings(data=[data_path], **flags)))


def make_plan(data_path, **flags):
    return build_plan(make_options(data_path, **flags))


@contextmanager
def use_single_thread():
    """With small tensors, torch's thread pool spends more CPU time spinning than computing."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
