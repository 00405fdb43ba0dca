"""The pipeline schedule. All stages work at once, in ticks, and autodiff gives the backward schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from maxtext.parallel.rules import Rules, vmap_over
from maxtext.specs.pipeline import Pipeline

# Maps (a stage's weights, x, the side inputs of x's sequences, repeat) to x and to arrays of [layer, batch, ...].
Stage = Callable[[Any, Any, Any, Any], tuple[Any, Any]]


def pipelined(
    plan: Pipeline, rules: Rules, stage: Stage, stage_weights: Any, x: Any, side_inputs: Any
) -> tuple[Any, Any]:
    """Runs the pytree x through the stages in micro-batches. Returns the output, and their aux as [layer, batch, ...].

    `stage_weights` lead with the stage dimension, and x and `side_inputs` with the batch dimension.
    """
    stages, count, turns = plan.stages, plan.microbatches, plan.microbatches * plan.repeats
    inner = rules.within("stage")
    ways, by_stage = rules.size(inner.batch), PartitionSpec("stage", *inner.stream)

    def split(array: Array) -> Array:
        """Reshapes to [micro-batch, batch, ...], so that no sequence leaves its data-parallel shard."""
        parts = array.reshape(ways, count, -1, *array.shape[1:]).swapaxes(0, 1)
        return parts.reshape(count, -1, *array.shape[1:])

    def join(array: Array) -> Array:
        return array.reshape(count, ways, -1, *array.shape[2:]).swapaxes(0, 1).reshape(-1, *array.shape[2:])

    def work(tick: Array, index: Array, stage_weights: Any, waiting: Any, arrived: Any) -> tuple[Any, Any]:
        turn = tick - index  # Out of range in the bubble, where nothing reads the results.
        repeat = jnp.clip(turn // count, 0, plan.repeats - 1) if plan.repeats > 1 else 0

        def taken(waiting: Array, arrived: Array) -> Array:
            return inner.place_stream(jnp.where(index == 0, waiting[tick % count], arrived))

        inputs_of_turn = jax.tree.map(lambda array: array[turn % count], side_inputs)
        return stage(stage_weights, jax.tree.map(taken, waiting, arrived), inputs_of_turn, repeat)

    def one_tick(state: tuple[Any, Any], tick: Array) -> tuple[tuple[Any, Any], Any]:
        """Runs every stage once, and passes each output on to the next stage.

        The first stage's `waiting` holds the inputs, then what returns for a repeat, and at last the outputs.
        """
        waiting, arrived = state
        on_stages = vmap_over("stage", work, (None, 0, 0, 0, 0))
        outputs, aux = on_stages(tick, jnp.arange(stages), stage_weights, waiting, arrived)
        arrived = rules.shard_map(pass_on, [by_stage], by_stage)(outputs)
        returned = tick - (stages - 1)

        def requeued(waiting: Array, arrived: Array) -> Array:
            entry = jnp.where(returned >= 0, arrived, waiting[:, returned % count])
            return queued(lax.dynamic_update_index_in_dim(waiting, entry, returned % count, 1))

        return (jax.tree.map(requeued, waiting, arrived), arrived), aux

    def pass_on(outputs: Array) -> Array:
        return lax.ppermute(outputs, "stage", [(index, (index + 1) % stages) for index in range(stages)])

    def queued(waiting: Array) -> Array:
        return rules.place(waiting, "stage", None, *inner.stream)

    def by_layer(aux: Array) -> Array:
        """Drops the bubble from [tick, stage, layer, batch, ...], and returns [layer, batch, ...]."""
        aux = rules.place(aux, None, None, None, inner.batch)
        busy = jnp.stack([aux[index : index + turns, index] for index in range(stages)], 1)
        layers = jnp.moveaxis(busy.reshape(plan.repeats, count, *busy.shape[1:]), 1, 3)
        return jax.vmap(join)(layers.reshape(-1, *layers.shape[3:]))

    side_inputs = jax.tree.map(lambda array: rules.place(split(array), None, inner.batch), side_inputs)
    inputs = jax.tree.map(lambda array: split(inner.place_stream(array)), x)
    waiting = jax.tree.map(lambda array: queued(jnp.broadcast_to(array, (stages, *array.shape))), inputs)
    arrived = jax.tree.map(lambda array: jnp.zeros((stages, *array.shape[1:]), array.dtype), inputs)
    (waiting, _), aux = lax.scan(one_tick, (waiting, arrived), jnp.arange(turns + stages - 1))
    outputs = jax.tree.map(lambda array: rules.place_stream(inner.place_stream(join(array[0]))), waiting)
    return outputs, jax.tree.map(by_layer, aux)
