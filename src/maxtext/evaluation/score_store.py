"""Stores the scores that `maxtext eval` computes for a run's checkpoints, and adds them to the run's metrics."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maxtext.errors import note
from maxtext.metrics.json_lines import try_lock, with_additions
from maxtext.metrics.records import METRICS, replace
from maxtext.metrics.report import Record
from maxtext.storage import access
from maxtext.storage.paths import user_path


class ScoreStore:
    """Keeps each step's scores in RUN/evaluations/STEP.json, with fingerprints of the evaluation and the weights."""

    def __init__(
        self,
        run: Path,
        name: str,
        metrics_file: str,
        run_metrics_file: str,
        is_training: bool,
        asked: Mapping[str, str],
    ) -> None:
        """`metrics_file` is this job's setting. `asked` has the fingerprint of each evaluation, by name."""
        self.run, self.run_name, self.is_training, self.asked = run, name, is_training, asked
        self.file = user_path(metrics_file or run_metrics_file) if metrics_file or run_metrics_file else None
        if self.file and not metrics_file and not (self.file.is_absolute() and access.is_file(self.file)):
            note(f"to add the scores to the run's metrics_file={run_metrics_file}, give that key its present path")
            self.file = None
        if self.file:
            with_additions(access.read(self.file) or b"", self.file, name, {})  # It refuses another's file.

    def missing(self, step: int, weights: str) -> list[str]:
        """Returns the evaluations that a step lacks, or has only for other data, settings or `weights`."""
        stored = {name: (entry["asked"], entry["weights"]) for name, entry in self._stored(step).items()}
        missing = [name for name, asked in self.asked.items() if stored.get(name) != (asked, weights)]
        if stale := [name for name in missing if name in stored]:
            note(
                f"step {step} has scores of {', '.join(stale)} from other data, settings or weights. They are replaced"
            )
        return missing

    def write(self, step: int, weights: str, records: Mapping[str, Record]) -> None:
        """Stores a step's new scores, and sends them to TensorBoard."""
        # TensorBoard reads only the newest file of a folder further, so that of a live run must stay the newest.
        folder = self.run / "tensorboard" / "evaluations" if self.is_training else self.run / "tensorboard"
        name, events = _events(step, {name: value for record in records.values() for name, value in record.items()})
        replace(folder / name, events)
        new = {name: {"asked": self.asked[name], "weights": weights, "record": records[name]} for name in records}
        replace(self._path(step), json.dumps(self._stored(step) | new, indent=2).encode())

    def publish(self, last: int) -> dict[int, Record]:
        """Adds the scores up to step `last` to the metrics files, and returns them. Pruned steps count too."""
        records: dict[int, Record] = {}
        steps = (int(path.stem) for path in access.children(self.run / "evaluations") if path.stem.isdecimal())
        for step in sorted(step for step in steps if step <= last):
            for name, entry in self._stored(step).items():
                if entry["asked"] == self.asked.get(name):
                    records[step] = records.get(step, {}) | entry["record"]
        run_metrics = self.run / METRICS
        files = [self.file] if self.file else []
        if run_metrics not in files and access.is_file(run_metrics):
            files.append(run_metrics)
        for file in files:
            with ExitStack() as stack:
                if self.is_training or not _lock(file, stack):
                    note(f"the run is writing {file}. Once it has ended, the same command adds the scores to that")
                    continue
                earlier = access.read(file) or b""
                content = with_additions(earlier, file, self.run_name, records, in_run=file == run_metrics)
                if content != earlier:
                    replace(file, content)
        return records

    def _path(self, step: int) -> Path:
        return self.run / "evaluations" / f"{step}.json"

    def _stored(self, step: int) -> dict[str, Any]:
        with suppress(ValueError):  # Then it is scored again.
            return json.loads(access.read(self._path(step)) or b"{}")
        return {}


def _lock(path: Path, stack: ExitStack) -> bool:
    """Locks a metrics file until `stack` closes, as a run does. Returns False if a run is writing it."""
    try:
        file = stack.enter_context(open(str(path), "rb"))  # noqa: SIM115
    except OSError:  # The file is new, or in a bucket.
        return True
    return try_lock(file.fileno())


def _events(step: int, record: Record) -> tuple[str, bytes]:
    """Returns the name and the content of a TensorBoard file with one record."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import scalar

    with TemporaryDirectory() as folder:
        events = EventsWriter(f"{folder}/events", f".{time.time_ns()}")
        for name, value in record.items():
            events.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        events.close()
        (file,) = Path(folder).iterdir()
        return file.name, file.read_bytes()
