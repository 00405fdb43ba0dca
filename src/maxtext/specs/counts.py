"""Parameters and FLOPs, from the sizes alone."""

import math
from typing import NamedTuple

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


def _part(name: str, model: ModelSpec) -> Part:
    width, per_unit = model.emb_dim, len(model.activations) + 1
    if name == "attention":
        heads = (2 + model.attention_gate) * model.query_heads + 2 * model.kv_heads
        gains = sum(math.prod(model.qk_gains(n)) for n in (model.query_heads, model.kv_heads)) if model.qk_norm else 0
        return Part(width * heads * model.head_dim, gains + model.scalable_softmax * model.query_heads)
    if name == "delta_attention" and (delta := model.delta):
        keys, values, rank = delta.heads * delta.key_dim, delta.heads * delta.value_dim, delta.value_dim
        matrices = width * (2 * keys + 2 * values + delta.heads + 2 * rank) + rank * (keys + values)
        return Part(matrices + delta.taps * (2 * keys + values), keys + values + delta.heads + delta.value_dim)
    if name == "moe" and (moe := model.moe):
        expert = per_unit * (moe.latent_dim or width) * moe.mlp_dim
        always = width * (moe.experts + 2 * moe.latent_dim + per_unit * moe.shared_dim)
        return Part(always + moe.top_k * expert, moe.bias * moe.experts, (moe.experts - moe.top_k) * expert)
    return Part(per_unit * width * model.mlp_dim) if name == "mlp" else Part(0, width)


def _layers(model: ModelSpec) -> Part:
    parts = [_part(name, model) for name, owners in model.owners.items() for _ in owners]
    return Part(*map(sum, zip(*parts, strict=True)))


def parameters(model: ModelSpec) -> int:
    tables = (1 if model.tied else 2) * model.vocab_size * model.emb_dim
    return tables + sum(_layers(model)) + (1 + model.embedding_norm) * model.emb_dim


def active_parameters(model: ModelSpec) -> int:
    return parameters(model) - _layers(model).unchosen


def flops_per_token(model: ModelSpec, length: int, form: str = "maxtext") -> Flops:
    """Attention counts only the scores that a causal mask or a window leaves, as if the row were one document.

    The olmo_core form also counts the mask's diagonal whole, and the gains of attention and of the final norm.
    """
    weights = _layers(model).matrices + model.vocab_size * model.emb_dim
    windows = [min(layer.attention.window or length, length) for layer in model.layers if layer.attention]
    per_score = 12 * model.query_heads * model.head_dim
    if form == "olmo_core":
        weights += len(windows) * _part("attention", model).others + model.emb_dim
        scores: float = sum(per_score * (n * (n + 1) // 2 + (length - n) * n) // length for n in windows)
    else:
        scores = sum(per_score * (n - n**2 / (2 * length)) for n in windows)
    if delta := model.delta:
        scores += len(model.owners["delta_attention"]) * 30 * delta.heads * delta.key_dim * delta.value_dim
    return Flops(6 * weights, scores)
