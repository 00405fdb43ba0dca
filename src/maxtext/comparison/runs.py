"""Reads a run's metrics, ours, MaxText's or OLMo-core's, into our names and our 0-based steps."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from maxtext import storage
from maxtext.errors import InputError, brief, note
from maxtext.metrics.records import METRICS

Run = dict[str, dict[int, float]]  # Metric to step to value.
STEP_NAMES = ("step", "_step", "global_step")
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


def read_run(path: Path, first_step: int | None = None) -> Run:
    """`first_step` is the number that the file gives to the first update. By default its names tell."""
    if storage.is_folder(path):
        files = [file for file in storage.children(path) if file.suffix == ".jsonl"]
        files = [file for file in files if file.name == METRICS] or files
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} .jsonl files. Give the run's metrics_file itself.")
        path = files[0]
    return storage.patiently(path, lambda: _read(path, first_step))


def _read(path: Path, first_step: int | None) -> Run:
    run: Run = {}
    run_names = set()
    with path.open(encoding="utf-8-sig", newline="") as file:
        for line, record in (_csv_records if path.suffix.lower() == ".csv" else _json_records)(path, file):
            steps = [value for name, value in record.items() if name.lower() in STEP_NAMES]
            if not steps or not _is_number(steps[0]) or steps[0] % 1:
                raise InputError(f"{path}, line {line}, has no whole step. Each record needs a step or _step field.")
            for name, value in record.items():
                if "/" in name and _is_number(value):  # A step that was repeated after a resume has its last value.
                    run.setdefault(name, {})[int(steps[0])] = value
                elif isinstance(value, str) and name.startswith(("learning/", "eval/", *OLMO_PREFIXES)):
                    raise InputError(f"{path}, line {line}: {name} is the text {brief(value, 40)!r}, not a number.")
            run_names.add(str(record.get("run_name", "")))
    if len(run_names - {""}) > 1:
        raise InputError(f"{path} holds several runs ({brief(', '.join(sorted(run_names)))}). Keep the lines of one.")
    if "learning/ce_loss" not in run and (with_z := run.get("learning/lm_loss")):  # MaxText logs no ce_loss.
        z_loss = run.get("learning/z_loss", {})
        run["learning/ce_loss"] = {step: loss - z_loss.get(step, 0) for step, loss in with_z.items()}
    if not run:
        raise InputError(f"{path} holds no metrics. Give a file of JSON lines, or a Weights & Biases CSV export.")
    if first_step is None:
        first_step = int(any(name.startswith(OLMO_PREFIXES) for name in run))
        if not first_step and not any(name.startswith("learning/") for name in run):
            raise InputError(f"The names in {path} do not say whose steps these are. Give --first-steps, as in 0 1.")
    return {_our_name(name): {step - first_step: x for step, x in values.items()} for name, values in run.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, float)


def _our_name(name: str) -> str:
    if name in OLMO_NAMES or not name.startswith("train/"):
        return OLMO_NAMES.get(name, name)
    return "learning/" + name.removeprefix("train/").lower().replace(" ", "_")


def _json_records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        try:
            record = dict(json.loads(line, parse_int=float).items())
        except (ValueError, AttributeError, RecursionError) as error:
            if number > 1 and not line.endswith(("\n", "\r")):
                note(f"the last line of {path} is cut short, and is left out")
                return
            raise InputError(f"{path}, line {number}, is not a JSON object. A CSV file's name ends in .csv.") from error
        # Weights & Biases writes numbers that JSON lacks as text.
        yield number, {name: float(x) if x in ("NaN", "Infinity", "-Infinity") else x for name, x in record.items()}


def _csv_records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """A chart's export calls its columns "RUN - METRIC", and adds __MIN and __MAX of each."""
    reader = csv.reader(file)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from error
    header = [cell.strip() for cell in rows[0][1]] if rows else []
    if rows and not any(name.lower() in STEP_NAMES for name in header):
        raise InputError(
            f"{path} needs a first row with a Step column, and commas between cells. It has {brief(header)}."
        )
    owners = {name.rpartition(" - ")[0] for name in header if " - " in name}
    if len(owners) > 1:
        raise InputError(f"{path} holds several runs ({brief(', '.join(sorted(owners)))}). Export one.")
    names = [re.sub(r".* - ", "", name) for name in header]
    if twice := [name for name in names if "/" in name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns for {twice[0]}. Keep one.")
    for line, row in rows[1:]:
        if "".join(row[len(names) :]).strip():
            raise InputError(f"{path}, line {line}, has more cells than the first row. Write decimals with a point.")
        record = {}
        for name, cell in zip(names, row, strict=False):
            if cell.strip() and ("/" in name or name.lower() in STEP_NAMES) and not name.endswith(("__MIN", "__MAX")):
                try:
                    record[name] = float(cell)
                except ValueError as error:
                    raise InputError(
                        f"{path}, line {line}: {name} is {brief(cell, 40)!r}, not a plain number."
                    ) from error
        yield line, record
