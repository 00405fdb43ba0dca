"""Parameters and FLOPs, from the parts' tables of weights."""

from typing import NamedTuple

from maxtext.layers import part as parts
from maxtext.layers.table import Projection
from maxtext.specs.model import ModelSpec


class Flops(NamedTuple):
    """The work of training on one token: forward and backward, without recomputation."""

    weights: float
    attention: float

    @property
    def total(self) -> float:
        return self.weights + self.attention


class Part(NamedTuple):
    """The weights of one part of one layer."""

    matrices: int  # Those that multiply every token.
    others: int = 0
    unchosen: int = 0  # Those of the experts that a token does not choose.


def part(name: str, model: ModelSpec) -> Part:
    if name in model.owners:
        return _count(parts.stacks(model)[name])
    return Part(0, (1 + model.counted.norm_biases) * model.emb_dim)


def _count(part: parts.Part) -> Part:
    model, matrices, others, unchosen = part.model, 0, 0, 0
    for entry in part.entries.values():
        copies = entry.sizes.get("expert", 1)
        routed = model.moe if "expert" in entry.sizes else None
        size, chosen = entry.size // copies, routed.top_k if routed else copies
        biases = model.counted.linear_biases * entry.shape[-1] if routed or isinstance(entry, Projection) else 0
        biases += model.counted.norm_biases * size if isinstance(part, parts.LayerNorm) else 0
        matrices += chosen * size * entry.multiplies
        others += chosen * (biases + size * (not entry.multiplies))
        unchosen += (copies - chosen) * (size + biases)
    return Part(matrices, others, unchosen)


def _layers(model: ModelSpec) -> Part:
    counts = [[layers * number for number in _count(part)] for part, layers in parts.all_parts(model)]
    return Part(*map(sum, zip(*counts, strict=True)))


def parameters(model: ModelSpec) -> int:
    tables = (1 if model.tied else 2) * model.vocab_size * model.emb_dim
    vectors = 1 + model.embedding_norm + model.counted.norm_biases + model.counted.learned_positions
    return tables + sum(_layers(model)) + vectors * model.emb_dim


def active_parameters(model: ModelSpec) -> int:
    return parameters(model) - _layers(model).unchosen


def flops_per_token(model: ModelSpec, length: int, form: str = "maxtext") -> Flops:
    """The olmo_core form also counts the gains of the final norm."""
    weights: float = 6 * (_layers(model).matrices + (1 + model.mtp_depth) * model.vocab_size * model.emb_dim)
    weights += 6 * model.emb_dim if form == "olmo_core" else 0
    mixing = 0.0
    for part, layers in parts.all_parts(model):
        on_weights, own = part.flops_as_olmo_core(length) if form == "olmo_core" else (0, part.flops(length))
        weights, mixing = weights + layers * on_weights, mixing + layers * own
    return Flops(weights, mixing)
