"""Reports on a job from a thread, and takes the requests that are made of it. The loop never waits for either."""

import socket
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self

from maxtext.configs.schema import Config
from maxtext.errors import CommandError, Diverged, InputError, Stopped, brief, warn
from maxtext.metrics import records
from maxtext.metrics.records import FAILED, FINISHED, STOPPED
from maxtext.metrics.report import Record
from maxtext.monitoring import goodput, heartbeat, requests
from maxtext.monitoring.alerts import Alerts
from maxtext.monitoring.heartbeat import RUNNING, SILENT, Heartbeat
from maxtext.redaction import redacted
from maxtext.runtime import cluster, exits
from maxtext.runtime.signals import SaveSignals
from maxtext.runtime.watchdog import EVALUATING, TRAINING, Watchdog
from maxtext.storage import access
from maxtext.storage.lease import Lease

# A run counts as silent after so many steps' time without progress, but no sooner than STALLED_SECONDS. An evaluation's
# batch and a start's first step have no usual time, so they get UNTIMED_SECONDS.
STALLED_STEPS, STALLED_SECONDS, UNTIMED_SECONDS = 10, 30.0, 300.0
LAST_WRITE_SECONDS = 5.0  # The end of a run waits this long for a store that stalls.


class Monitor:
    """Keeps a job's heartbeat, its requests and its alerts. Every host has one, and only the first uses the folder.

    As a context manager, it sends the alert for the job's end.
    """

    def __init__(self, config: Config) -> None:
        self.watchdog, self.stop_requested = Watchdog(), False
        self.timer, self._slow_host, self._slow_hosts = goodput.Timer(), "", set[str]()
        self._config, self._job, self._alerts = config, uuid.uuid4().hex, Alerts()
        membership = cluster.detect()
        # Until the devices have started, a TPU's host does not know whether it is the first.
        self._is_first = membership.rank == 0 if membership else not cluster.has_tpu()
        self._is_last = False
        self._step: int | None = None
        self._checkpoint: int | None = None
        self._devices, self._total_tokens = 1, 0
        self._recent: deque[Record] = deque(maxlen=heartbeat.RECENT_STEPS)
        self._seen: dict[str, int | None] = {}  # As in the heartbeat.
        self._new_saves: deque[str] = deque()
        self._taken_saves: list[str] = []
        self._saving: dict[str, int] = {}  # The step whose checkpoint each request waits for.
        self._failed_save: int | None = None
        self._end: tuple[str, str] | None = None  # The last status, and its message.
        self._ended, self._alerting_end = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        self._signals = SaveSignals()
        exits.callbacks.append(self._before_exit)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        status, message = self._outcome(error)
        self._alert_end("divergence" if isinstance(error, Diverged) else status, message, self._is_first)
        self._alerts.close()
        exits.callbacks.remove(self._before_exit)
        self._signals.close()
        if self._is_first and self._recent and status != FAILED:  # A failure's message must stand out.
            print(*self.timer.account().lines(), sep="\n", file=sys.stderr, flush=True)

    def joined(self, rank: int, hosts: int) -> None:
        """Notes this host's place in the job."""
        self._is_first, self._is_last = rank == 0, rank == hosts - 1

    def check_webhook(self, resumed: bool) -> None:
        self._alerts.check_address(resumed)

    @contextmanager
    def publishing(self, config: Config, lease: Lease | None) -> Iterator[None]:
        """Writes heartbeats and takes requests. The job must have its lease, so that it replaces no other's status."""
        self._config, self._lease = config, lease
        if self._is_first and config.enable_checkpointing:  # Without checkpoints, each job is a new run.
            self._carry_account_over()
        if self._is_first and (config.enable_checkpointing or config.keep_run_records):
            self._thread = threading.Thread(target=self._publish, daemon=True)
            self._thread.start()
        try:
            yield
        except BaseException as error:
            self._publish_end(*self._outcome(error))
            raise
        self._publish_end(*self._outcome(None))

    def restored(self, first_step: int, resumed: bool, devices: int, total_tokens: int) -> None:
        """Notes where the job starts or has gone back to, and the tokens that the run will have at its end."""
        self._recent.clear()
        self._step = first_step - 1 if first_step else None
        self._checkpoint = self._step if resumed else None
        self._devices, self._total_tokens = devices, total_tokens

    def record(self, step: int, record: Record) -> None:
        """Notes a step's record. What is added to it later, such as an evaluation, is left out."""
        if "perf/step_time_seconds" in record:
            self._recent.append(record | {"step": step})
            self._step = step

    def alert(self, event: str, message: str) -> None:
        if self._is_first:
            self._alerts.send(self._config.run_name, self._step, event, message)

    def report_slow_host(self, slowest: tuple[str, float] | None) -> None:
        """Notes which host is slow to deliver its data, if any, and by how many seconds. It warns once of each."""
        if not slowest:
            self._slow_host = ""
            return
        host, seconds = slowest
        self._slow_host = f"{host} keeps the others waiting for {seconds:.2g} s a step"
        if host not in self._slow_hosts:
            self._slow_hosts.add(host)
            message = (
                f"{self._slow_host}, as it is persistently the slowest to deliver its data. "
                "Check its disk, network and CPU load, or replace it."
            )
            warn(message)
            self.alert("slow host", message)

    @property
    def wants_save(self) -> bool:
        """Whether a request or SIGUSR1 has asked this host for a checkpoint."""
        return bool(self._new_saves) or self._signals.pending

    def take_save(self) -> bool:
        """Returns `wants_save` and resets it. The next checkpoint that the run begins answers those requests."""
        taken = [self._new_saves.popleft() for _ in range(len(self._new_saves))]
        self._taken_saves += taken
        return self._signals.take() or bool(taken)

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Surrounds the start of a save, which answers the requests so far, and those of a save that failed."""
        self._saving = dict.fromkeys([*self._saving, *self._taken_saves], step)
        self._taken_saves = []
        try:
            yield
        except CommandError as error:  # A store that is out of reach fails a save before any array is written.
            self.save_ended(step, error)
            raise

    def save_ended(self, step: int, failure: BaseException | None) -> None:
        """Notes that a step's checkpoint is committed, or that an attempt failed. Any thread may call this."""
        if failure:
            if step != self._failed_save:  # One alert is enough for all attempts.
                self.alert("failed save", _described(failure))
            self._failed_save = step
            return
        self._checkpoint = step
        for name, wanted in self._saving.items():
            if wanted == step and self._seen[name] is None:
                self._seen[name] = step

    def discarded(self, newest: int | None) -> None:
        """Notes the newest checkpoint that is left, after those of a spike were removed."""
        self._checkpoint = newest

    def _carry_account_over(self) -> None:
        """Takes the account of the run's time from the last job's heartbeat, before this job replaces that."""
        run = self._config.run_directory
        try:
            if (last := heartbeat.read(run)) and last.account and last.saves:
                unaccounted = records.last_steps(run) if last.status in (RUNNING, SILENT) else []
                self.timer.carry_over(last.account.with_later_steps(unaccounted), was_down=last.status != FINISHED)
        except InputError as error:
            warn(f"{error} The run's goodput counts from now on.")

    def _outcome(self, error: BaseException | None) -> tuple[str, str]:
        """Returns the status and the message of a job that ends with this error."""
        if isinstance(error, Stopped):
            return STOPPED, str(error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return STOPPED, "it was interrupted, and saved nothing more."
        if error:
            return FAILED, _described(error)
        if self._step is not None and self._step + 1 >= self._config.steps:
            return FINISHED, f"all {self._config.steps:,} steps are done."
        return STOPPED, "its Job was closed."

    def _before_exit(self, event: str, message: str) -> None:
        """Reports a hang or a lost host. The last host alerts too, as the first can be the one that is gone."""
        self._alert_end(event, message, self._is_first or self._is_last)
        self._publish_end(FAILED, message)
        self._alerts.close()

    def _alert_end(self, event: str, message: str, from_this_host: bool) -> None:
        if from_this_host and self._alerting_end.acquire(blocking=False):  # Only the first cause is sent.
            self._alerts.send(self._config.run_name, self._step, event, message)

    def _publish_end(self, status: str, message: str) -> None:
        self._end = self._end or (status, message)
        self._ended.set()
        if self._thread:
            self._thread.join(LAST_WRITE_SECONDS)

    def _publish(self) -> None:
        """Runs the thread. A store's failure is left for a save to report, and the run is silent meanwhile."""
        run = self._config.run_directory
        with heartbeat.holding_lock(run) as machine:
            while not self._has_lost_lease():
                with suppress(Exception), access.without_retries():
                    heartbeat.write(run, self._heartbeat(machine))
                if self._ended.wait(heartbeat.PERIOD_SECONDS):
                    break
                with suppress(Exception), access.without_retries():
                    self._take_requests()
            if self._end and not self._has_lost_lease():
                with suppress(Exception):
                    heartbeat.write(run, self._heartbeat(machine))
                    if self._config.keep_run_records:
                        records.mark_ended(run, *self._end)

    def _has_lost_lease(self) -> bool:
        return bool(self._lease and self._lease.lost)

    def _take_requests(self) -> None:
        run = self._config.run_directory
        for request in requests.waiting(run):
            if request.job == self._job and request.name not in self._seen:
                self._seen[request.name] = None
                if request.action == requests.STOP:
                    self.stop_requested = True
                else:
                    self._new_saves.append(request.name)
            if request.job == self._job or self._lease:  # Without a lease, the other job may still be running.
                requests.remove(run, request)

    def _heartbeat(self, machine: str) -> Heartbeat:
        figures = {"step": self._step} | heartbeat.figures(list(self._recent), self._devices, self._total_tokens)
        activity, seconds = self.watchdog.activity, time.monotonic() - self.watchdog.since
        status, message = self._end or (RUNNING, "")
        if not self._end and _has_stalled(activity, seconds, figures.get("step_seconds")):
            status, message = SILENT, f"its process lives, but has made no progress in {activity} for {seconds:,.0f} s."
        return Heartbeat(
            status=status,
            message=message.encode(errors="replace").decode(),
            steps=self._config.steps,
            checkpoint=self._checkpoint,
            account=self.timer.account(),
            slow_host=self._slow_host,
            activity="" if self._end else activity,
            activity_seconds=0 if self._end else seconds,
            time=time.time(),
            host=socket.gethostname(),
            machine=machine,
            job=self._job,
            saves=self._config.enable_checkpointing,
            requests=self._seen.copy(),
            **figures,
        )


def _has_stalled(activity: str, seconds: float, step_seconds: float | None) -> bool:
    """Returns whether the run has gone too long without progress. Compiling and saving can take any time."""
    shortest = STALLED_SECONDS if activity == TRAINING and step_seconds else UNTIMED_SECONDS
    return activity in (TRAINING, EVALUATING) and seconds > max(shortest, STALLED_STEPS * (step_seconds or 0))


def _described(error: BaseException) -> str:
    if isinstance(error, CommandError):
        return str(error)
    return brief(redacted(f"{type(error).__name__}: {error}"), 500)
