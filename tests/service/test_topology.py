import pytest

from service.topology import choose_worker_count


@pytest.mark.parametrize(
    ("gpu_count", "core_count", "expected"),
    [(0, 64, 1), (1, 1, 1), (1, 4, 3), (1, 16, 12), (1, 96, 16), (8, 96, 72)],
)
def test_automatic_worker_count_follows_gpus_and_cores(gpu_count, core_count, expected):
    assert choose_worker_count(gpu_count, core_count) == expected
