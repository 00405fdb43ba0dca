"""Predicts a job's memory, traffic and speed from formulas. docs/planner.md has the method and its errors."""

from maxtext.planner.analysis import Analysis, analyze_cluster
from maxtext.planner.inputs import Cluster, Parallelism, Training, cluster_64gpu, single_node_8gpu
from maxtext.specs.hardware import Chip

__all__ = [
    "Analysis",
    "Chip",
    "Cluster",
    "Parallelism",
    "Training",
    "analyze_cluster",
    "cluster_64gpu",
    "single_node_8gpu",
]
