"""The evaluations of a run: held-out data, OLMo-core's perplexity sets, named sets and tasks."""

import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import IO

import jax

from maxtext.data import targets
from maxtext.data.batch import Batch, rebatched
from maxtext.data.loader import Loader
from maxtext.errors import accessing
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.evaluation.suite import Suite
from maxtext.metrics.report import Record, evaluation_record, perplexity_record
from maxtext.runtime import peers
from maxtext.specs.layout import eval_global_batch
from maxtext.trainers.loss import Sums
from maxtext.trainers.pre_train import inputs, memory_check
from maxtext.trainers.pre_train.inputs import HELD_OUT, OLMO
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.state import TrainState

KEPT_TOKENS, TOKEN_BYTES = 2**24, 18  # Of held-out batches in memory. More go to a temporary file.


class Evaluation:
    def __init__(self, program: Program, weights_only: bool = False) -> None:
        """Opens and checks the data. With `weights_only`, it is given states that have nothing else."""
        config, rows = program.config, program.layout.eval_batch
        self.program, self.weights_only = program, weights_only
        self.kept: tuple[IO[bytes], int] | None = None  # With the number of batches.
        size = eval_global_batch(config, program.layout)
        self.held_out = Loader(config, "eval", size) if config.scores_held_out else None
        if self.held_out:
            targets.check_held_out(self.held_out)
        self.sets = PerplexitySets(config, rows) if config.olmo_ppl_eval_interval > 0 else None
        self.suite = Suite(program) if config.has_named_evals else None

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the data of each thing that is scored, by its name."""
        return inputs.evaluated(self.held_out, self.sets) | (self.suite.fingerprints if self.suite else {})

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.program.compile(self.program.trace_eval_step(self.weights_only).lower())

    def compile(self) -> None:
        """All that will be needed, and refuses what does not fit."""
        if self.held_out or self.sets:
            memory_check.for_step(self.program, self.compiled, "an evaluation", "Lower eval_per_device_batch_size")
        if self.suite:
            self.suite.compile()

    def after(self, step: int, state: TrainState, between_batches: Callable[[], None]) -> Record:
        """The results of those that are due after this step."""
        record: Record = {}
        state = self.program.for_evaluation(state)
        for name in self._due(step):
            record |= self.record(name, state, between_batches)
        return record

    def due(self, step: int) -> bool:
        return bool(self._due(step))

    def record(self, name: str, state: TrainState, between_batches: Callable[[], None]) -> Record:
        config = self.program.config
        if self.suite and name in self.suite.parts:
            return self.suite.record(name, state.params, between_batches)
        if self.sets and name != HELD_OUT:
            name = name.removeprefix(OLMO)
            return perplexity_record(name, self._totals(state, self.sets.batches(name), between_batches))
        sums = self._totals(state, self._held_out_batches(), between_batches)
        return evaluation_record(sums, config.z_loss_multiplier)

    def batches(self, name: str) -> int | None:
        """If it is known."""
        suite = self.suite
        return len(suite.likelihoods.batches(suite.packed[name])) if suite and name in suite.parts else None

    def _held_out_batches(self) -> Iterator[Batch]:
        """They are kept for the next evaluation, so that text is tokenized once."""
        if self.kept:
            self.kept[0].seek(0)
            yield from (pickle.load(self.kept[0]) for _ in range(self.kept[1]))
            return
        assert self.held_out
        file, count = SpooledTemporaryFile(KEPT_TOKENS * TOKEN_BYTES), 0  # noqa: SIM115
        weakref.finalize(self, file.close)
        with closing(self.held_out.batches({})) as batches:
            for batch in rebatched((batch for batch, _ in batches), self.program.layout.eval_batch):
                with accessing("A temporary file for held-out data"):
                    pickle.dump(batch, file)
                count += 1
                yield batch
        self.kept = file, count

    def _due(self, step: int) -> list[str]:
        config = self.program.config
        periodic = range(config.eval_start_step, config.steps, config.eval_interval) if config.eval_interval > 0 else ()
        usual = step in periodic or step == config.steps - 1
        return [name for name in self.fingerprints if (self._sets_due(step) if name.startswith(OLMO) else usual)]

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
            with peers.synchronized_errors():  # A read can fail on one host alone.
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
