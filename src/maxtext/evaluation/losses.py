"""The evaluations that compute the training loss: on held-out data, and on OLMo-core's perplexity sets."""

import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import jax

from maxtext.data import targets
from maxtext.data.batch import Batch, rebatched
from maxtext.data.loader import Loader
from maxtext.errors import accessing
from maxtext.evaluation import fingerprints
from maxtext.evaluation.execution import compile_step, fetch_results
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.metrics.report import Record, evaluation_record, perplexity_record
from maxtext.runtime import peers
from maxtext.specs.layout import eval_global_batch
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.state import TrainState

CACHED_TOKENS = 2**24  # This many held-out tokens stay in memory. More go to a temporary file.
TOKEN_BYTES = 18  # What a position takes in the arrays of a packed batch.


class LossStep:
    """Sums the loss over batches, with one compiled step for all evaluations of this kind."""

    def __init__(self, program: Program, weights_only: bool) -> None:
        self.program, self._weights_only = program, weights_only
        self._compiled: jax.stages.Compiled | None = None

    def compile(self) -> jax.stages.Compiled:
        if self._compiled is None:
            self._compiled = compile_step(self.program, self.program.trace_eval_step(self._weights_only))
        return self._compiled

    def totals(self, state: TrainState, batches: Iterator[Batch], before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns each of the step's sums, added up over all batches in float64."""
        totals: dict[str, float] = defaultdict(float)
        for sums in fetch_results(self._dispatch(state, batches, before_batch)):
            for name, value in sums.items():
                totals[name] += float(value)
        return totals

    def _dispatch(self, state: TrainState, batches: Iterator[Batch], before_batch: Callable[[], None]) -> Iterator[Any]:
        step = self.compile()
        while True:
            with peers.synchronized_errors():  # A read can fail on one host alone.
                batch = next(batches, None)
            if batch is None:
                return
            before_batch()
            yield step(state, self.program.place(batch, training=False))


class HeldOutEvaluation:
    """Computes the loss on the held-out split of the run's data."""

    batch_count: int | None = None

    def __init__(self, step: LossStep) -> None:
        self._step, self._program = step, step.program
        config = self._program.config
        self._loader = Loader(config, "eval", eval_global_batch(config, self._program.layout))
        targets.check_held_out(self._loader)
        self._cache: tuple[IO[bytes], int] | None = None  # The pickled batches, and their number.
        self.fingerprint = fingerprints.of_held_out(self._loader)

    def compile(self) -> None:
        self._step.compile()

    def evaluate(self, state: TrainState, before_batch: Callable[[], None]) -> Record:
        totals = self._step.totals(state, self.batches(), before_batch)
        return evaluation_record(totals, self._program.config.z_loss_multiplier)

    def batches(self) -> Iterator[Batch]:
        """Yields the held-out batches. They are cached for the next evaluation, so that text is tokenized once."""
        if self._cache:
            cached, count = self._cache
            cached.seek(0)
            for _ in range(count):
                yield pickle.load(cached)
            return
        file, count = SpooledTemporaryFile(CACHED_TOKENS * TOKEN_BYTES), 0  # noqa: SIM115
        weakref.finalize(self, file.close)
        with closing(self._loader.batches({})) as batches:
            for batch in rebatched((batch for batch, _ in batches), self._program.layout.eval_batch):
                with accessing("A temporary file for held-out data"):
                    pickle.dump(batch, file)
                count += 1
                yield batch
        self._cache = file, count


class PerplexityEvaluation:
    """Computes the loss on one of OLMo-core's perplexity sets."""

    batch_count: int | None = None

    def __init__(self, step: LossStep, sets: PerplexitySets, name: str) -> None:
        self._step, self._sets, self._name = step, sets, name
        self.fingerprint = fingerprints.of_perplexity_set(sets, name)

    def compile(self) -> None:
        self._step.compile()

    def evaluate(self, state: TrainState, before_batch: Callable[[], None]) -> Record:
        return perplexity_record(self._name, self._step.totals(state, self._sets.batches(self._name), before_batch))
