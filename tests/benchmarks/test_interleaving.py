from itertools import count
from statistics import fmean

from benchmarks.interleaving import run_interleaved


def test_interleaving_cancels_linear_drift():
    throughputs = count(100, -5)
    yolod_runs, baseline_runs = run_interleaved(
        lambda: 3 * next(throughputs), lambda: next(throughputs)
    )
    assert fmean(yolod_runs) / fmean(baseline_runs) == 3
