"""Interleaved measurements, so that drift in the machine's speed affects both sides of a ratio."""

from collections.abc import Callable


def run_interleaved[Value](
    *measurements: Callable[[], Value], round_count: int = 3
) -> list[list[Value]]:
    """Return the results of each measurement. The first also runs last, to cancel linear drift."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    results = list(map(list, zip(*rounds, strict=True)))
    results[0].append(measurements[0]())
    return results
