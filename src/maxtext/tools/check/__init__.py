"""Tries a job on the devices that are here: its kernels, its collectives, its store and its speed."""
