"""Baseline servers to compare yolod with. `python -m benchmarks.baselines` runs one."""
