"""A bucket's files cannot be added to. Metrics and traces that are meant for one are written here, and uploaded.

An upload that fails is tried again later. It never ends the run, and holds up a checkpoint only for a moment.
"""

import io
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import CommandError, InputError, Unavailable, accessing, warn
from maxtext.metrics import records
from maxtext.metrics.json_lines import records_to_keep
from maxtext.metrics.weights_and_biases import OFFLINE_FILES
from maxtext.storage import access, buckets

PERIOD_SECONDS = 60
WAIT_SECONDS = 10  # Of a checkpoint for the upload before it. A pod has 30 by default after its SIGTERM.


class Mirror:
    def __init__(self, config: Run, with_metrics: bool) -> None:
        """`self.config` is for the writers, and has only local paths."""
        self.closed, self.busy = threading.Event(), threading.Lock()
        self.targets: dict[Path, Path] = {}  # Of local folders.
        self.patterns: dict[Path, str] = {}  # For the folders of which only some files are uploaded.
        self.sent: dict[Path, Any] = {}
        self.config, self.failing, self.last = config, False, threading.Thread()
        remote = with_metrics and buckets.is_remote(target := user_path(config.metrics_file))
        earlier = access.read(target) or b"" if remote else b""
        if earlier:
            records_to_keep(io.BytesIO(earlier), target, sys.maxsize, config.run_name)  # It refuses another's file.
        self.folder = Path(tempfile.mkdtemp())
        if remote:
            file = self.folder / "metrics" / target.name
            self._fetch(file, earlier)
            self.targets[file.parent] = target.parent
            self.config = self.config.updated({"metrics_file": str(file)})
        self.records = config.run_directory  # Where the run's own records are written.
        if buckets.is_remote(config.run_directory):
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
            threading.Thread(target=self._keep_up, daemon=True).start()

    def upload(self) -> None:
        """What has changed. Before each checkpoint too, so that a resumed run finds every earlier record."""
        if self.targets and not self.last.is_alive():  # Behind one that stalls, it is no use to wait.
            self.last = threading.Thread(target=self._try, daemon=True)
            self.last.start()
            self.last.join(WAIT_SECONDS)

    def close(self) -> None:
        self.closed.set()
        try:
            access.with_retries("Uploading", self._send_all)
        except CommandError as error:
            warn(f"{_problem(error)} What was not uploaded stays in {self.folder}.")
        else:
            shutil.rmtree(self.folder)

    def _fetch(self, file: Path, content: bytes) -> None:
        """Keeps what the bucket has already, to add to it."""
        with accessing(file):
            file.parent.mkdir()
            file.write_bytes(content)
        self.sent[file] = buckets.stamp(file)

    def _keep_up(self) -> None:
        while not self.closed.wait(PERIOD_SECONDS):
            self._try()

    def _try(self) -> None:
        try:
            self._send_all()
            self.failing = False
        except CommandError as error:
            if not self.failing:
                warn(f"{_problem(error)} The run goes on, and tries again every {PERIOD_SECONDS} s.")
            self.failing = True

    def _send_all(self) -> None:
        """The folders can be in different buckets, so one's failure does not keep the other back."""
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
