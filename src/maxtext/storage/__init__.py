"""Reads and writes disks, buckets and the Hugging Face hub, with retries, atomic writes and leases. It needs no JAX."""
