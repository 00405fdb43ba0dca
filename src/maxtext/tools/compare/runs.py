"""Reads a run's metrics, ours, MaxText's or OLMo-core's, into our names and our 0-based steps."""

import math
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from maxtext.errors import InputError, brief
from maxtext.metrics.records import METRICS
from maxtext.storage import access
from maxtext.tools.compare.formats import STEP_NAMES, numbered_records
from maxtext.tools.compare.series import Series

Run = dict[str, dict[int, float]]  # Metric to step to value.
Metrics = dict[str, Series]  # Metric to series, which is on disk, for a run of any length.
# Records grouped by their fields' names. Each has its values, and then its line number.
Records = dict[tuple[str, ...], list[tuple[Any, ...]]]
CHUNK_VALUES = 2**17
LARGEST_STEP = 2**53
NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # Weights & Biases writes numbers that JSON lacks as text.
OLMO_NAMES = {
    "train/CE loss": "learning/ce_loss",
    "train/PPL": "learning/ce_perplexity",
    "train/masked instances (%)": "learning/masked_instance_fraction",
    "optim/total grad norm": "learning/raw_grad_norm",
    "optim/LR (group 0)": "learning/current_learning_rate",
    "throughput/total tokens": "perf/total_tokens",
    "throughput/total petaflops": "perf/total_petaflops",
}
OLMO_PREFIXES = ("train/", "optim/", "throughput/")


def read_run(path: Path) -> Run:
    """Returns all of a run's metrics in memory."""
    with tempfile.TemporaryFile() as scratch:
        return {
            name: {
                step: x for steps, xs in series.blocks() for step, x in zip(steps.tolist(), xs.tolist(), strict=True)
            }
            for name, series in read_metrics(path, scratch).items()
        }


def read_metrics(
    path: Path, scratch: IO[bytes], first_step: int | None = None, wanted: Callable[[str], bool] = bool
) -> Metrics:
    """Returns the `wanted` metrics, and keeps their values in the file `scratch`.

    `first_step` is the number that the file gives to the first update. Without it, the metrics' names tell which
    trainer numbered the steps.
    """
    if access.is_folder(path):
        files = [file for file in access.children(path) if file.suffix == ".jsonl"]
        files = [file for file in files if file.name == METRICS] or files
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} .jsonl files. Give the run's metrics_file itself.")
        path = files[0]
    return access.with_retries(path, lambda: _Reader(path, scratch, wanted).read(first_step))


class _Reader:
    """Reads a metrics file. It turns a chunk of records at a time into columns, which is faster than value by value."""

    def __init__(self, path: Path, scratch: IO[bytes], wanted: Callable[[str], bool]) -> None:
        self.path, self.scratch, self.wanted = path, scratch, wanted
        self.metrics: Metrics = {}
        self.names, self.run_names = set[str](), set[str]()

    def read(self, first_step: int | None) -> Metrics:
        path, metrics = self.path, self.metrics
        with path.open(encoding="utf-8-sig", newline="") as file:
            chunk: Records = {}
            size = 0
            for line, record in numbered_records(path, file):
                if record.get("learning/total_weights") == 0:  # MaxText, and stored runs, log 0 for no target.
                    record = {
                        name: x for name, x in record.items() if not re.match("learning/.*(loss|perplexity)", name)
                    }
                chunk.setdefault(tuple(record), []).append((*record.values(), line))
                size += len(record) + 1
                if size >= CHUNK_VALUES:
                    self._add(chunk)
                    chunk, size = {}, 0
            self._add(chunk)
        if not self.names:
            raise InputError(f"{path} holds no metrics. Give a file of JSON lines, or a Weights & Biases CSV export.")
        if "learning/ce_loss" not in metrics and "learning/lm_loss" in metrics:  # MaxText logs no ce_loss.
            metrics["learning/ce_loss"] = _subtract(metrics["learning/lm_loss"], metrics.get("learning/z_loss"))
        if first_step is None:
            first_step = int(any(name.startswith(OLMO_PREFIXES) for name in self.names))
            if not first_step and not any(name.startswith("learning/") for name in self.names):
                raise InputError(
                    f"The names in {path} do not say whose steps these are. Give --first-steps, as in 0 1."
                )
        return {_our_name(name): series.shifted(-first_step) for name, series in metrics.items()}

    def _add(self, chunk: Records) -> None:
        """Appends a chunk of records to the series of their metrics."""
        parts: dict[str, list[tuple[np.ndarray, ...]]] = {}
        for names, rows in chunk.items():
            *cells, numbers = zip(*rows, strict=True)
            columns, lines = dict(zip(names, cells, strict=True)), np.array(numbers)
            steps = self._steps(columns, lines)
            self.run_names |= set(map(str, columns.get("run_name", ())))
            for name in (name for name in names if "/" in name):
                values, present = self._numbers(name, columns[name], lines)
                if present.any():
                    self.names.add(name)
                    if self.wanted(_our_name(name)):
                        parts.setdefault(name, []).append((lines[present], steps[present], values[present]))
        if len(run_names := sorted(self.run_names - {""})) > 1:
            raise InputError(f"{self.path} holds several runs ({brief(', '.join(run_names))}). Keep the lines of one.")
        for name, pieces in parts.items():
            lines, steps, values = map(np.concatenate, zip(*pieces, strict=True))
            order = np.argsort(lines, kind="stable")  # A step that was repeated after a resume has its last value.
            self.metrics.setdefault(name, Series(self.scratch)).add(steps[order], values[order])

    def _steps(self, columns: dict[str, tuple[Any, ...]], lines: np.ndarray) -> np.ndarray:
        """Returns the step of each record, and refuses a record that has none."""
        name = next((name for name in columns if name.lower() in STEP_NAMES), "")
        steps, _ = self._numbers(name, columns.get(name, [None] * len(lines)), lines)
        whole = (np.abs(steps) <= LARGEST_STEP) & (steps == np.floor(steps))
        if not whole.all():
            raise InputError(
                f"{self.path}, line {lines[~whole][0]}, has no whole step. Each record needs a step or _step field."
            )
        return steps

    def _numbers(self, name: str, column: Sequence[Any], lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the column with NaN for each cell that is no number, and a mask of the cells that are numbers."""
        with suppress(OverflowError):
            if set(map(type, column)) <= {int, float}:
                return np.array(column, np.float64), np.ones(len(column), bool)
        present = np.array([type(cell) in (int, float) or cell in NOT_FINITE for cell in column])
        if name.startswith(("learning/", "eval/", *OLMO_PREFIXES)):
            for index in np.flatnonzero(~present).tolist():
                if isinstance(column[index], str):
                    text = brief(column[index], 40)
                    raise InputError(f"{self.path}, line {lines[index]}: {name} is the text {text!r}, not a number.")
        cells = zip(column, present, strict=True)
        return np.array([float(str(cell)) if is_number else math.nan for cell, is_number in cells]), present


def _subtract(total: Series, part: Series | None) -> Series:
    """Returns `total` minus `part`. A step that `part` lacks counts as 0 there."""
    rest = Series(total.file)
    for steps, values in total.blocks():
        if part:
            others, amounts = part.between(steps[0], steps[-1] + 1)
            _, here, there = np.intersect1d(steps, others, assume_unique=True, return_indices=True)
            with np.errstate(invalid="ignore"):
                values[here] -= amounts[there]
        rest.add(steps, values)
    return rest


def _our_name(name: str) -> str:
    """Translates the name of one of OLMo-core's metrics, and leaves any other as it is."""
    if name in OLMO_NAMES or not name.startswith("train/"):
        return OLMO_NAMES.get(name, name)
    return "learning/" + name.removeprefix("train/").lower().replace(" ", "_")
