"""From a command line to a workload on GKE."""
