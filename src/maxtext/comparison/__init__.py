"""Comparing the metrics of two runs. Nothing here imports JAX."""
