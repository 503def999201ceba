"""The CUDA tests and the server comparison for a GPU host. `benchmarks/gpu` runs them."""
