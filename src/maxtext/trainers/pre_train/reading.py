"""The loop's side of the data: a batch for each step, on every host, and what the run is told about it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jax

from maxtext.configs.derived import mixture_phase, skipped_batches, skipped_before
from maxtext.configs.fields import divisors
from maxtext.data import forecast, positions
from maxtext.data.cursors import Cursor
from maxtext.data.loader import Read
from maxtext.data.mixing.usage import Meter
from maxtext.errors import CommandError, DataRanOut, InputError, note, warn
from maxtext.runtime import peers
from maxtext.runtime.alarm import Alarm
from maxtext.trainers.pre_train.job import Job
from maxtext.trainers.pre_train.program import Program


class Reading:
    """For steps of one batch size."""

    def __init__(self, job: Job, program: Program, start: Callable[[int], Cursor], steps: range, folder: Path) -> None:
        """`start` gives the whole cursor before a step. Cursors for inspect_data go in `folder`."""
        self.data, self.config, self.size = job.data, job.program.config, program.layout.global_batch
        self.start, self.steps, self.folder, self.all_lanes = start, steps, folder, False
        self.alarm = Alarm(program.rules.mesh) if peers.several() else None
        self.ahead: Read | CommandError | None = None  # What the next step will get.
        self.feed = program.feed(self.size).in_runs() if self.data.lanes > 1 else program.feed(self.size)
        self.skipped = skipped_batches(self.config.skip_batches)
        self.stamp = positions.stamp(self.config, job.identity, job.program.layout.global_batch)
        self.reads = self.data.reads(start(steps.start), self.size, self.feed.own)

    def next(self, step: int, check: Callable[[int], None], alive: Callable[[int], None]) -> Read:
        """`check` raises whatever else should stop all hosts. `alive` is called for each batch that is skipped.

        Hosts do not wait for each other here. Each reads one step ahead, and reports trouble through the devices.
        Only after that do they meet, to stop together.
        """
        self._leave_cursor(step)
        ready, self.ahead = self.ahead, None
        if not self.alarm or ready is None or self.alarm.raised():
            ready = self._together(step, ready, check, alive)
        assert not isinstance(ready, CommandError)
        if self.alarm and step + 1 in self.steps:
            trouble = False
            try:
                self.ahead = self._next(step + 1, alive)
            except CommandError as error:
                self.ahead, trouble = error, True
            try:
                check(step)
            except CommandError:  # It lasts, so the next check raises it again.
                trouble = True
            self.alarm.send(trouble)
        return ready

    def _together(
        self, step: int, ready: Read | CommandError | None, check: Callable[[int], None], alive: Callable[[int], None]
    ) -> Read:
        try:
            with peers.synchronized_errors():
                check(step)
                if isinstance(ready, CommandError):
                    raise ready
                return ready or self._next(step, alive)
        except DataRanOut:
            if self.all_lanes or self.data.lanes == 1 or not peers.several():
                raise
        note("one of document_streams has run out. The others fill its rows, so every host now reads them all")
        self.reads.close()
        self.all_lanes, self.reads = True, self.data.reads(self.start(step), self.size, self.feed.own, all_lanes=True)
        return self._together(step, None, check, alive)

    def close(self) -> None:
        self.reads.close()

    def _next(self, step: int, alive: Callable[[int], None]) -> Read:
        config = self.config
        if skipped := skipped_before(self.skipped, step):
            note(f"skipping {skipped} batch(es) before step {step}")
        for _ in range(skipped + 1):
            alive(step)
            if (read := next(self.reads, None)) is None:
                own = any("num_epoch" in supply.entry.own for supply in self.data.supplies or ())
                limit = "a source's num_epoch" if own else f"num_epoch={config.num_epoch}"
                raise DataRanOut(
                    f"The data ran out after {step} of {config.steps} steps, at the end of {limit}. "
                    f"Raise num_epoch and run again to continue, or lower {config.length_key}."
                )
            found = read
        return found

    def _leave_cursor(self, step: int) -> None:
        wanted = self.config.enable_checkpointing and self.data.supplies
        if wanted and (step == self.steps.start or not step % self.config.log_period):
            cursor = self.start(step)
            if jax.process_index() == 0:
                with suppress(OSError):  # They only save time. A full disk shows in the outputs that matter.
                    positions.write(self.folder, step, cursor, self.stamp)


def check_streams(job: Job) -> None:
    for size in (program.layout.global_batch for program in job.programs.values()):
        if size % job.data.lanes:
            raise InputError(f"document_streams must divide the batch of {size}. Use auto, or one of {divisors(size)}.")


def check_conversations(job: Job) -> None:
    """Refuses a source whose conversations are mostly too long. Every host must call this."""
    with peers.synchronized_errors():
        if jax.process_index() == 0:
            forecast.check_conversations(job.data.supplies)


def announce(job: Job, meter: Meter, step: int, tokens: int, cursor: Cursor) -> None:
    """The shares of a mixture, and whether the data lasts."""
    config, data, supplies = job.program.config, job.data, meter.supplies
    sizes = forecast.sizes(supplies, forecast.SAMPLED_CHARACTERS)
    for phase in (
        range(mixture_phase(config, step, tokens), len(config.mixture_phases) + 1) if len(supplies) > 1 else ()
    ):
        start = config.mixture_phases[phase - 1] if phase else None
        when = "" if not start else f" from step {start.step}" if start.step else f" after {start.tokens:,} tokens"
        shares = zip(supplies, forecast.shares(data, sizes, phase), strict=True)
        listed = ", ".join(f"{supply.name} {share:.1%}" for supply, share in shares if share)
        by_documents = config.mixture_unit == "documents" and config.reads_documents
        why = ". The weights count documents, and mixture_unit=tokens makes them these shares" * by_documents
        note(f"shares of tokens{when}: {listed}{why}")
    if supplies.template and not any(supply.has_conversations() for supply in supplies):
        warn("use_sft=true, but a sample of the data has no messages, nor a prompt and a completion. Check the fields.")
    batches = {first: program.layout.global_batch for first, program in job.programs.items()}
    expected = forecast.forecast(
        config, data, sizes, batches, (step, tokens, forecast.epochs_read(data, meter, cursor))
    )
    if shortfall := forecast.shortfall(config, supplies, sizes, expected):
        warn(shortfall)
