"""Disks, buckets and the Hugging Face hub: retries, globs, atomic writes and leases. Nothing here imports JAX."""
