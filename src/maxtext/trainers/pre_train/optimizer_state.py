"""Gives a new run the optimizer state of an earlier one, for load_optimizer_state.

It takes what the optimizer has learned about the gradients: the moments, and the count that corrects their bias. What
belongs to the earlier run's schedule or data starts anew, as in any new run.
"""

from typing import Any

import jax

from maxtext import registry
from maxtext.checkpoint import restoring
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.suitability import WITHOUT_OPTIMIZER
from maxtext.errors import InputError, note
from maxtext.optimizers import spikes
from maxtext.runtime import peers
from maxtext.specs.conversion import Affine, conversions
from maxtext.specs.model import model_spec
from maxtext.trainers.pre_train.program import Program, State

OF_THE_OPTIMIZER = ("opt_state.", "inner_state.opt_state.", "outer_momentum.")
# Schedule-free AdamW's average takes the place of a schedule, so it starts anew too.
SCHEDULE_FREE_AVERAGE = ("total_weight", "z", "remainder")
# If a weight is multiplied by a, each of these is multiplied by a to this power.
POWERS = {"mu": -1, "trace": -1, "nu": -2, "neuron_nu": 0, "outer_momentum": 1}


def check(program: Program, saved: Checkpoint) -> None:
    """Refuses a state that this job's optimizer cannot take, before any array is read. Every host must call this."""
    config, nodes = program.config, jax.tree.leaves(program.shapes, is_leaf=spikes.is_clock)
    own_average = program.optimizer.averages and not (config.ema_decay or config.opt_type == "schedule_free_adamw")
    if own_average or not any(map(spikes.is_clock, nodes)):
        kind = registry.get("optimizer", config.opt_type, config.plugins)
        reason = "keeps weights of its own" if own_average else "has no optax.ScaleByScheduleState to start anew"
        raise InputError(f"load_optimizer_state=true cannot be used with {kind}, which {reason}. {WITHOUT_OPTIMIZER}")
    with peers.synchronized_errors():
        stored = restoring.stored_shapes(saved.path)
    for name, shape in _carried(program).items():
        if not restoring.fits(name, stored.get(name), shape.shape):
            raise InputError(
                f"load_optimizer_state=true needs the array {name} of shape {shape.shape}, and {saved.path} has "
                f"{stored.get(name, 'none')}. Use that run's optimizer and weights. {WITHOUT_OPTIMIZER}"
            )
    _factors(program, saved)


def loaded_into(state: State, program: Program, saved: Checkpoint) -> State:
    """Returns a new run's `state` with the optimizer state of a checkpoint. It uses up the arrays of `state`."""
    carried, arrays = _carried(program), restoring.by_name(state)
    for name in carried:  # So that the devices never hold two optimizer states.
        arrays[name].delete()
    arrays |= restoring.restore_named(saved.path, carried)
    for name, factor in _factors(program, saved).items():
        sharding = carried[name].sharding
        on_device = sharding.with_memory_kind("device") if sharding.memory_kind == "pinned_host" else sharding
        arrays[name] = jax.device_put(Affine(factor)(jax.device_put(arrays[name], on_device)), sharding)
    weights = "trained weights, not their moving average," if saved.config.ema_decay else "weights"
    note(f"taking the {weights} and the optimizer state of {saved.path}. Steps, the schedule and the data start anew")
    return jax.tree.unflatten(jax.tree.structure(state), arrays.values())


def _carried(program: Program) -> dict[str, Any]:
    """Returns the shapes of the arrays that a new run takes over, by name."""
    shapes = jax.tree.map(lambda node: None if spikes.is_clock(node) else node, program.shapes, is_leaf=spikes.is_clock)
    anew = SCHEDULE_FREE_AVERAGE if program.config.opt_type == "schedule_free_adamw" else ()
    return {
        name: shape
        for name, shape in restoring.by_name(shapes).items()
        if name.startswith(OF_THE_OPTIMIZER)
        and restoring.HISTORY not in name
        and name.partition("opt_state.")[2].partition(".")[0] not in anew
    }


def _factors(program: Program, saved: Checkpoint) -> dict[str, float]:
    """Returns the factor on each array whose weight is rescaled as it is loaded, as under YaRN in latent attention."""
    changes = conversions(model_spec(saved.config), program.spec)
    factors = {}
    for name in _carried(program):
        weight = max((weight for weight in changes if name.endswith(f".{weight}")), key=len, default=None)
        if weight is None or changes[weight].times == 1:
            continue
        field = name.removesuffix(f".{weight}").rpartition(".")[2]
        if field not in POWERS:
            raise InputError(
                f"load_optimizer_state=true: this job scales {weight} otherwise than {saved.path}, and there is no "
                f"rule to rescale {name}. Use that run's parametrization. {WITHOUT_OPTIMIZER}"
            )
        factors[name] = changes[weight].times ** POWERS[field]
    return factors
