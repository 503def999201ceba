"""`yolod train`."""

import time

from service.settings import TrainSettings


def run(settings: TrainSettings) -> None:
    """Train the model that `settings` describes."""
    start_time = time.monotonic()  # before torch is imported, which counts against --minutes
    from model.training.config import TrainingOptions
    from model.training.train import train_model

    train_model(TrainingOptions(**dict(settings)), start_time)
