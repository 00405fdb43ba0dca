"""Compares the metrics of runs. Nothing here imports JAX."""
