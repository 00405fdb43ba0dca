"""Gives each array of the training state its sharding and its kind of memory."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from maxtext.configs.schema import Config
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, declared
from maxtext.parallel.rules import Rules
from maxtext.trainers.diloco import state as diloco_state
from maxtext.trainers.state import TrainState


def weight_shapes(model: Transformer, rules: Rules) -> Params:
    """Returns the shape of each of a model's weights, with its sharding."""
    return {
        name: with_sharding(weight.get_value(), rules.weight(name, weight.shape, weight.logical_axes))
        for name, weight in declared(model).items()
    }


def state_shardings(config: Config, model: Transformer, rules: Rules, replica: TrainState) -> Any:
    """Returns the shardings of the training state, given the shapes of one `replica` of it.

    An array of the optimizer is sharded like the weight under whose name it is. Any other is on every device.
    """
    weights = declared(model)

    def sharding_of(path: Any, array: jax.ShapeDtypeStruct) -> NamedSharding:
        name, of_optimizer = getattr(path[-1], "key", ""), path[0].name == "opt_state"
        weight = weights.get(name)
        if weight is None or not (array.shape == weight.shape or _is_per_output(array.shape, weight.shape)):
            return rules.sharding()
        over_data = of_optimizer and config.shard_optimizer_over_data
        sharding = rules.weight(name, weight.shape, weight.logical_axes, over_data)
        if array.shape != weight.shape:
            *stack, _, outputs = [*sharding.spec, *[None] * array.ndim][: array.ndim]
            sharding = rules.sharding(*stack, None, outputs)
        offloaded = of_optimizer and config.optimizer_memory_host_offload
        return sharding.with_memory_kind("pinned_host") if offloaded else sharding

    shardings = jax.tree.map_with_path(sharding_of, replica)
    if not config.enable_diloco:
        return shardings
    layers = {name: model.spec.owners[name.split(".")[1]] for name in weights if name.startswith("layers.")}
    return diloco_state.shardings(config, rules.mesh, jax.tree.map(with_sharding, replica, shardings), layers)


def on_device(arrays: Any, shardings: Any) -> Any:
    """Brings the arrays that are offloaded to the host into the devices' memory."""

    def fetched(array: jax.Array, sharding: Any) -> jax.Array:
        offloaded = sharding.memory_kind == "pinned_host"
        return jax.device_put(array, sharding.with_memory_kind("device")) if offloaded else array

    return jax.tree.map(fetched, arrays, shardings)


def with_sharding(array: jax.ShapeDtypeStruct, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def _is_per_output(shape: tuple[int, ...], matrices: tuple[int, ...]) -> bool:
    """Returns whether an array has one value for each output of a stack of matrices, as NorMuon's state does."""
    return len(matrices) > 1 and shape == (*matrices[:-2], 1, matrices[-1])
