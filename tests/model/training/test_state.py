import pytest
import torch

from model.errors import YolodError
from model.training.state import TrainingState


def test_load_rejects_resume_format_1(tmp_path):
    torch.save({"run": {"seed": 0}, "weights": {}, "steps": 2}, tmp_path / "old.resume")
    with pytest.raises(YolodError, match="has resume format 1, expected 2"):
        TrainingState.load(tmp_path / "old.resume", {"seed": 0})


@pytest.mark.parametrize("length", [0, 2, 100, -10])
def test_load_rejects_a_truncated_file(tmp_path, length):
    path = tmp_path / "pets.resume"
    TrainingState({}, {}).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(YolodError, match="is corrupt"):
        TrainingState.load(path, {})
