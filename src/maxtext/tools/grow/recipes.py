"""Says how each weight of the grown model is made, from the two models' tables of weights. No JAX is imported."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from maxtext.layers.stacks import all_weights
from maxtext.layers.table import Entry, Init, Projection, Weight
from maxtext.specs import mup
from maxtext.specs.model import ModelSpec
from maxtext.tools.grow import depth, experts
from maxtext.tools.grow.experts import Derivation


class Recipe(NamedTuple):
    """Describes one weight. Layer i of a stacked one is `times[i] * source[rows[i]] + plus[i]`."""

    shape: tuple[int, ...]
    derivation: Derivation
    init: Init = Init()  # What stands for the source, if the derivation has none.
    rows: tuple[int, ...] = ()
    times: tuple[float, ...] = ()
    plus: tuple[float, ...] = ()
    uneven: tuple[bool, ...] = ()  # For each layer, whether its copies differ.


def shapes_of(model: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Returns the stored shape of each of a model's weights."""
    return {
        name: (count, *entry.shape) if name.startswith("layers.") else entry.shape
        for name, (entry, count) in all_weights(model).items()
    }


def recipes_of(old: ModelSpec, new: ModelSpec, positions: Mapping[int, int]) -> dict[str, Recipe]:
    """Returns the recipe of each weight. `positions` maps the new numbers of the old layers to their old numbers."""
    before, after = shapes_of(old), shapes_of(new)
    derivations, first_factors = experts.derivations(old, new), mup.initial_factors(new)
    added = [place for place in range(len(new.layers)) if place not in positions]
    neutral = {place: depth.neutral_values(new, new.layers[place]) for place in added}

    @cache
    def row(stack: str, place: int) -> int:
        """Returns a layer's index in the source's stack. A new layer copies the last of its kind before it, if any."""
        owners = old.owners[stack]
        if place in positions:
            return owners.index(positions[place])
        ranked = [
            (not depth.alike(old, new, number, place), other > place, abs(other - place), number)
            for other, number in positions.items()
            if number in owners
        ]
        return owners.index(min(ranked)[-1]) if ranked else 0

    recipes = {}
    for name, (entry, _) in all_weights(new).items():
        derivation = derivations.get(name, Derivation(name if name in before else ""))
        if not name.startswith("layers."):
            recipes[name] = Recipe(after[name], derivation)
            continue
        places, source = new.owners[name.split(".")[1]], derivation.source
        factor = derivation.factor * (1 if source else first_factors.get(name, 1))
        fixed = [neutral.get(place, {}).get(name) for place in places]
        # Zeros cannot be uneven, so in a new layer, whose output is 0 anyway, the router's copies differ.
        tells_apart = derivation.copies > 1 and name.endswith(".router.kernel")
        recipes[name] = Recipe(
            after[name],
            derivation,
            _init(new, entry),
            rows=tuple(row(source.split(".")[1], place) for place in places) if source else (),
            times=tuple(factor if value is None else 0 for value in fixed),
            plus=tuple(value or 0 for value in fixed),
            uneven=tuple(derivation.uneven or (tells_apart and place in neutral) for place in places),
        )
    return recipes


def _init(model: ModelSpec, entry: Entry) -> Init:
    if isinstance(entry, Projection):
        return entry.init(model)
    return entry.init if isinstance(entry, Weight) else Init(mean=1 - model.scales.gain_offset)
