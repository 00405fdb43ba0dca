"""Places a model's layers in a deeper model, and finds the weights with which a new layer changes nothing."""

from collections.abc import Sequence
from dataclasses import replace

from maxtext import registry
from maxtext.errors import InputError
from maxtext.layers.mlp.spec import Mlp
from maxtext.layers.moe.spec import MixtureOfExperts
from maxtext.layers.part import Part
from maxtext.layers.stacks import outer_table, part_of, parts_of, residual_of
from maxtext.layers.table import entries
from maxtext.specs.model import LayerSpec, ModelSpec, Sublayer
from maxtext.tools.grow.settings import DEPTH, LAYER_KEYS


def positions_of(old: ModelSpec, new: ModelSpec, keep: Sequence[int]) -> dict[int, int]:
    """Returns, for each layer of the new model that is one of the old, its old number.

    The layers keep their order and their kinds. New layers are spread evenly between them, as in LLaMA Pro. They come
    as late as they can if they would otherwise pass their arrays to an old layer, or renumber a plug-in.
    """
    count, outside = len(new.layers), {name: entry.shape for name, entry in entries(outer_table(old))}
    for name, entry in entries(outer_table(new)):
        if outside.get(name) != entry.shape:
            raise InputError(f"The shape of {name} depends on the layers, so {DEPTH} cannot change.")
    places = [[place for place in range(count) if alike(old, new, number, place)] for number in keep]
    chosen = _rising(keep, places, [index * count // len(keep) for index in range(len(keep))])
    has_plugins = any(part.use and part.use.kind.module for layer in new.layers for part in _parts(new, layer))
    if has_plugins or (new.moe and new.moe.router.kind.module) or _sharing(new, chosen):
        chosen = _rising(keep, places, range(len(keep)))
    if sharing := _sharing(new, chosen):
        raise InputError(f"A new layer's {sharing} would pass its results to old layers. Choose another {DEPTH}.")
    positions = dict(zip(chosen, keep, strict=True))
    for depth in range(new.mtp_depth):
        if not alike(old, new, len(old.layers) + depth, count + depth):
            raise InputError(
                "The layers for multi-token prediction are like the last layer, which would be of another kind. "
                f"Choose another {DEPTH}, or leave them out with mtp_num_layers=0."
            )
        positions[count + depth] = len(old.layers) + depth
    return positions


def alike(old: ModelSpec, new: ModelSpec, number: int, place: int) -> bool:
    """Returns whether the new model's layer at `place` can compute what the old model's layer `number` does."""

    def same(before: Sublayer, after: Sublayer) -> bool:
        if not old.moe and before.part is Mlp and after.part is MixtureOfExperts:
            after = replace(after, part=before.part, use=before.use, stack=before.stack)
        return before == after

    before, after = old.every_layer[number].sublayers, new.every_layer[place].sublayers
    return len(before) == len(after) and all(map(same, before, after))


def neutral_values(model: ModelSpec, layer: LayerSpec) -> dict[str, float]:
    """Returns the stored values, by the weights' full names, with which a layer passes the residual stream on."""
    values: dict[str, float] = {}
    for sublayer in layer.sublayers:
        own = {f"{sublayer.stack}.{name}": value for name, value in _neutral(part_of(model, sublayer)).items()}
        # A norm would scale the first update of a zero output up to full size, so there its gains are the zeros.
        values |= {f"{sublayer.post_norm}.scale": 0.0} if sublayer.post_norm else own
        if sublayer.part.is_branch:
            scheme = _neutral(residual_of(model, sublayer))
            values |= {f"{sublayer.residual}.{name}": value for name, value in scheme.items()}
    offset = model.scales.gain_offset
    return {f"layers.{name}": value - offset if name.endswith(".scale") else value for name, value in values.items()}


def _neutral(part: Part) -> dict[str, float]:
    """Returns a part's `neutral_weights`. A plug-in must define them itself, as its own code can add anything."""
    assert part.use
    definer = next(base for base in type(part).__mro__ if "neutral_weights" in vars(base))
    if part.use.kind.module and definer.__module__.startswith("maxtext."):
        raise InputError(
            f"A new layer must change nothing, and {part.use.kind} does not say with which weights. "
            f"Give its class the method neutral_weights, or leave {DEPTH} as it is."
        )
    with registry.plugin_errors():
        values = part.neutral_weights()
    if values is None:
        raise InputError(
            f"A new layer must change nothing, and {part.use.kind.name} has no such weights. Leave {DEPTH} as it is."
        )
    if unknown := values.keys() - part.entries.keys():
        raise registry.fault(part.neutral_weights, f"{min(unknown)} is not one of {', '.join(part.entries)}")
    return dict(values)


def _rising(keep: Sequence[int], places: Sequence[Sequence[int]], wanted: Sequence[int]) -> list[int]:
    """Chooses one of each layer's possible places, in rising order, each as near as it can be to the wanted one."""
    latest: list[int] = []
    for number, own in zip(reversed(keep), reversed(places), strict=True):
        if not (possible := [place for place in own if not latest or place < latest[-1]]):
            raise InputError(
                f"The new model has no place for the source's layer {number}: a layer keeps its kind and its order, "
                f"and only a dense model's plain MLP can become experts. Change {DEPTH}, or the keys that say which "
                f"layer is of which kind: {', '.join(LAYER_KEYS)}, first_num_dense_layers."
            )
        latest.append(possible[-1])
    chosen: list[int] = []
    for own, last, ideal in zip(places, reversed(latest), wanted, strict=True):
        first = chosen[-1] + 1 if chosen else 0
        chosen.append(min((abs(place - ideal), place) for place in own if first <= place <= last)[1])
    return chosen


def _parts(model: ModelSpec, layer: LayerSpec) -> list[Part]:
    return [*parts_of(model, layer).values(), residual_of(model)]


def _sharing(model: ModelSpec, chosen: Sequence[int]) -> str | None:
    """Returns the name of a part that shares arrays with later layers, in a new layer before an old one."""
    inserted = (model.layers[place] for place in range(chosen[-1]) if place not in chosen)
    return next((part.name for layer in inserted for part in _parts(model, layer) if part.shares()), None)
