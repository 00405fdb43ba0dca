"""Formats evaluation scores as text."""

from collections.abc import Mapping

from maxtext.metrics.report import Record
from maxtext.metrics.tables import aligned

STDERR_SUFFIX = "_stderr"


def table(results: Mapping[str, Record]) -> str:
    """Returns a table with a line for each metric, and a column for each set of weights."""
    names = dict.fromkeys(name for record in results.values() for name in record if not name.endswith(STDERR_SUFFIX))
    headings = [f"Step {path.rpartition('/')[2]}" if len(results) > 1 else "Value" for path in results]
    lines = [[name, *(format_score(record, name) for record in results.values())] for name in names]
    return "\n".join(aligned([["Metric", *headings], *lines]))


def format_score(record: Record, name: str) -> str:
    """Returns a metric with its standard error if it has one, or an empty string if the record lacks the metric."""
    if name not in record:
        return ""
    error = f" ±{record[name + STDERR_SUFFIX]:.4f}" if name + STDERR_SUFFIX in record else ""
    return f"{record[name]:.4f}{error}"
