"""The log-likelihoods of continuations, on any mesh."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.evaluation.requests import SHORTEST_ROW, Packed, Request, Rows
from maxtext.kernels.cross_entropy import token_scores
from maxtext.models import prefixes
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, bind
from maxtext.parallel.feed import Feed
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.step import over_passes


class Scores(NamedTuple):
    """For each request."""

    totals: np.ndarray
    lasts: np.ndarray  # Of its last token alone.
    greedy: np.ndarray  # Whether each token was the likeliest.


class Likelihoods:
    def __init__(self, program: Program) -> None:
        self.program, self.steps = program, dict[Any, jax.stages.Compiled]()
        self._gathered = jax.jit(lambda params: params, out_shardings=program.rules.sharding())
        # Transformer Engine's attention must be told how many documents a row can have.
        limit = program.config.max_segments_per_seq if program.config.packed else 1
        self.max_segments = limit if program.tuning.attention == "cudnn_te" else 0

    def pack(self, requests: Sequence[Request], choices: bool) -> Packed:
        """`choices` says that neighbours can have the same context."""
        program, longest, ways = self.program, self.program.config.max_target_length, self.program.layout.size(*TOKENS)
        attends = all(layer.attention for layer in program.spec.layers) and not prefixes.obstacle(program.spec)
        if not (choices and attends and not program.tuning.pipeline):
            return Packed(requests, [longest], False, self.max_segments)
        shorter = [SHORTEST_ROW << power for power in range((longest // SHORTEST_ROW).bit_length())]
        return Packed(requests, [*(size for size in shorter if size % ways == 0), longest], True, 0)

    def batches(self, packed: Packed) -> range:
        """The first row of each. One is a pass for each core, with no more tokens than a pass of held-out data."""
        program = self.program
        unit, cores = program.fewest_rows * program.tuning.cores, program.tuning.cores
        most = cores * program.feed(program.layout.eval_batch, training=False).sides[1]
        most *= program.config.max_target_length // packed.length
        count, fewest = len(packed.rows), min(most // 4, len(packed.rows))
        sizes = range(most + -most % unit, max(fewest, 1) - 1, -unit)
        return range(0, count, min(sizes, key=lambda size: -count % size // (count // 50 + 1)))  # Within 2% of padding.

    def traced(self, packed: Packed) -> jax.stages.Traced:
        program, rows = self.program, jax.tree.map(self._feed(packed).shape, packed.batch(0, 1)[0])
        one_pass = partial(_one_pass, program.model, packed.shared, packed.shared or self.max_segments != 1)
        step = jax.jit(over_passes(one_pass, program.model), out_shardings=program.rules.sharding())
        weights = self._gathered.eval_shape(program.weights) if program.model.target.cores else program.weights
        with program.tracing():
            return step.trace(weights, rows)

    def compiled(self, packed: Packed) -> jax.stages.Compiled:
        if (shape := (self._feed(packed).sides, packed.length, packed.scored, packed.shared)) not in self.steps:
            self.steps[shape] = self.program.compile(self.traced(packed).lower())
            memory_check.for_step(self.program, self.steps[shape], "an evaluation", "Lower eval_per_device_batch_size")
        return self.steps[shape]

    def __call__(self, params: Params, packed: Packed, between: Callable[[], None] = lambda: None) -> Scores:
        """Sums are in float64. The device stays one batch ahead of the host."""
        step, feed, starts, count = (
            self.compiled(packed),
            self._feed(packed),
            self.batches(packed),
            len(packed.requests),
        )
        params = self._gathered(params) if self.program.model.target.cores else params  # Once, and not for each batch.
        scores, pending = Scores(np.zeros(count), np.zeros(count), np.ones(count, bool)), []

        def add(owners: np.ndarray, results: Any) -> None:
            numbers = owners[real := owners >= 0]
            likelihoods, greedy = (array.reshape(owners.shape)[real] for array in jax.device_get(results))
            np.add.at(scores.totals, numbers, likelihoods.astype(float))
            last = np.diff(numbers, append=-1) != 0
            scores.lasts[numbers[last]], scores.greedy[numbers[~greedy]] = likelihoods[last], False

        for start in starts:
            between()
            rows, owners = packed.batch(start, starts.step)
            pending.append((owners, step(params, feed.put_all(rows))[1]))
            if len(pending) > 1:
                add(*pending.pop(0))
        add(*pending.pop())
        return scores

    def _feed(self, packed: Packed) -> Feed:
        cores, usual = self.program.tuning.cores, self.program.feed(self.program.layout.eval_batch, training=False)
        return Feed((cores, self.batches(packed).step // cores), usual.sharding)


def _one_pass(model: Transformer, shared: bool, segmented: bool, params: Params, rows: Rows) -> tuple[Any, Any]:
    model, branches = bind(model, params), prefixes.Branches(rows.segments, rows.branches, rows.positions)
    beside = rows.positions, rows.segments if segmented else None, rows.segments > 0, None
    hidden: Array = model.outputs(rows.inputs, *beside, prefixes=branches if shared else None).hidden
    hidden = jnp.take_along_axis(hidden, rows.places[..., None], axis=1, mode="promise_in_bounds")
    return (), token_scores(hidden, model.output_matrix, rows.targets, model.spec.logits_cap, model.target)
