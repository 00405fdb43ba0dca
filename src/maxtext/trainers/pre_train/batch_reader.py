"""Reads a batch for each training step, and stops all hosts at the same step if one of them cannot go on."""

import time
from contextlib import suppress
from typing import Any

import jax

from maxtext.configs.data_settings import skipped_batches, skipped_before
from maxtext.data import positions
from maxtext.data.loader import Read
from maxtext.errors import CommandError, DataRanOut, note
from maxtext.metrics.report import WAITS
from maxtext.resume import rewinds
from maxtext.runtime import peers
from maxtext.runtime.alarm import Alarm
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.progress import Progress
from maxtext.trainers.pre_train.run_outputs import RunOutputs
from maxtext.trainers.pre_train.run_setup import RunSetup
from maxtext.trainers.pre_train.stop_conditions import StopConditions


class BatchReader:
    """Reads the batches of a range of steps that have one batch size."""

    def __init__(
        self,
        setup: RunSetup,
        program: Program,
        steps: range,
        progress: Progress,
        stop: StopConditions,
        outputs: RunOutputs,
    ) -> None:
        self._data, self._config, self._batch_size = setup.data, setup.program.config, program.layout.global_batch
        self._steps, self._progress, self._stop, self._outputs = steps, progress, stop, outputs
        self._alarm = Alarm(program.rules.mesh) if peers.is_multi_process() else None
        self._prefetched: Read | CommandError | None = None  # What the next step will get.
        self._reads_all_streams = False
        self._skipped = skipped_batches(self._data.config.skip_batches)  # With those of the rewinds.
        self._stamp = positions.stamp(self._config, setup.identity, setup.program.layout.global_batch)
        self.feed = setup.training_feed(program)
        self._reads = self._data.reads(progress.cursor_before(steps.start), self._batch_size, self.feed.own)

    def next(self, step: int) -> Read:
        """Returns a step's batch, or raises on every host whatever stops any of them.

        Hosts do not usually wait for each other here. Each reads one step ahead, and reports trouble through the
        devices. Only after such a report do they meet, to stop together.
        """
        self._write_position(step)
        read, self._prefetched = self._prefetched, None
        if not self._alarm or read is None or self._alarm.raised():
            read = self._read_on_all_hosts(step, read)
            self._stop.agree_on_save(step)
        assert not isinstance(read, CommandError)
        if self._alarm and step + 1 in self._steps:
            began = time.perf_counter()
            trouble = self._prefetch_after(step) or self._stop.wants_save
            self._alarm.send(trouble, self._outputs.log.idle_seconds(began))
        return read

    def usage_stats(self, read: Read) -> dict[str, Any]:
        """Returns what a batch took from each data source, as an entry for the step's statistics."""
        return {"usage": self.feed.shared(read.usage)} if self._progress.meter else {}

    def wait_stats(self, step: int) -> dict[str, Any]:
        """Returns how long each host's data held up the step that was read last, as an entry for its statistics."""
        return {WAITS: self._alarm.waits} if self._alarm and step + 1 in self._steps else {}

    def close(self) -> None:
        self._reads.close()

    def _prefetch_after(self, step: int) -> bool:
        """Reads the next step's batch, and returns whether this host has a reason to stop before that step."""
        try:
            self._prefetched = self._read(step + 1)
        except CommandError as error:
            self._prefetched = error
        try:
            self._stop.check(step)
        except CommandError:  # The reason lasts, so the next check raises it again.
            return True
        return isinstance(self._prefetched, CommandError)

    def _read_on_all_hosts(self, step: int, prefetched: Read | CommandError | None) -> Read:
        """Returns a step's batch once all hosts agree that they can go on."""
        try:
            with peers.synchronized_errors():
                self._stop.check(step)
                if isinstance(prefetched, CommandError):
                    raise prefetched
                return prefetched or self._read(step)
        except DataRanOut:
            if self._reads_all_streams or self._data.shards == 1 or not peers.is_multi_process():
                raise
        note("one of document_streams has run out. The others fill its sequences, so every host now reads them all")
        self._reads.close()
        self._reads_all_streams = True
        cursor = self._progress.cursor_before(step)
        self._reads = self._data.reads(cursor, self._batch_size, self.feed.own, all_shards=True)
        return self._read_on_all_hosts(step, None)

    def _read(self, step: int) -> Read:
        """Returns a step's batch on this host, after it drops those that skip_batches names."""
        skipped = skipped_before(self._skipped, step)
        if skipped:
            note(f"skipping {skipped} batch(es) before step {step}")
        for _ in range(skipped):
            self._read_one(step)
        return self._read_one(step)

    def _read_one(self, step: int) -> Read:
        self._stop.watchdog.progress(step)
        read = next(self._reads, None)
        if read is None:
            config = self._config
            has_own_limit = any("num_epoch" in source.entry.own for source in self._data.sources or ())
            limit = "a source's num_epoch" if has_own_limit else f"num_epoch={config.num_epoch}"
            raise DataRanOut(
                f"The data ran out after {step} of {config.steps} steps, at the end of {limit}. "
                f"Raise num_epoch and run again to continue, or lower {config.length_key}."
            )
        return read

    def _write_position(self, step: int) -> None:
        """Writes the cursor every log_period steps, so that inspect_data need not read from the start."""
        wanted = self._config.enable_checkpointing and self._data.sources
        if wanted and (step == self._steps.start or step % self._config.log_period == 0):
            cursor = self._progress.cursor_before(step)
            if jax.process_index() == 0:
                with suppress(OSError):  # These files only save time. A full disk shows in the outputs that matter.
                    rewound = rewinds.skipped_ranges(self._progress.rewinds)
                    positions.write(self._outputs.positions_dir, step, cursor, self._stamp, rewound)
