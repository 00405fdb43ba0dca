"""Tracks how far a run has come in its data. A checkpoint stores this beside the arrays, as its cursor."""

from maxtext.data.cursors import STEP, TOKENS, UNEVALUATED, USED, Cursor
from maxtext.data.mixing.usage import Meter
from maxtext.errors import note
from maxtext.runtime import peers
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.run_setup import RunSetup
from maxtext.trainers.pre_train.start import Restored


class Progress:
    """Holds the data cursor, the count of tokens, the use of each data source, and any interrupted evaluation."""

    def __init__(self, setup: RunSetup, restored: Restored | None) -> None:
        self._data = setup.data
        self.first_step = int(restored.state.step) if restored else 0
        self.resumed_from = restored.own_checkpoint if restored else None
        self.cursor = Cursor(restored.cursor) if restored else Cursor()  # It covers only the streams of this host.

        interrupted = bool(self.cursor.pop(UNEVALUATED, 0))
        self.evaluation_pending = interrupted and setup.evaluator.is_due(self.first_step - 1)
        self.tokens = self.cursor.pop(TOKENS, self.first_step * _tokens_per_step(setup.program))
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
        return cursor

    def _cursor_of_all_hosts(self) -> Cursor:
        if self._data.shards == 1:
            return self.cursor
        return {key: value for cursor in peers.gather(self.cursor) for key, value in cursor.items()}


def _tokens_per_step(program: Program) -> int:
    """Returns the positions in a step's batch, padding included."""
    return program.layout.global_batch * program.config.max_target_length
