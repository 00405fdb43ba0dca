"""Builds the parts that a model's spec names, and lists their weights. No JAX is imported."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from maxtext import registry
from maxtext.layers.embedding.spec import Embedding, Head, MtpInput
from maxtext.layers.part import Buffer, Part, Residual, checked_table, own_cache
from maxtext.layers.residual.spec import LayerNorm
from maxtext.layers.table import Entry, Table, entries
from maxtext.specs.model import MTP, LayerSpec, ModelSpec, Sublayer

OUTER_NAMES = ("embedding", "embedding_norm", "final_norm", "head", "residual", "layers", "spec", "target")


@lru_cache(maxsize=1024)
def part_of(model: ModelSpec, sublayer: Sublayer) -> Part:
    return sublayer.part(model, sublayer, sublayer.use)


@lru_cache(maxsize=1024)
def residual_of(model: ModelSpec, sublayer: Sublayer | None = None) -> Residual:
    """Returns the residual scheme around a sublayer, or with no sublayer the one that starts and ends the stream."""
    return model.residual.kind.thing(model, sublayer, model.residual)


@lru_cache(maxsize=256)
def parts_of(model: ModelSpec, layer: LayerSpec) -> dict[str, Part]:
    """Returns the parts of a layer by the names of their stacks."""
    parts: dict[str, Part] = {}
    for sublayer in layer.sublayers:
        parts[sublayer.stack] = part_of(model, sublayer)
        parts |= {name: LayerNorm(model) for name in sublayer.norms}
        if sublayer.residual:
            parts[sublayer.residual] = residual_of(model, sublayer)
    if layer.is_mtp:
        parts[MTP] = MtpInput(model)
    return parts


def stacks(model: ModelSpec) -> dict[str, Part]:
    """Returns, for each stack of weights, the part of the first layer that has it."""
    return {name: parts_of(model, model.every_layer[owners[0]])[name] for name, owners in model.owners.items()}


def all_parts(model: ModelSpec) -> list[tuple[Part, int]]:
    """Returns the parts of each distinct layer, with the number of such layers."""
    found: list[tuple[Part, int]] = []
    for layer, count in Counter(model.every_layer).items():
        weightless = [residual_of(model, each) for each in layer.sublayers if each.part.is_branch and not each.residual]
        found += [(part, count) for part in (*parts_of(model, layer).values(), *weightless)]
    return found


def shared_buffers(model: ModelSpec) -> dict[str, Buffer]:
    """Returns the arrays that the parts pass to later layers beside the residual stream."""
    return {name: buffer for part, _ in all_parts(model) for name, buffer in part.shares().items()}


@lru_cache(maxsize=64)
def outer_table(model: ModelSpec) -> Table:
    """Returns the table of the weights that are in no layer."""
    table = {**Embedding(model).table, **Head(model).table}
    if of_residual := checked_table(residual_of(model).model_weights):
        table["residual"] = of_residual
    for part in stacks(model).values():
        if not isinstance(part, Residual) and (own := checked_table(part.model_weights)):
            if part.name in OUTER_NAMES:
                raise registry.fault(
                    part.model_weights, f"the model has its own {part.name}. Give the class another name"
                )
            table[part.name] = own
    return table


def all_weights(model: ModelSpec) -> dict[str, tuple[Entry, int]]:
    """Returns each weight's entry by its full name, with the number of layers that have it, or 1 outside the layers."""
    found = {name: (entry, 1) for name, entry in entries(outer_table(model))}
    for stack, part in stacks(model).items():
        found |= {f"layers.{stack}.{name}": (entry, len(model.owners[stack])) for name, entry in part.entries.items()}
    return found


def residual_cache(sublayer: Sublayer) -> str:
    """Returns the name under which generation holds the cache of the residual scheme around a sublayer."""
    return f"{sublayer.role}.residual"


def layer_caches(model: ModelSpec, layer: LayerSpec, length: int) -> dict[str, Mapping[str, Buffer] | None]:
    """Returns the cache that each part of a layer declares for sequences of this length."""
    caches = {each.stack: own_cache(part_of(model, each), length) for each in layer.sublayers}
    branches = [each for each in layer.sublayers if each.part.is_branch]
    return caches | {residual_cache(each): own_cache(residual_of(model, each), length) for each in branches}


def without_cache(model: ModelSpec) -> list[str]:
    """Returns the names of the parts that have no cache, and so make generation read the whole text again."""
    found = (
        name for layer in set(model.layers) for name, each in layer_caches(model, layer, 1).items() if each is None
    )
    return sorted({model.residual.kind.name if name.endswith(".residual") else name for name in found})


def takes_branches(model: ModelSpec) -> bool:
    """Returns whether several answers can share their question's tokens in one sequence."""
    for layer in set(model.layers):
        built_in = {each.stack for each in layer.sublayers if each.part.takes_branches and not each.use.kind.module}
        if any(cache != {} and name not in built_in for name, cache in layer_caches(model, layer, 1).items()):
            return False
    return True
