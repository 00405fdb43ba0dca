"""Writes metrics and traces that are meant for a bucket locally and uploads them, as buckets cannot append.

An upload that fails is tried again later. It never ends the run, and holds up a checkpoint only for a moment.
"""

import io
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from maxtext.configs.schema import Run
from maxtext.errors import CommandError, InputError, Unavailable, accessing, warn
from maxtext.metrics import records
from maxtext.metrics.json_lines import records_to_keep
from maxtext.metrics.weights_and_biases import OFFLINE_FILES
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path

PERIOD_SECONDS = 60
WAIT_SECONDS = 10  # A checkpoint waits this long for an upload. By default, a pod has 30 seconds after its SIGTERM.


class Mirror:
    """Keeps local copies of a run's outputs in buckets. Its `config` has only local paths, for the writers."""

    def __init__(self, config: Run, with_metrics: bool) -> None:
        """With `with_metrics`, it also fetches the metrics files, so that the writers can append to them."""
        self.closed, self.busy = threading.Event(), threading.Lock()
        self.targets: dict[Path, Path] = {}  # The bucket folder for each local folder.
        self.patterns: dict[Path, str] = {}  # For the folders of which only some files are uploaded.
        self.sent: dict[Path, Any] = {}  # The stamp that each file had at its last upload.
        self.config, self.failing, self.last_upload = config, False, threading.Thread()
        target = user_path(config.metrics_file if with_metrics else "")
        remote = with_metrics and access.is_remote(target)
        earlier = (access.read(target) or b"") if remote else b""
        if earlier:
            records_to_keep(io.BytesIO(earlier), target, sys.maxsize, config.run_name)  # It refuses another's file.
        self.folder = Path(tempfile.mkdtemp())
        if remote:
            file = self.folder / "metrics" / target.name
            self._fetch(file, earlier)
            self.targets[file.parent] = target.parent
            self.config = self.config.updated({"metrics_file": str(file)})
        self.records = config.run_directory  # Where the run's own records are written.
        if access.is_remote(config.run_directory):
            self.records = self.folder / "records"
            self.targets[self.records] = config.run_directory
            if with_metrics and config.keep_run_records and records.needs_own_metrics(config):
                self._fetch(self.records / records.METRICS, access.read(config.run_directory / records.METRICS) or b"")
            self.config = self.config.updated({"base_output_directory": str(self.folder / "runs")})
            self.targets[self.config.tensorboard_dir] = config.tensorboard_dir
            self.targets[self.config.positions_dir] = config.positions_dir
            self.targets[self.config.run_directory / "wandb"] = config.run_directory / "wandb"
            self.patterns[self.config.run_directory / "wandb"] = OFFLINE_FILES
        if self.targets:
            threading.Thread(target=self._upload_periodically, daemon=True).start()

    def upload(self) -> None:
        """Uploads the files that have changed. Each checkpoint calls this, so that a resume finds all records."""
        if self.targets and not self.last_upload.is_alive():  # Behind one that stalls, it is no use to wait.
            self.last_upload = threading.Thread(target=self._try_upload, daemon=True)
            self.last_upload.start()
            self.last_upload.join(WAIT_SECONDS)

    def close(self) -> None:
        self.closed.set()
        try:
            access.with_retries("Uploading", self._send_all)
        except CommandError as error:
            warn(f"{_problem(error)} What was not uploaded stays in {self.folder}.")
        else:
            shutil.rmtree(self.folder)

    def _fetch(self, file: Path, content: bytes) -> None:
        """Writes the bucket's content of a file to the local copy, so that it can be appended to."""
        with accessing(file):
            file.parent.mkdir()
            file.write_bytes(content)
        self.sent[file] = buckets.stamp(file)

    def _upload_periodically(self) -> None:
        while not self.closed.wait(PERIOD_SECONDS):
            self._try_upload()

    def _try_upload(self) -> None:
        try:
            self._send_all()
            self.failing = False
        except CommandError as error:
            if not self.failing:
                warn(f"{_problem(error)} The run goes on, and tries again every {PERIOD_SECONDS} s.")
            self.failing = True

    def _send_all(self) -> None:
        """Uploads all folders. They can be in different buckets, so one's failure does not hold up the others."""
        failures = []
        with self.busy:
            for local, target in self.targets.items():
                try:
                    # Backwards, so that the copy of an earlier metrics_file is there before that is replaced,
                    # and a run's metrics before its status.
                    files = filter(Path.is_file, local.glob(self.patterns.get(local, "**/*")))
                    for file in sorted(files, reverse=True):
                        self._send(file, target.joinpath(*file.relative_to(local).parts))
                except CommandError as error:
                    failures.append(error)
        if failures:
            raise failures[0]

    def _send(self, file: Path, target: Any) -> None:
        if (stamp := buckets.stamp(file)) != self.sent.get(file):
            try:
                with accessing(f"Uploading {target}"):
                    target.fs.pipe_file(target.path, file.read_bytes())
            except CommandError:
                raise
            except Exception as error:  # The clients raise many kinds, and none may end the run.
                raise InputError(f"Uploading {target}: {error}.") from error
            self.sent[file] = stamp


def _problem(error: CommandError) -> str:
    return f"{error.problem}." if isinstance(error, Unavailable) else str(error)
