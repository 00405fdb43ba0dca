"""Writes and reads the settings, metrics and status in a run's folder, which `compare` and `sweep` rely on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from maxtext.configs.budget import derived_keys
from maxtext.configs.schema import Config, Run
from maxtext.errors import CommandError, InputError, brief, warn
from maxtext.metrics.json_lines import MetricsFile
from maxtext.metrics.report import Record, Writer, send
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path

METRICS, CONFIG, STATUS = "metrics.jsonl", "resolved_config.yml", "last_status.json"
STARTED, STOPPED, FAILED, FINISHED, DIVERGED = "started", "stopped", "failed", "finished", "diverged"
STATUS_TYPES = {"status": str, "message": str, "device_kind": str, "devices": int, "slices": int, "inputs": dict}
TAIL_BYTES = 2**19
# This comments out a key that would clash with the one that it follows from, if the file were run.
DERIVED = "# follows: "


class RunRecorder:
    """Writes a run's settings, metrics and status on the first host, and passes records on to the other writers."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        first_step: int,
        other_writers: Writer,
        machine: Mapping[str, Any] | None = None,
    ) -> None:
        """`folder` is the run's own, or its local mirror. The `machine` is recorded with the status."""
        self.folder, self.other_writers, self.enabled, self.machine = folder, other_writers, True, dict(machine or {})
        self.file: MetricsFile | None = None
        try:
            if needs_own_metrics(config):
                path = folder / METRICS
                self.file = access.with_retries(
                    path, lambda: MetricsFile(path, config.run_name, first_step, in_run=True)
                )
            replace(folder / CONFIG, config_text(config).encode())
        except InputError as error:  # A run without checkpoints needs no folder.
            warn(f"{error} This run keeps no records in its folder, as with keep_run_records=false.")
            self.enabled = False
        self.mark(STARTED, "")

    def write(self, step: int, record: Record) -> None:
        self.other_writers(step, record)
        if self.file:
            send(self.file.write, step, record)

    def mark(self, status: str, message: str) -> None:
        """Records the run's status."""
        if self.enabled:
            _mark(self.folder, self.machine | {"status": status, "message": message})

    def close(self) -> None:
        if self.file:
            self.file.close()


def needs_own_metrics(config: Run) -> bool:
    """Returns whether the run's folder needs a metrics file, which it does unless metrics_file names that file."""
    own, given = config.run_directory / METRICS, user_path(config.metrics_file)
    if access.is_remote(own) or access.is_remote(given):
        return str(own) != str(given)
    return own.resolve() != given.resolve()


def config_text(config: Config) -> str:
    """Returns the text of a config file with every setting."""
    derived = derived_keys(config) | ({"lr_schedule_pace"} if config.lr_schedule_pace else set())  # A new run has none.
    lines = []
    for key, value in sorted(config.model_dump(mode="json").items()):
        line = yaml.safe_dump({key: value}, default_flow_style=True, width=2**30).strip()[1:-1]  # Without the braces.
        lines.append(DERIVED + line if key in derived else line)
    return "\n".join(lines) + "\n"


def settings_of(run: Path) -> dict[str, Any]:
    """Returns the settings with which a run last started. They are empty for a run that kept no records."""
    if not (content := access.read(run / CONFIG)):
        return {}
    try:
        return dict(yaml.safe_load(content.replace(b"\n" + DERIVED.encode(), b"\n")))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{run / CONFIG} does not hold a run's settings. Restore or remove it.") from error


def config_of(run: Path) -> Config | None:
    """Returns the config with which a run last started, or None if it kept no records."""
    known = {key: value for key, value in settings_of(run).items() if key in Config.model_fields}
    try:
        return Config.model_validate(known) if known else None
    except ValueError as error:
        raise InputError(f"{run / CONFIG} does not hold a run's settings. Restore or remove it.") from error


def last_steps(run: Path) -> list[dict[str, Any]]:
    """Returns the records of the last training steps in a run's metrics, without reading all of a long file."""
    file, recent = run / METRICS, []
    for line in buckets.tail(file, TAIL_BYTES).splitlines() if access.is_file(file) else ():
        with suppress(ValueError, TypeError):  # The first and the last line can be incomplete.
            if "perf/total_tokens" in (record := dict(json.loads(line))):
                recent.append(record)
    return recent


def status_of(run: Path) -> tuple[str, str]:
    """Returns a run's status and its message. Both are empty for a run that has not started."""
    found = read_status(run)
    return found.get("status", ""), found.get("message", "")


def read_status(run: Path) -> dict[str, Any]:
    """Returns a run's status file, which can lack any of `STATUS_TYPES`. One that is absent or cut short is empty."""
    found: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        found = dict(json.loads(access.read(run / STATUS) or b""))
    for key, value in found.items():
        if key in STATUS_TYPES and (type(value) is not STATUS_TYPES[key] or (type(value) is int and value < 1)):
            raise InputError(f"{run / STATUS} has an invalid {key}: {brief(json.dumps(value))}. Restore or remove it.")
    return found


def mark_ended(run: Path, status: str, message: str = "") -> None:
    """Records how a run has ended, unless it is marked as finished or diverged."""
    found = read_status(run)
    if found.get("status") in (STARTED, STOPPED, FAILED):
        _mark(run, found | {"status": status, "message": message})


def replace(path: Path, content: bytes) -> None:
    """Replaces a file's content atomically, with retries."""

    def attempt() -> None:
        if not access.is_remote(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with buckets.atomic_write(path if access.is_remote(path) else path.resolve()) as temporary:
            temporary.write_bytes(content)

    access.with_retries(path, attempt)


def _mark(run: Path, facts: dict[str, Any]) -> None:
    try:
        replace(run / STATUS, (json.dumps(facts) + "\n").encode())
    except CommandError as error:
        warn(f"The run has {facts['status']}, which could not be recorded. {error}")
