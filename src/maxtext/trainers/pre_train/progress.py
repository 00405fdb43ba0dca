"""Tracks how far a run has come in its data. A checkpoint stores this beside the arrays, as its cursor."""

from collections.abc import Sequence

from maxtext.configs.data_settings import mixture_phase
from maxtext.data.cursors import LOSSES, STEP, TOKENS, UNEVALUATED, USED, Cursor
from maxtext.data.mixing.usage import Meter
from maxtext.errors import note
from maxtext.metrics.report import Record
from maxtext.resume.rewinds import Rewind, skip_batches
from maxtext.runtime import peers
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.run_setup import RunSetup
from maxtext.trainers.pre_train.spikes import SpikeDetector
from maxtext.trainers.pre_train.start import Restored


class Progress:
    """Holds the data cursor, the count of tokens, the use of each source, any interrupted evaluation, and rewinds."""

    def __init__(self, setup: RunSetup, restored: Restored | None, rewinds: Sequence[Rewind] = ()) -> None:
        self._setup, self._data = setup, setup.data
        self.restart(restored, rewinds)

    def restart(self, restored: Restored | None, rewinds: Sequence[Rewind]) -> None:
        """Goes on from the `restored` position, or else from the beginning, without the batches of the `rewinds`."""
        setup, config = self._setup, self._setup.program.config
        self.rewinds = rewinds
        self._data.skip(skip_batches(config.skip_batches, rewinds))
        self.first_step = int(restored.state.step) if restored else 0
        self.resumed_from = restored.own_checkpoint if restored else None
        self.cursor = Cursor(restored.cursor) if restored else Cursor()  # It covers only the streams of this host.

        interrupted = bool(self.cursor.pop(UNEVALUATED, 0))
        self.evaluation_pending = interrupted and setup.evaluator.is_due(self.first_step - 1)
        self.tokens = self.cursor.pop(TOKENS, self.first_step * _tokens_per_step(setup.program))
        self.spikes = SpikeDetector(config, config.steps - 1, rewinds) if config.rewind_on_spikes else None
        if (losses := self.cursor.pop(LOSSES, None)) and self.spikes:
            self.spikes.restore(losses, branch_step=None if self.resumed_from else self.first_step)
        usage = self.cursor.pop(USED, None)
        self.meter = Meter(setup.data.sources, usage or {}) if setup.data.sources else None
        if usage is None and self.meter and self.first_step:
            note(
                f"the checkpoint has no totals for each source, so the data/ metrics count from step {self.first_step}"
            )

    def advance(self, program: Program, cursor: Cursor) -> None:
        """Counts one step of `program`, whose batch ended at `cursor`."""
        self.cursor = cursor
        self.tokens += _tokens_per_step(program)

    def check_for_spike(self, step: int, record: Record) -> None:
        """Shows a step's record to the detector of spikes, if the run has one. It raises at the end of a spike."""
        if self.spikes:
            tokens_before = int(record["perf/total_tokens"]) - _tokens_per_step(self._setup.program_at(step))
            phase = mixture_phase(self._data.config, step, tokens_before)
            self.spikes.add(step, record.get("learning/loss"), phase)

    def cursor_before(self, step: int) -> Cursor:
        """Returns the cursor from which to read the next step's batch. Every host must call this."""
        return self._cursor_of_all_hosts() | {STEP: step, TOKENS: self.tokens}

    def cursor_to_save(self) -> Cursor:
        """Returns the cursor that a checkpoint stores. Every host must call this."""
        cursor = self._cursor_of_all_hosts() | {TOKENS: self.tokens}
        if self.evaluation_pending:
            cursor[UNEVALUATED] = 1
        if self.meter:
            cursor[USED] = self.meter.saved
        if self.spikes:
            cursor[LOSSES] = self.spikes.saved
        return cursor

    def _cursor_of_all_hosts(self) -> Cursor:
        if self._data.shards == 1:
            return self.cursor
        return {key: value for cursor in peers.gather(self.cursor) for key, value in cursor.items()}


def _tokens_per_step(program: Program) -> int:
    """Returns the positions in a step's batch, padding included."""
    return program.layout.global_batch * program.config.max_target_length
