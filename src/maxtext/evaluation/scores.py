"""The scores of `maxtext eval`: their table, and how they join a run's own metrics."""

import fcntl
import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maxtext.configs.files import user_path
from maxtext.errors import note
from maxtext.metrics.json_lines import with_additions
from maxtext.metrics.records import METRICS, replace
from maxtext.metrics.report import Record
from maxtext.metrics.tables import aligned
from maxtext.storage import access

ERROR = "_stderr"


def table(results: Mapping[str, Record]) -> str:
    """A line for each metric of one set of weights, or a column for each step of a run."""
    names = [name for name in dict.fromkeys(x for each in results.values() for x in each) if not name.endswith(ERROR)]
    rows = [["Metric", *(f"Step {path.rpartition('/')[2]}" if len(results) > 1 else "Value" for path in results)]]
    rows += [[name, *(shown(record, name) for record in results.values())] for name in names]
    return "\n".join(aligned(rows))


def shown(record: Record, name: str) -> str:
    if name not in record:
        return ""
    return f"{record[name]:.4f}" + (f" ±{record[name + ERROR]:.4f}" if name + ERROR in record else "")


class Book:
    """RUN/evaluations/STEP.json has each record of a step, with fingerprints of what was asked and of the weights."""

    def __init__(self, run: Path, name: str, given: str, own: str, is_training: bool, asked: Mapping[str, str]) -> None:
        """`given` is this job's metrics_file, and `own` the run's."""
        self.run, self.run_name, self.is_training, self.asked = run, name, is_training, asked
        self.file = user_path(given or own) if given or own else None
        if self.file and not given and not (self.file.is_absolute() and access.is_file(self.file)):
            note(f"to add the scores to the run's metrics_file={own}, give that key its present path")
            self.file = None
        if self.file:
            with_additions(access.read(self.file) or b"", self.file, name, {})  # It refuses another's file.

    def missing(self, step: int, weights: str) -> list[str]:
        stored = {name: (entry["asked"], entry["weights"]) for name, entry in self._stored(step).items()}
        missing = [name for name, asked in self.asked.items() if stored.get(name) != (asked, weights)]
        if again := [name for name in missing if name in stored]:
            note(
                f"step {step} has scores of {', '.join(again)} from other data, settings or weights. They are replaced"
            )
        return missing

    def write(self, step: int, weights: str, records: Mapping[str, Record]) -> None:
        # TensorBoard reads only the newest file of a folder further, so that of a live run must stay the newest.
        folder = self.run / "tensorboard" / "evaluations" if self.is_training else self.run / "tensorboard"
        name, events = _events(step, {name: value for record in records.values() for name, value in record.items()})
        replace(folder / name, events)
        new = {name: {"asked": self.asked[name], "weights": weights, "record": records[name]} for name in records}
        replace(self._path(step), json.dumps(self._stored(step) | new, indent=2).encode())

    def published(self, last: int) -> dict[int, Record]:
        """The records up to this step, also of checkpoints that are gone by now. They join the metrics_file."""
        records: dict[int, Record] = {}
        steps = (int(path.stem) for path in access.children(self.run / "evaluations") if path.stem.isdecimal())
        for step in sorted(step for step in steps if step <= last):
            for name, entry in self._stored(step).items():
                if entry["asked"] == self.asked.get(name):
                    records[step] = records.get(step, {}) | entry["record"]
        own = self.run / METRICS
        for file in dict.fromkeys(filter(None, [self.file, own if access.is_file(own) else None])):
            with ExitStack() as stack:
                if self.is_training or not _lock(file, stack):
                    note(f"the run is writing {file}. Once it has ended, the same command adds the scores to that")
                    continue
                earlier = access.read(file) or b""
                if (content := with_additions(earlier, file, self.run_name, records, file == own)) != earlier:
                    replace(file, content)
        return records

    def _path(self, step: int) -> Path:
        return self.run / "evaluations" / f"{step}.json"

    def _stored(self, step: int) -> dict[str, Any]:
        with suppress(ValueError):  # Then it is scored again.
            return json.loads(access.read(self._path(step)) or b"{}")
        return {}


def _lock(path: Path, stack: ExitStack) -> bool:
    """As a run does while it writes."""
    try:
        fcntl.flock(stack.enter_context(open(str(path), "rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
    except OSError as error:  # Others are a file that is new or in a bucket, or a mount without locks.
        return not isinstance(error, BlockingIOError)
    return True


def _events(step: int, record: Record) -> tuple[str, bytes]:
    """The name and the content of a file for TensorBoard."""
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
