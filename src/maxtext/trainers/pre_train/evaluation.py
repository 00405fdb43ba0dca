"""The evaluations of a run: held-out data, and OLMo-core's perplexity sets. Neither changes anything in training."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property

import jax

from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.data.perplexity_sets import PerplexitySets
from maxtext.errors import InputError
from maxtext.metrics.report import Record, evaluation_record, perplexity_record
from maxtext.parallel import peers
from maxtext.trainers.loss import Sums
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.state import TrainState

KEPT_TOKENS = 2**24


class Evaluation:
    def __init__(self, program: Program) -> None:
        """Opens and checks the data."""
        config, rows = program.config, program.layout.eval_batch
        self.program = program
        self.kept: list[Batch] = []
        self.held_out = Loader(config, "eval", rows) if config.eval_interval > 0 else None
        self.sets = PerplexitySets(config, rows) if config.olmo_ppl_eval_interval > 0 else None

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.program.compile(self.program.trace_eval_step().lower())

    def after(self, step: int, state: TrainState, between_batches: Callable[[], None]) -> Record:
        """The results of those that are due after this step."""
        config = self.program.config
        record: Record = {}
        state = self.program.for_evaluation(state)
        if self.held_out and self._held_out_due(step):
            sums = self._totals(state, self.kept or self._read(self.held_out), between_batches)
            if not sums["tokens"]:
                raise InputError(f"{config.files_key('eval')} has no token to predict. Give longer documents.")
            record |= evaluation_record(sums, config.z_loss_multiplier)
        if self.sets and self._sets_due(step):
            for name in self.sets.sets:
                record |= perplexity_record(name, self._totals(state, self.sets.batches(name), between_batches))
        return record

    def due(self, step: int) -> bool:
        return bool((self.held_out and self._held_out_due(step)) or (self.sets and self._sets_due(step)))

    def _read(self, data: Loader) -> Iterator[Batch]:
        """Keeps the batches for the next evaluation, unless they are many."""
        kept, tokens = [], 0
        with closing(data.batches({})) as batches:
            for batch, _ in batches:
                if (tokens := tokens + batch.inputs.size) <= KEPT_TOKENS:
                    kept.append(batch)
                yield batch
        self.kept = kept if tokens <= KEPT_TOKENS else []

    def _held_out_due(self, step: int) -> bool:
        config = self.program.config
        return step in range(config.eval_start_step, config.steps, config.eval_interval)

    def _sets_due(self, step: int) -> bool:
        """OLMo-core counts steps from 1, and never evaluates after the first."""
        config = self.program.config
        last = config.olmo_ppl_eval_on_finish and step == config.steps - 1
        return last or (step > 0 and (step + 1) % config.olmo_ppl_eval_interval == 0)

    def _totals(self, state: TrainState, batches: Iterable[Batch], between: Callable[[], None]) -> dict[str, float]:
        """Adds up the sums of all batches, in float64. The device stays one batch ahead of the host."""
        totals: dict[str, float] = defaultdict(float)

        def add(sums: Sums) -> None:
            for name, value in jax.device_get(sums).items():
                totals[name] += float(value)

        def read() -> Batch | None:
            with peers.together():  # A read can fail on one host alone.
                return next(remaining, None)

        previous: Sums = {}
        remaining = iter(batches)
        while (batch := read()) is not None:
            between()
            current = self.compiled(state, self.program.place(batch, training=False))
            add(previous)
            previous = current
        add(previous)
        return totals
