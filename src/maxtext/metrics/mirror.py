"""A bucket's files cannot be added to. Metrics and traces that are meant for one are written here, and uploaded."""

import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxtext.configs import buckets
from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import InputError, RunError, accessing

PERIOD_SECONDS = 60


class Mirror:
    def __init__(self, config: Run, with_metrics: bool) -> None:
        """`self.config` is for the writers, and has only local paths."""
        self.folder, self.closed, self.busy = Path(tempfile.mkdtemp()), threading.Event(), threading.Lock()
        self.targets: dict[Path, Path] = {}
        self.sent: dict[Path, Any] = {}
        self.config = config
        if buckets.is_remote(config.run_directory):
            self.config = self.config.model_copy(update={"base_output_directory": str(self.folder / "runs")})
            self.targets[self.config.tensorboard_dir] = config.tensorboard_dir
        if with_metrics and buckets.is_remote(target := user_path(config.metrics_file)):
            file = self.folder / "metrics" / target.name
            file.parent.mkdir()
            with accessing(f"metrics_file={target}"), suppress(FileNotFoundError):
                file.write_bytes(target.read_bytes())
            self.config, self.targets[file] = self.config.model_copy(update={"metrics_file": str(file)}), target
        if self.targets:
            threading.Thread(target=self._keep_up, daemon=True).start()

    def upload(self) -> None:
        """What has changed. Before each checkpoint too, so that a resumed run finds every earlier record."""
        with self.busy:
            for local, target in self.targets.items():
                for file in filter(Path.is_file, [local, *local.rglob("*")]):
                    if (stamp := buckets.stamp(file)) != self.sent.get(file):
                        self._send(file, target.joinpath(*file.relative_to(local).parts))
                        self.sent[file] = stamp

    def close(self) -> None:
        self.closed.set()
        self.upload()  # If this fails, the files stay.
        shutil.rmtree(self.folder)

    def _send(self, file: Path, target: Path) -> None:
        try:
            with accessing(f"Uploading {file} to {target}"):
                target.write_bytes(file.read_bytes())
        except InputError as error:
            raise RunError(str(error)) from error

    def _keep_up(self) -> None:
        while not self.closed.wait(PERIOD_SECONDS):
            with suppress(RunError, InputError):  # The next checkpoint tries again, and reports it.
                self.upload()
