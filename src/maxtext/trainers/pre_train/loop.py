"""The training loop."""

import signal
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from typing import Any

import jax

from maxtext import command, registry
from maxtext.checkpoint import manifest, origin
from maxtext.checkpoint.record import starting_point
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config
from maxtext.continuing import tokenization
from maxtext.data import targets
from maxtext.data.cursors import STEP, TOKENS, UNEVALUATED, USED, Cursor
from maxtext.data.mixing import remapping
from maxtext.data.mixing.usage import Meter
from maxtext.errors import DataRanOut, Diverged, InputError, RunError, SaveFailed, Stopped, Unavailable, note
from maxtext.metrics import records
from maxtext.metrics.mirror import Mirror
from maxtext.metrics.profiler import Profiler
from maxtext.metrics.report import Record, Reporter, Stats, Timing, Writer
from maxtext.metrics.writers import all_writers
from maxtext.runtime import peers
from maxtext.runtime.signals import stop_requests
from maxtext.runtime.watchdog import Watchdog
from maxtext.storage import access, buckets, lease
from maxtext.trainers.diloco.sync import PendingSync
from maxtext.trainers.pre_train import compiled_file, inputs, kernel_check, memory_check, overlap, reading, schedule
from maxtext.trainers.pre_train.hyperparameters import TrainStep
from maxtext.trainers.pre_train.job import Job, devices_here, open_job
from maxtext.trainers.pre_train.program import Program, State
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.start import random_state, stored_start
from maxtext.trainers.pre_train.step_log import StepLog
from maxtext.trainers.pre_train.stored_settings import as_begun


def train(config: Config, shared: SharedSteps | None = None) -> None:
    with opened(config, shared=shared) as loop:
        loop.run()


@contextmanager
def opened(config: Config, in_any_program: bool = False, shared: SharedSteps | None = None) -> Iterator["Loop"]:
    """A run at its first step. `in_any_program` is for `cores.offer`."""
    with peers.ending_on_peer_failure(), registry.plugin_errors():
        devices, offered = devices_here(config, in_any_program)
        config = schedule.settled(as_begun(config), len(devices))
        with peers.synchronized_errors():
            if jax.process_index() == 0:
                tokenization.check_training(config, starting_point(config))
        job = open_job(config, devices, offered)
        memory_check.for_state(job.program)
        job.program.bootstrap()
        with memory_check.running_out(), ExitStack() as stack:
            kernel_check.before_training(job.program)
            yield Loop(job, stack.enter_context, shared)
        peers.gather(None)  # The first host serves the others until all have finished.


class Loop:
    """Every host runs the same. Whatever can stop one is `together`, so that all stop, and save, after one step."""

    def __init__(self, job: Job, enter: Callable[[Any], Any], shared: SharedSteps | None = None) -> None:
        """`enter` takes what must be closed at the end."""
        self.job, self.config, self.enter = job, job.program.config, enter
        self.lease = self._take_lease() if self.config.enable_checkpointing else None
        self.unwritten: RunError | None = None
        self.signals: list[int] = []
        self.pending_sync = 0  # The merge of streaming DiLoCo that the last step has left to the next.
        self.watchdog = Watchdog(0)  # None runs until the steps begin.
        self.without_targets = 0  # The latest steps in a row that had none.
        self.record: Record = {}  # That of the step that was written last.
        self.shared, self.compiled = shared or SharedSteps(), dict[Program, dict[PendingSync, TrainStep]]()
        if file := self.config.compiled_trainstep_file:
            step = compiled_file.load(buckets.local_copy(user_path(file)), job.program)
            memory_check.for_step(job.program, step.compiled)
            self.compiled[job.program] = {overlap.PLAIN: step}
        elif memory_check.is_crowded(job.program):
            self._compile_forms(job.program)
        with peers.synchronized_errors():
            leads = jax.process_index() == 0
            resumed = leads and starting_point(self.config).kind == "own"
            self.inputs = inputs.of_start(self.config, resumed) if leads and self.config.keep_run_records else {}
        self.resumed = peers.first_hosts(resumed)
        self.first, self.cursor = 0, Cursor()
        if start := stored_start(job.program, job.identity, job.data):
            self.state, self.cursor, self.first = start.state, start.cursor, int(start.state.step)
        elif peers.several() or not command.owns_process.is_set():
            # Hosts must run their programs in one order, and a caller's JAX settings hold only on its own thread.
            self.state = random_state(job.program)
        else:
            self._drawing = enter(ThreadPoolExecutor(1)).submit(random_state, job.program)
        if not self.first:  # A later change of the batch's size can leave the streams as they are.
            reading.check_streams(job)
        self.unevaluated = bool(self.cursor.pop(UNEVALUATED, 0)) and job.evaluation.due(self.first - 1)
        self.tokens = self.cursor.pop(TOKENS, self.first * self._reporter(job.program, 0, 0).tokens)
        self.meter = Meter(job.data.supplies, self.cursor.get(USED, {})) if job.data.supplies else None
        if self.cursor.pop(USED, None) is None and self.meter and self.first:
            note(f"the checkpoint has no totals for each source, so the data/ metrics count from step {self.first}")

    @cached_property
    def state(self) -> State:
        """Random first weights are drawn while the step compiles."""
        return self._drawing.result()

    def run(self) -> None:
        self.signals = self.enter(stop_requests())
        for _ in self.steps():
            pass

    def steps(self) -> Generator[int, None, None]:
        """Gives the number of each step once it is under way, and any evaluation or save after it too."""
        if self.first >= self.config.steps and not self.unevaluated:
            note(f"this run has done {self.first} steps already. Raise {self.config.length_key} to go on.")
            if self.config.keep_run_records and jax.process_index() == 0:
                records.mark_finished(self.config.run_directory)
            return
        reading.check_conversations(self.job)
        self._check_targets()
        self._open()
        try:
            while not (yield from self._finish()):
                self.save()
        except (Stopped, InputError, DataRanOut, Unavailable):  # The state is good in each of these.
            self.save()
            raise
        except Diverged as error:
            self.mark(records.DIVERGED, str(error))
            raise
        self.mark(records.FINISHED, "")

    def save(self) -> None:
        """The state as it is now. It returns when the checkpoint is whole."""
        self._save(int(self.state.step) - 1, wait=True)

    def settle(self) -> None:
        """Before the global weights are read."""
        if self.pending_sync:
            self.state, self.pending_sync = overlap.merging(self.job.program)(self.state), 0

    def _finish(self) -> Generator[int, None, bool]:
        """Trains to the end. False: a save failed in the background on the way, and the state has moved on since."""
        first, last, programs = int(self.state.step), self.config.steps, self.job.programs
        try:
            if self.unevaluated:
                self._evaluate(first - 1)
            for start, end in zip(programs, [*programs, last][1:], strict=True):
                if steps := range(max(start, first), min(end, last)):
                    yield from self._train(programs[start], steps)
            if self.store:
                with self.watchdog.pause():
                    self.store.wait()
            with peers.synchronized_errors():
                self._check_outputs()
        except SaveFailed:
            return False
        return True

    def _train(self, program: Program, steps: range) -> Iterator[int]:
        """Steps of one batch size."""
        forms, meter = self._compile_forms(program), self.meter
        reporter = self._reporter(program, steps.start, self.tokens)

        def describe(step: int, stats: Stats, timing: Timing) -> Record:
            self._count_targets(step, stats["tokens"])
            return reporter.training(step, stats, timing) | (meter.add(stats["usage"]) if meter else {})

        self.log.describe, folder = describe, self.mirror.config.positions_dir
        with closing(reading.Reading(self.job, program, self._cursor_before, steps, folder)) as data:
            for step in steps:
                self.profiler.before(step, self.state)
                began = time.perf_counter()
                read = data.next(step, self._check, self.watchdog.progress)
                loaded_at = time.perf_counter()
                due = overlap.due_in(self.config, step, self.pending_sync)
                train_step = forms[due if self.pending_sync or due in forms else overlap.PLAIN]
                self.state, stats = train_step(self.state, data.feed.put_own(read.batch))
                self.pending_sync = overlap.owed_after(self.config, step)
                self.cursor, self.tokens = read.cursor, reporter.total_tokens(step)
                self.log.add(step, stats | ({"usage": data.feed.shared(read.usage)} if meter else {}), began, loaded_at)

                if self.job.evaluation.due(step):
                    self._evaluate(step)
                try:
                    if _checkpoint_due(step, self.config):
                        self._save(step)
                except SaveFailed:  # The run goes on after another attempt, so this step counts too.
                    yield step
                    raise
                yield step
        self.log.flush()

    def _check_targets(self) -> None:
        """Refuses a new run whose first batches have no target, before its step is compiled."""
        config, job = self.config, self.job
        if not config.masks_targets or config.skip_batches or self.resumed:
            return
        program = job.programs[max(start for start in job.programs if start <= self.first)]
        size, steps = program.layout.global_batch, min(config.steps - self.first, targets.MOST_STEPS_WITHOUT)
        feed = program.feed(size).in_runs() if job.data.lanes > 1 else program.feed(size)
        if all(peers.gather(targets.are_lacking(job.data, self._cursor_before(self.first), steps, size, feed.own))):
            raise InputError(f"The data has no target in the first {steps} step(s). {targets.advice(config)}")

    def _count_targets(self, step: int, count: int) -> None:
        """Fails a run that has had no target at all, or none for long. Every host sees the same counts."""
        self.without_targets = 0 if count else self.without_targets + 1
        if self.without_targets >= min(targets.MOST_STEPS_WITHOUT, self.config.steps):
            first = step + 1 - self.without_targets
            raise RunError(f"Steps {first} to {step} had no target, and so no loss. {targets.advice(self.config)}")

    def _check(self, step: int) -> None:
        self.watchdog.progress(step)
        self._check_outputs()
        if self.signals:
            name, config = signal.Signals(self.signals[0]).name, self.config
            sequel = f"Continue with run_name={config.run_name}." if self.store else "Checkpointing is off."
            raise Stopped(self.signals[0], f"received {name}. {sequel}")

    def _check_outputs(self) -> None:
        if self.unwritten:
            raise self.unwritten
        if self.store:
            self.store.check()

    def _write(self, write: Writer, step: int, record: Record) -> None:
        """Only the first host writes, so its failure waits until all hosts can hear of it."""
        self.record = (self.record if self.record.get("step") == step else {"step": step}) | record
        try:
            write(step, record)
        except RunError as error:
            self.unwritten = self.unwritten or error

    def _evaluate(self, step: int) -> None:
        def between_batches() -> None:
            with peers.synchronized_errors():
                self._check(step)

        self.log.flush()
        self.settle()
        try:
            self.log.amend(step, self.job.evaluation.after(step, self.state, between_batches))
            self.unevaluated = False
        except (Stopped, Unavailable):
            self.unevaluated = True
            raise

    def _save(self, step: int, wait: bool = False) -> None:
        program = self.job.program
        self.log.flush()  # Raises if the step was not finite, and puts its record on disk before its checkpoint.
        if not self.store or step < self.first:
            return
        began = time.perf_counter()
        self.settle()
        with self.watchdog.pause():  # A save has its own time limit.
            with peers.synchronized_errors():
                if self.unwritten:
                    raise self.unwritten
                self.mirror.upload()
                if self.lease:
                    self.lease.check()
            cursor = self._whole_cursor() | {TOKENS: self.tokens} | ({UNEVALUATED: 1} if self.unevaluated else {})
            cursor |= {USED: self.meter.saved} if self.meter else {}
            averaged = program.for_evaluation(self.state).params if program.optimizer.averages else None
            if self.store.save(step, self.state, cursor, averaged, wait):
                self.log.amend(step, {"perf/checkpoint_save_seconds": time.perf_counter() - began})

    def _cursor_before(self, step: int) -> Cursor:
        return self._whole_cursor() | {STEP: step, TOKENS: self.tokens}

    def _whole_cursor(self) -> Cursor:
        if self.job.data.lanes == 1:
            return self.cursor
        return {key: value for cursor in peers.gather(self.cursor) for key, value in cursor.items()}

    def _take_lease(self) -> lease.Lease | None:
        run = self.config.run_directory
        with peers.synchronized_errors():
            taken = self.enter(closing(lease.Lease(run))) if jax.process_index() == 0 else None
        with peers.synchronized_errors():
            if not taken and not access.exists(lease.file_of(run)):
                raise InputError(f"The hosts do not share {run}. Set base_output_directory to a bucket or a mount.")
        return taken

    def _open(self) -> None:
        job, enter, program, leads = self.job, self.enter, self.job.program, jax.process_index() == 0
        with peers.synchronized_errors():
            if self.meter and leads:
                reading.announce(job, self.meter, self.first, self.tokens, self.cursor)
        # First, as it refuses to start below a checkpoint, and the writers drop the records of later steps.
        self.store = enter(closing(_open_store(job, self.first))) if self.config.enable_checkpointing else None
        with peers.synchronized_errors():
            self.mirror = enter(closing(Mirror(self.config, with_metrics=leads)))
            local, devices = self.mirror.config, program.layout.devices
            self.profiler = enter(closing(Profiler(local, self.first)))
            write = enter(all_writers(local, self.first, devices)) if leads else lambda step, record: None
            self.mark: Callable[[str, str], None] = lambda status, message: None
            if leads and self.config.keep_run_records:
                machine = {
                    "device_kind": jax.devices()[0].device_kind,
                    "devices": devices,
                    "slices": program.layout.slices,
                    inputs.KEY: self.inputs
                    | inputs.of_data(self.config, job.data.supplies, job.evaluation.fingerprints),
                }
                keeper = enter(closing(records.Keeper(self.config, self.mirror.records, self.first, write, machine)))
                write, self.mark = keeper.write, keeper.mark
        self.log = enter(closing(StepLog(partial(self._write, write), self._reporter(program, 0, 0).training)))
        # Now, so that an evaluation or a full batch that does not fit shows before any training.
        job.evaluation.compile()
        if len(job.programs) > 1 or not self.first:
            self._compile_forms(program)
        jax.block_until_ready(self.state)
        self.watchdog = enter(closing(Watchdog(self.config.hung_step_timeout)))

    def _compile_forms(self, program: Program) -> dict[PendingSync, TrainStep]:
        if program not in self.compiled:
            self.compiled[program] = {due: self._compile(form) for due, form in overlap.forms(program).items()}
        return self.compiled[program]

    def _compile(self, program: Program) -> TrainStep:
        with self.watchdog.pause():
            compiled = self.shared.compiled(program)
        memory_check.for_step(program, compiled)
        return TrainStep(compiled, program.hyperparameters, program.rules)

    def _reporter(self, program: Program, step: int, tokens: int) -> Reporter:
        return Reporter(self.config, program.spec, program.layout, program.chip, (step, tokens))


def _checkpoint_due(step: int, config: Config) -> bool:
    if not config.enable_checkpointing:
        return False
    if step == config.steps - 1 and config.save_checkpoint_on_completion:
        return True
    return step % config.checkpoint_period == 0 if step else config.save_checkpoint_on_start


def _open_store(job: Job, first: int) -> Any:
    from maxtext.checkpoint.store import Store  # Orbax takes a second to import.

    config = job.program.config
    with peers.synchronized_errors():
        leads = jax.process_index() == 0
        tokenizer, kept = tokenization.kept(config, starting_point(config)) if leads else (None, {})
        sources = {"sources": remapping.described(job.data), "tokenizer": tokenizer} if leads else {}
    described = manifest.describe(config, job.identity, job.program.layout.global_batch, kept) | sources
    described["evaluations"] = job.evaluation.fingerprints
    files = {f"{origin.FOLDER}/{name}": content for name, content in kept.items()}
    return Store(config.checkpoint_dir, config, described, first, files)
