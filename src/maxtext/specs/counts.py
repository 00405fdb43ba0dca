"""Counts parameters and FLOPs, from the parts' tables of weights."""

from collections.abc import Iterable
from typing import NamedTuple

from maxtext.layers.part import Part
from maxtext.layers.residual.spec import LayerNorm
from maxtext.layers.stacks import all_parts, outer_table, stacks
from maxtext.layers.table import Projection, entries
from maxtext.specs import lora, sharded_table
from maxtext.specs.model import ModelSpec


class Flops(NamedTuple):
    """The work of training on one token: forward and backward, without recomputation."""

    weights: float
    attention: float

    @property
    def total(self) -> float:
        return self.weights + self.attention


class Parameters(NamedTuple):
    """The numbers of weights in a part, by how a token uses them."""

    matrices: int  # Those that multiply every token.
    others: int = 0
    unchosen: int = 0  # Those of the experts that a token does not choose, and those of n-gram tables.


def part(name: str, model: ModelSpec) -> Parameters:
    """Counts one layer's weights in the stack `name`."""
    return _count(stacks(model)[name])


def parameters(model: ModelSpec) -> int:
    outer = sum(entry.size for _, entry in entries(outer_table(model)))
    only_counted = (model.counted.norm_biases + model.counted.learned_positions) * model.emb_dim
    return outer + only_counted + sum(_layers(model))


def active_parameters(model: ModelSpec) -> int:
    return parameters(model) - _layers(model).unchosen


def flops_per_token(model: ModelSpec, length: int, form: str = "maxtext") -> Flops:
    """Counts a token's FLOPs in a sequence of this length. The olmo_core form also counts the gains of norms."""
    outer = sum(entry.size for _, entry in entries(outer_table(model)) if entry.multiplies)
    weights: float = 6 * (_layers(model).matrices + (1 + model.mtp_depth) * (model.vocab_size * model.emb_dim + outer))
    if model.lora:  # Of a frozen matrix's three matmuls, its own gradient is not needed.
        weights = weights * 2 / 3 + 6 * _active_adapter_parameters(model)
    if form == "olmo_core":
        weights += 6 * model.emb_dim
    mixing = 0.0
    for each, layers in all_parts(model):
        on_weights, own = each.flops_as_olmo_core(length) if form == "olmo_core" else (0, each.flops(length))
        weights, mixing = weights + layers * on_weights, mixing + layers * own
    return Flops(weights, mixing)


def step_flops_per_token(model: ModelSpec, frozen: Iterable[ModelSpec], length: int, form: str = "maxtext") -> float:
    """Counts a token's FLOPs in the trained model, and in the forward pass of each frozen one."""
    forward = sum(flops_per_token(each, length, form).total / 3 for each in frozen)
    return flops_per_token(model, length, form).total + forward


def _active_adapter_parameters(model: ModelSpec) -> float:
    chosen = model.moe.top_k / model.moe.experts if model.moe else 1
    factors = [(entry, layers) for entry, layers in lora.adapter_weights(model).values() if entry.trained]
    return sum(layers * entry.size * (chosen if "expert" in entry.sizes else 1) for entry, layers in factors)


def _count(part: Part) -> Parameters:
    model, matrices, others, unchosen = part.model, 0, 0, 0
    for entry in part.entries.values():
        copies = entry.sizes.get("expert", 1)
        routed = model.moe if "expert" in entry.sizes else None
        size, chosen = entry.size // copies, routed.top_k if routed else copies
        if tuple(entry.sizes) == sharded_table.AXES:
            chosen = 0
        biases = 0
        if model.counted.linear_biases and (routed or isinstance(entry, Projection)):
            biases = entry.shape[-1]
        if model.counted.norm_biases and isinstance(part, LayerNorm):
            biases = size
        if entry.multiplies:
            matrices += chosen * size
        else:
            others += chosen * size
        others += chosen * biases
        unchosen += (copies - chosen) * (size + biases)
    return Parameters(matrices, others, unchosen)


def _layers(model: ModelSpec) -> Parameters:
    counts = [[layers * number for number in _count(each)] for each, layers in all_parts(model)]
    return Parameters(*map(sum, zip(*counts, strict=True)))
