"""Benchmarks of real server processes over loopback. See docs/performance.md."""
