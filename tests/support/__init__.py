"""The harness, fakes and sample data that tests and benchmarks share."""
