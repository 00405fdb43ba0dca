"""Parses a metrics file into records: JSON lines, or the CSV that Weights & Biases exports."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from maxtext.errors import InputError, brief, note

STEP_NAMES = ("step", "_step", "global_step")


def numbered_records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each record of an open file, after its line number. The file's name tells its format."""
    return _csv_records(path, file) if path.suffix.lower() == ".csv" else _json_records(path, file)


def _json_records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the line number and the object of each line of a JSONL file."""
    for number, line in enumerate(file, start=1):
        if line.isspace():
            continue
        if not isinstance(record := _parsed(line), dict):
            if number > 1 and not line.endswith(("\n", "\r")):
                note(f"the last line of {path} is cut short, and is left out")
                return
            raise InputError(f"{path}, line {number}, is not a JSON object. A CSV file's name ends in .csv.")
        yield number, record


def _parsed(line: str) -> Any:
    """Returns a line's JSON value, or None if it has none.

    Pydantic's parser is faster, and Python's accepts more, such as a lone surrogate.
    """
    try:
        return from_json(line)
    except ValueError:
        with suppress(ValueError, RecursionError):
            return json.loads(line, parse_int=float)
    return None


def _csv_rows(path: Path, file: IO[str]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(file)
    try:
        yield from ((reader.line_num, row) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from error


def _csv_records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the line number and the values of each row of a Weights & Biases export.

    A chart's export calls its columns "RUN - METRIC", and adds __MIN and __MAX of each.
    """
    rows = _csv_rows(path, file)
    header = [cell.strip() for _, row in itertools.islice(rows, 1) for cell in row]
    if header and not any(name.lower() in STEP_NAMES for name in header):
        raise InputError(
            f"{path} needs a first row with a Step column, and commas between cells. It has {brief(header)}."
        )
    run_names = {name.rpartition(" - ")[0] for name in header if " - " in name}
    if len(run_names) > 1:
        raise InputError(f"{path} holds several runs ({brief(', '.join(sorted(run_names)))}). Export one.")
    names = [re.sub(r".* - ", "", name) for name in header]
    if twice := [name for name in names if "/" in name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns for {twice[0]}. Keep one.")
    read = [("/" in name or name.lower() in STEP_NAMES) and not name.endswith(("__MIN", "__MAX")) for name in names]
    for line, row in rows:
        if "".join(row[len(names) :]).strip():
            raise InputError(f"{path}, line {line}, has more cells than the first row. Write decimals with a point.")
        record = {}
        for name, cell in itertools.compress(zip(names, row, strict=False), read):
            if cell.strip():
                try:
                    record[name] = float(cell)
                except ValueError as error:
                    raise InputError(
                        f"{path}, line {line}: {name} is {brief(cell, 40)!r}, not a plain number."
                    ) from error
        yield line, record
