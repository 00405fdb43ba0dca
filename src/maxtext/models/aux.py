"""Collects the losses and metrics that parts return, over sublayers and over layers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext import registry
from maxtext.errors import InputError
from maxtext.layers.part import Output
from maxtext.layers.statistics import Reduction, Statistic
from maxtext.models.declared import check_shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reported:
    """One statistic's values, with how they are reduced and the layers that gave them.

    The values are [sequence, n] inside a layer, [layer, sequence, n] outside it, and a summary after a step.
    """

    values: Any
    reduction: Reduction = field(metadata={"static": True})
    layers: tuple[int, ...] = field(default=(), metadata={"static": True})
    # In a pipeline, the layers that report nothing, and have neutral values only because another stage's layer does.
    silent: frozenset[int] = field(default=frozenset(), metadata={"static": True})

    def neutral(self) -> "Reported":
        """Returns a copy whose values change no result."""
        return replace(self, values=jnp.full(self.values.shape, self.reduction.identity, self.values.dtype))


Aux = dict[str, Reported]


def aux_of(method: Any, output: Output, mask: Array) -> Aux:
    """Checks the losses and metrics that `method` returned, and reduces each over the tokens that `mask` weighs."""
    aux: Aux = {}
    for are_losses, statistics in ((True, output.losses), (False, output.metrics)):
        for name, statistic in statistics.items():
            if not isinstance(statistic, Statistic) or statistic.reduction.is_loss != are_losses or name in aux:
                wanted = "Loss(values)" if are_losses else "Mean(values), Sum(values) or Max(values)"
                raise registry.fault(method, f"{name} must be {wanted}, under a name of its own")
            values, reduction = statistic
            if reduction.per_token:
                check_shape(method, values, mask.shape, f"{name} values")
                values = reduction.by_sequence(values.astype(jnp.float32), mask.astype(jnp.float32))
            aux[name] = Reported(values if are_losses else jax.lax.stop_gradient(values), reduction)
    return aux


def merged(of_sublayers: Iterable[Aux]) -> Aux:
    """Combines what several parts of one layer have reported."""
    aux: Aux = {}
    for name, group in _by_name(of_sublayers).items():
        combine = jnp.maximum if group[0].reduction.combines == "max" else jnp.add
        aux[name] = group[0]
        for other in group[1:]:
            values, silent = combine(aux[name].values, other.values), aux[name].silent & other.silent
            aux[name] = replace(other, values=values, silent=silent)
    return aux


def joined(join: Callable[[Sequence[Array]], Array], of_layers: Iterable[Aux]) -> Aux:
    """Stacks or concatenates the values of several layers, in their order."""
    aux: Aux = {}
    for name, group in _by_name(of_layers).items():
        layers, silent = sum((each.layers for each in group), ()), frozenset().union(*(each.silent for each in group))
        aux[name] = Reported(join([each.values for each in group]), group[0].reduction, layers, silent)
    return aux


def without_silent_layers(aux: Aux) -> Aux:
    """Drops the neutral values that a pipeline's stages gave for the layers that do not report a statistic."""

    def dropped(each: Reported) -> Reported:
        kept = [index for index, number in enumerate(each.layers) if number not in each.silent]
        return Reported(each.values[np.array(kept)], each.reduction, tuple(each.layers[index] for index in kept))

    return {name: dropped(each) if each.silent else each for name, each in aux.items()}


def renumbered(aux: Aux, numbers: Callable[[tuple[int, ...]], Iterable[int]]) -> Aux:
    """Replaces each statistic's layer numbers by a function of them."""
    return {name: replace(each, layers=tuple(numbers(each.layers))) for name, each in aux.items()}


def _by_name(auxes: Iterable[Aux]) -> dict[str, list[Reported]]:
    groups: dict[str, list[Reported]] = {}
    for aux in auxes:
        for name, each in aux.items():
            if groups.setdefault(name, []) and groups[name][0].reduction != each.reduction:
                raise InputError(f"Two parts report {name} with another reduction or weight. Give each its own name.")
            groups[name].append(each)
    return groups
