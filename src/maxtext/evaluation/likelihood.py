"""Computes the log-likelihoods of continuations on any mesh, for named sets, tasks and lm-evaluation-harness."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.evaluation import fingerprints
from maxtext.evaluation.execution import compile_step, fetch_results
from maxtext.evaluation.positions import PositionRanges
from maxtext.evaluation.requests import SHORTEST_SEQUENCE, PackedRequests, Request, RequestBatch
from maxtext.evaluation.sets import EvalSet
from maxtext.evaluation.tasks import EvalTask
from maxtext.kernels.cross_entropy import token_scores
from maxtext.layers.attention.branches import Branches
from maxtext.layers.stacks import takes_branches
from maxtext.metrics.report import Record
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, bind
from maxtext.parallel.feed import Feed
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.state import TrainState
from maxtext.trainers.step import over_micro_batches


class Scores(NamedTuple):
    """The results of a list of requests, with one entry for each."""

    totals: np.ndarray  # The log-likelihood of the continuation.
    lasts: np.ndarray  # The log-likelihood of its last token alone.
    greedy: np.ndarray  # Whether each of its tokens was the likeliest.
    by_position: np.ndarray  # Not by request: the sum of the log-likelihoods that each position gives its targets.


class Likelihoods:
    """Packs requests into sequences and scores them, with one compiled step for each shape of batch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._steps: dict[Any, jax.stages.Compiled] = {}
        self._replicate = jax.jit(lambda params: params, out_shardings=program.rules.sharding())
        # Transformer Engine's attention must be told how many documents a sequence can have.
        limit = program.config.max_segments_per_seq if program.config.packed else 1
        self._max_segments = limit if program.tuning.attention == "cudnn_te" else 0

    def pack(self, requests: Sequence[Request], choices: bool) -> PackedRequests:
        """Packs requests into sequences. `choices` says that neighbouring requests can have the same context."""
        program, longest = self.program, self.program.config.max_target_length
        attends = takes_branches(program.spec)
        if not (choices and attends and not program.tuning.pipeline):
            return PackedRequests(requests, [longest], False, self._max_segments)
        shorter = [SHORTEST_SEQUENCE << power for power in range((longest // SHORTEST_SEQUENCE).bit_length())]
        lengths = [length for length in shorter if length % program.layout.size(*TOKENS) == 0]
        return PackedRequests(requests, [*lengths, longest], True, 0)

    def batch_starts(self, packed: PackedRequests) -> range:
        """Returns the index of each batch's first sequence. The range's step is the batch size.

        A batch is one micro-batch for each core, with no more tokens than a micro-batch of held-out data.
        """
        program, count = self.program, len(packed.sequences)
        multiple = program.min_sequences * program.tuning.cores
        largest = program.tuning.cores * program.feed(program.layout.eval_batch, training=False).dims[1]
        largest *= program.config.max_target_length // packed.length
        smallest = max(min(largest // 4, count), 1)
        sizes = range(largest + -largest % multiple, smallest - 1, -multiple)
        # The largest size with the least padding wins. Padding is counted in units of 2% of the sequences.
        return range(0, count, min(sizes, key=lambda size: -count % size // (count // 50 + 1)))

    def traced(self, packed: PackedRequests) -> jax.stages.Traced:
        """Traces the step that scores one batch of these requests."""
        program, batch = self.program, jax.tree.map(self._feed(packed).shape, packed.batch(0, 1)[0])
        segmented = packed.shared or self._max_segments != 1
        score = partial(_score_micro_batch, program.model, packed.shared, segmented)
        step = jax.jit(over_micro_batches(score, program.model), out_shardings=program.rules.sharding())
        weights = self._replicate.eval_shape(program.weights) if program.model.target.cores else program.weights
        with program.tracing():
            return step.trace(weights, batch)

    def compile(self, packed: PackedRequests) -> jax.stages.Compiled:
        """Returns the compiled step for these requests. Every host must call this."""
        shape = self._feed(packed).dims, packed.length, packed.scored_length, packed.shared
        if shape not in self._steps:
            self._steps[shape] = compile_step(self.program, self.traced(packed))
        return self._steps[shape]

    def __call__(
        self, params: Params, packed: PackedRequests, before_batch: Callable[[], None] = lambda: None
    ) -> Scores:
        """Returns the scores of all requests, summed in float64."""
        count = len(packed.requests)
        scores = Scores(np.zeros(count), np.zeros(count), np.ones(count, bool), np.zeros(packed.length))
        for request_ids, positions, results in fetch_results(self._dispatch(params, packed, before_batch)):
            is_scored = request_ids >= 0
            requests = request_ids[is_scored]
            likelihoods, greedy = (array.reshape(request_ids.shape)[is_scored] for array in results)
            np.add.at(scores.totals, requests, likelihoods.astype(float))
            np.add.at(scores.by_position, positions[is_scored], likelihoods.astype(float))
            is_last = np.diff(requests, append=-1) != 0
            scores.lasts[requests[is_last]] = likelihoods[is_last]
            scores.greedy[requests[~greedy]] = False
        return scores

    def _dispatch(
        self, params: Params, packed: PackedRequests, before_batch: Callable[[], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """Starts each batch. Yields each scored token's request and position, and the results on the devices."""
        step, feed, starts = self.compile(packed), self._feed(packed), self.batch_starts(packed)
        if self.program.model.target.cores:
            params = self._replicate(params)  # Once, and not for each batch.
        for start in starts:
            before_batch()
            batch, request_ids = packed.batch(start, starts.step)
            positions = np.take_along_axis(batch.positions, batch.scored_positions, axis=1)
            yield request_ids, positions, step(params, feed.put_all(batch))[1]

    def _feed(self, packed: PackedRequests) -> Feed:
        cores, usual = self.program.tuning.cores, self.program.feed(self.program.layout.eval_batch, training=False)
        return Feed((cores, self.batch_starts(packed).step // cores), usual.sharding)


class RequestEvaluation:
    """Scores one of eval_sets or eval_tasks, whose requests are packed once."""

    def __init__(self, likelihoods: Likelihoods, source: EvalSet | EvalTask) -> None:
        self._likelihoods, self._source = likelihoods, source
        self._packed = likelihoods.pack(source.requests, choices=isinstance(source, EvalTask))
        self.fingerprint = fingerprints.of_requests(source)
        self.batch_count: int | None = len(likelihoods.batch_starts(self._packed))
        config = likelihoods.program.config
        by_position = config.eval_position_bounds and isinstance(source, EvalSet)
        self._ranges = PositionRanges(config, source.name, source.requests) if by_position else None

    def compile(self) -> None:
        self._likelihoods.compile(self._packed)

    def evaluate(self, state: TrainState, before_batch: Callable[[], None]) -> Record:
        scores = self._likelihoods(state.params, self._packed, before_batch)
        metrics = self._source.metrics(scores.totals, scores.lasts)
        if self._ranges:
            metrics |= self._ranges.metrics(scores.by_position)
        return {f"eval/{self._source.name}/{metric}": float(value) for metric, value in metrics.items()}


def _score_micro_batch(
    model: Transformer, shared: bool, segmented: bool, params: Params, batch: RequestBatch
) -> tuple[Any, Any]:
    """Returns no sums, and for each scored position its target's log-likelihood and whether that is the likeliest."""
    model = bind(model, params)
    branches = Branches(batch.segments, batch.branches, batch.positions) if shared else None
    segments, padding_mask = batch.segments if segmented else None, batch.segments > 0
    hidden: Array = model(batch.inputs, batch.positions, segments, padding_mask, None, branches=branches).hidden
    hidden = jnp.take_along_axis(hidden, batch.scored_positions[..., None], axis=1, mode="promise_in_bounds")
    return (), token_scores(hidden, model.output_matrix, batch.targets, model.spec.logits_cap, model.target)
