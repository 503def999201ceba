"""The HTTP layer. No module here imports torch."""
