"""The measurements that the server comparison produces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from benchmarks.load import LoadResult
from benchmarks.server_configs import WorkerSetting


@dataclass(frozen=True)
class SweepResult:
    server_name: str
    input_name: str
    connection_count: int
    setting: WorkerSetting
    load: LoadResult


@dataclass(frozen=True)
class PairedRuns:
    """Interleaved runs of yolod and of a baseline."""

    baseline_name: str
    input_name: str
    yolod_runs: Sequence[LoadResult]
    baseline_runs: Sequence[LoadResult]

    def compute_means(self, metric: str = "requests_per_second") -> tuple[float, float]:
        """Return yolod's and the baseline's mean of the `LoadResult` field `metric`."""
        get_metric = attrgetter(metric)
        return fmean(map(get_metric, self.yolod_runs)), fmean(map(get_metric, self.baseline_runs))

    def compute_ratio(self, metric: str = "requests_per_second") -> float:
        yolod_mean, baseline_mean = self.compute_means(metric)
        return yolod_mean / baseline_mean


@dataclass(frozen=True)
class EngineThroughput:
    """Images per second through the server, and through yolod's engine alone."""

    served: float
    engine_only: float
    baseline_input: float  # the engine at the baselines' input size
    baseline_network: float  # the engine at that size, with the baselines' network


def find_lowest_speedup(
    pairs: Iterable[PairedRuns], input_name: str, *baseline_names: str
) -> PairedRuns:
    """Return the pair on `input_name` in which yolod leads one of `baseline_names` least."""
    matches = (
        pair
        for pair in pairs
        if pair.input_name == input_name and pair.baseline_name in baseline_names
    )
    return min(matches, key=PairedRuns.compute_ratio)


def find_fastest(
    results: Iterable[SweepResult], input_name: str, *server_names: str
) -> SweepResult:
    """Return the result with the highest throughput on `input_name` among `server_names`."""
    matches = (
        result
        for result in results
        if result.input_name == input_name and result.server_name in server_names
    )
    return max(matches, key=lambda result: result.load.requests_per_second)
