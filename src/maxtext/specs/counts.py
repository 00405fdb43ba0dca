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


def part(name: str, model: ModelSpec) -> Part:
    width, per_unit = model.emb_dim, len(model.activations) + 1
    biased = model.counted.linear_biases
    if name == "attention" and (latent := model.counted.latent):
        ranks, heads = latent.query_rank + latent.key_value_rank, model.query_heads
        keys_and_values = latent.key_value_rank * (model.head_dim - latent.rope_dim + latent.value_dim)
        per_head = latent.query_rank * model.head_dim + keys_and_values + latent.value_dim * width
        return Part(width * (ranks + latent.rope_dim) + heads * per_head, ranks)
    if name == "attention":
        heads = (2 + model.attention_gate) * model.query_heads + 2 * model.kv_heads
        gains = sum(math.prod(model.qk_gains(n)) for n in (model.query_heads, model.kv_heads)) if model.qk_norm else 0
        biases = biased * ((heads - model.query_heads) * model.head_dim + width)
        scalars = model.scalable_softmax + model.counted.attention_sinks
        return Part(width * heads * model.head_dim, gains + biases + scalars * model.query_heads)
    if name == "delta_attention" and (delta := model.delta):
        keys, values, rank = delta.heads * delta.key_dim, delta.heads * delta.value_dim, delta.value_dim
        matrices = width * (2 * keys + 2 * values + delta.heads + 2 * rank) + rank * (keys + values)
        return Part(matrices + delta.taps * (2 * keys + values), keys + values + delta.heads + delta.value_dim)
    if name == "moe" and (moe := model.moe):
        expert = per_unit * (moe.latent_dim or width) * moe.mlp_dim
        always = width * (moe.experts + 2 * moe.latent_dim + per_unit * moe.shared_dim)
        biases, unchosen = biased * ((per_unit - 1) * moe.mlp_dim + width), moe.experts - moe.top_k
        return Part(
            always + moe.top_k * expert, moe.bias * moe.experts + moe.top_k * biases, unchosen * (expert + biases)
        )
    if name == "mlp":
        return Part(per_unit * width * model.mlp_dim, biased * ((per_unit - 1) * model.mlp_dim + width))
    return Part(0, (1 + model.counted.norm_biases) * width)


def _layers(model: ModelSpec) -> Part:
    parts = [part(name, model) for name, owners in model.owners.items() for _ in owners]
    return Part(*map(sum, zip(*parts, strict=True)))


def parameters(model: ModelSpec) -> int:
    tables = (1 if model.tied else 2) * model.vocab_size * model.emb_dim
    vectors = 1 + model.embedding_norm + model.counted.norm_biases + model.counted.learned_positions
    return tables + sum(_layers(model)) + vectors * model.emb_dim


def active_parameters(model: ModelSpec) -> int:
    return parameters(model) - _layers(model).unchosen


def flops_per_token(model: ModelSpec, length: int, form: str = "maxtext") -> Flops:
    """Attention counts only the scores that a causal mask or a window leaves, as if the row were one document.

    The olmo_core form also counts the mask's diagonal whole, and the gains of attention and of the final norm.
    """
    weights = _layers(model).matrices + model.vocab_size * model.emb_dim
    windows = [min(layer.attention.window or length, length) for layer in model.layers if layer.attention]
    per_score = 6 * model.query_heads * (model.head_dim + model.value_dim)
    if form == "olmo_core":
        weights += len(windows) * part("attention", model).others + model.emb_dim
        scores: float = sum(per_score * (n * (n + 1) // 2 + (length - n) * n) // length for n in windows)
    else:
        scores = sum(per_score * (n - n**2 / (2 * length)) for n in windows)
    if delta := model.delta:
        scores += len(model.owners["delta_attention"]) * 30 * delta.heads * delta.key_dim * delta.value_dim
    return Flops(6 * weights, scores)
