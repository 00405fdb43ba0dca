"""What every run keeps in its folder, so that `compare` and `sweep` need nothing else: settings, metrics and status."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from maxtext.configs.budget import derived_keys
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config, Run
from maxtext.errors import CommandError, InputError, warn
from maxtext.metrics.json_lines import File
from maxtext.metrics.report import Record, Writer, send
from maxtext.storage import access, buckets

METRICS, CONFIG, STATUS = "metrics.jsonl", "resolved_config.yml", "last_status.json"
STARTED, FINISHED, DIVERGED = "started", "finished", "diverged"
DERIVED = "# follows: "  # Before a key that would clash with the one that it follows from, if the file were run.


class Keeper:
    """For the first host. `folder` is local: the run's own, or the mirror of one in a bucket."""

    def __init__(
        self, config: Config, folder: Path, first_step: int, others: Writer, machine: Mapping[str, Any] | None = None
    ) -> None:
        """The `machine` is recorded with the status."""
        self.folder, self.others, self.kept, self.machine = folder, others, True, dict(machine or {})
        self.file: File | None = None
        try:
            if needs_own_metrics(config):
                path = folder / METRICS
                self.file = access.with_retries(path, lambda: File(path, config.run_name, first_step, in_run=True))
            replace(folder / CONFIG, config_text(config).encode())
        except InputError as error:  # A run without checkpoints needs no folder.
            warn(f"{error} This run keeps no records in its folder, as with keep_run_records=false.")
            self.kept = False
        self.mark(STARTED, "")

    def write(self, step: int, record: Record) -> None:
        self.others(step, record)
        if self.file:
            send(self.file.write, step, record)

    def mark(self, status: str, message: str) -> None:
        if self.kept:
            _mark(self.folder, self.machine | {"status": status, "message": message})

    def close(self) -> None:
        if self.file:
            self.file.close()


def needs_own_metrics(config: Run) -> bool:
    """Not if metrics_file names that very file."""
    own, given = config.run_directory / METRICS, user_path(config.metrics_file)
    return str(own) != str(given) and (
        access.is_remote(own) or access.is_remote(given) or own.resolve() != given.resolve()
    )


def config_text(config: Config) -> str:
    """A config file with every setting."""
    derived = derived_keys(config)
    lines = (
        DERIVED * (key in derived) + yaml.safe_dump({key: value}, default_flow_style=True, width=2**30).strip()[1:-1]
        for key, value in sorted(config.model_dump(mode="json").items())
    )
    return "\n".join(lines) + "\n"


def settings_of(run: Path) -> dict[str, Any]:
    """Those with which it last started. None are known of a run that kept no records."""
    if not (content := access.read(run / CONFIG)):
        return {}
    try:
        return dict(yaml.safe_load(content.replace(b"\n" + DERIVED.encode(), b"\n")))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{run / CONFIG} does not hold a run's settings. Restore or remove it.") from error


def config_of(run: Path) -> Config | None:
    known = {key: value for key, value in settings_of(run).items() if key in Config.model_fields}
    try:
        return Config.model_validate(known) if known else None
    except ValueError as error:
        raise InputError(f"{run / CONFIG} does not hold a run's settings. Restore or remove it.") from error


def status_of(run: Path) -> tuple[str, str]:
    """With its message. Both are empty for a run that has not started."""
    found = last_start(run)
    return found.get("status", ""), found.get("message", "")


def last_start(run: Path) -> dict[str, Any]:
    """Its status, message, device_kind, devices and slices, if they are known."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(access.read(run / STATUS) or b""))
    return {}


def mark_finished(run: Path) -> None:
    """A kill can have come between its last checkpoint and the mark."""
    if (found := last_start(run)).get("status") == STARTED:
        _mark(run, found | {"status": FINISHED})


def replace(path: Path, content: bytes) -> None:
    def attempt() -> None:
        if not access.is_remote(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with buckets.written_whole(path if access.is_remote(path) else path.resolve()) as draft:
            draft.write_bytes(content)

    access.with_retries(path, attempt)


def _mark(run: Path, facts: dict[str, Any]) -> None:
    try:
        replace(run / STATUS, (json.dumps(facts) + "\n").encode())
    except CommandError as error:
        warn(f"The run has {facts['status']}, which could not be recorded. {error}")
