"""Everything that a run writes except its checkpoints: metrics, status and profiles."""

from contextlib import ExitStack, closing
from pathlib import Path

import jax

from maxtext.errors import RunError
from maxtext.metrics import records
from maxtext.metrics.json_lines import lines_from
from maxtext.metrics.mirror import Mirror
from maxtext.metrics.profiler import Profiler
from maxtext.metrics.report import STEP_TIME, WAITS, Record, Reporter, Stats, Timing, Writer
from maxtext.metrics.sources import source_losses
from maxtext.metrics.writers import all_writers
from maxtext.monitoring.goodput import GOODPUT
from maxtext.monitoring.monitor import Monitor
from maxtext.monitoring.stragglers import Stragglers
from maxtext.runtime import peers
from maxtext.storage.paths import user_path
from maxtext.trainers.pre_train import inputs
from maxtext.trainers.pre_train.data_checks import TargetCounter
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.progress import Progress
from maxtext.trainers.pre_train.run_setup import RunSetup
from maxtext.trainers.pre_train.step_log import StepLog


class RunOutputs:
    """Turns each step's statistics into a record on every host, and writes the records on the first host."""

    log: StepLog  # These three exist once `open` has run.
    profiler: Profiler
    mirror: Mirror

    def __init__(self, setup: RunSetup, progress: Progress, monitor: Monitor) -> None:
        """Fingerprints the weights and plug-ins that the run starts with. Every host must call this."""
        self._setup, self._progress, self._config = setup, progress, setup.program.config
        self._keeps_records = jax.process_index() == 0 and self._config.keep_run_records
        self._targets = TargetCounter(self._config)
        self._writer: Writer | None = None
        self._writers = ExitStack()  # A rewind closes them early.
        self._recorder: records.RunRecorder | None = None
        self._failure: RunError | None = None
        self.last_record: Record = {}
        self.monitor, self.timer = monitor, monitor.timer
        self._stragglers = Stragglers(peers.host_names())
        self._tell_monitor_of_start()
        with peers.synchronized_errors():
            resumed = progress.resumed_from is not None
            self._start_fingerprints = inputs.of_start(self._config, resumed) if self._keeps_records else {}

    def open(self, resources: ExitStack) -> None:
        """Opens the writers, which drop any records from the run's first step on. Every host must call this."""
        first_step, is_first_host = self._progress.first_step, jax.process_index() == 0
        with peers.synchronized_errors():
            self.mirror = resources.enter_context(closing(Mirror(self._config, with_metrics=is_first_host)))
            self.profiler = resources.enter_context(closing(Profiler(self.mirror.config, first_step)))
            if is_first_host:
                resources.enter_context(self._writers)
                self._open_writers()
        self.log = StepLog(self._write, self._make_record, self._progress.check_for_spike)
        resources.callback(self.log.close)

    def restart(self) -> None:
        """Opens the writers again after a rewind, as a resume would. Every host must call this."""
        self._targets = TargetCounter(self._config)
        self._tell_monitor_of_start()
        self.profiler.close()
        with peers.synchronized_errors():
            if jax.process_index() == 0:
                self._writers.close()
                self._open_writers()

    def records_from(self, step: int) -> bytes:
        """Returns the lines of the run's metrics from a step on, if this host keeps them."""
        if not (self._recorder and self._recorder.enabled):
            return b""
        own = self._recorder.file  # There is none if metrics_file names the run's own.
        return lines_from(own.path if own else user_path(self.mirror.config.metrics_file), step)

    @property
    def positions_dir(self) -> Path:
        """The local folder for the cursors that inspect_data reads."""
        return self.mirror.config.positions_dir

    def begin_stage(self, program: Program, step: int) -> None:
        """Reports the steps from `step` on with the batch size of `program`. The log must have been flushed."""
        since = step, self._progress.tokens
        self._reporter = Reporter(self._config, program.spec, program.layout, program.chip, since, program.frozen_specs)

    def set_status(self, status: str, message: str = "") -> None:
        if self._recorder:
            self._recorder.mark(status, message)

    def alert(self, event: str, message: str) -> None:
        """Tells the person on call of an event, such as "rewind". Every host may call this, and only the first posts.

        It neither waits nor raises, and prints nothing.
        """
        self.monitor.alert(event, message)

    def check(self) -> None:
        """Raises the first failure of a writer, if there has been one."""
        if self._failure:
            raise self._failure

    def _tell_monitor_of_start(self) -> None:
        progress, devices = self._progress, self._setup.program.layout.devices
        stages = self._setup.stages_from(progress.first_step)
        sequences_left = sum(program.layout.global_batch * len(steps) for program, steps in stages)
        total_tokens = progress.tokens + sequences_left * self._config.max_target_length
        self.monitor.restored(progress.first_step, bool(progress.resumed_from), devices, total_tokens)

    def _open_writers(self) -> None:
        first_step, devices = self._progress.first_step, self._setup.program.layout.devices
        self._writer = self._writers.enter_context(all_writers(self.mirror.config, first_step, devices))
        if self._keeps_records:
            recorder = records.RunRecorder(self._config, self.mirror.records, first_step, self._writer, self._facts())
            self._recorder, self._writer = self._writers.enter_context(closing(recorder)), recorder.write

    def _facts(self) -> dict[str, object]:
        """Returns what the status file says about the run's devices and inputs."""
        setup, layout = self._setup, self._setup.program.layout
        data = inputs.of_data(self._config, setup.data.sources, setup.evaluator.fingerprints)
        return {
            "device_kind": jax.devices()[0].device_kind,
            "devices": layout.devices,
            "slices": layout.slices,
            inputs.KEY: self._start_fingerprints | data,
        }

    def _make_record(self, step: int, stats: Stats, timing: Timing) -> Record:
        """Returns a step's record. This runs on the log's thread."""
        self._targets.add(step, stats["tokens"])
        record = self._reporter.training(step, stats, timing)
        if self._progress.meter:
            record |= self._progress.meter.add(stats["usage"])
            record |= source_losses([source.name for source in self._progress.meter.sources], stats)
        if WAITS in stats and jax.process_index() == 0:
            self._stragglers.add(stats[WAITS], timing.step_seconds)
            self.monitor.report_slow_host(self._stragglers.slowest())
        return record

    def _write(self, step: int, record: Record) -> None:
        """Writes a record. Only the first host can fail here, so `check` raises that when all hosts can hear of it."""
        if STEP_TIME in record:
            record = record | {GOODPUT: self.timer.add_step(step, record)}
        earlier = self.last_record if self.last_record.get("step") == step else {"step": step}
        self.last_record = earlier | record
        self.monitor.record(step, record)
        if self._writer:
            try:
                self._writer(step, record)
            except RunError as error:
                self._failure = self._failure or error
