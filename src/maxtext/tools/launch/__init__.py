"""Turns a command line into a workload on GKE or a job of Slurm."""
