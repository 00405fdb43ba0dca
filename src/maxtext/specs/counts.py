"""Parameters and FLOPs, from the sizes alone."""

from typing import NamedTuple

from maxtext.specs.model import ModelSpec


class Flops(NamedTuple):
    """The work of training on one token: forward and backward, without recomputation."""

    weights: float
    attention: float

    @property
    def total(self) -> float:
        return self.weights + self.attention


def _layer_matrices(model: ModelSpec) -> int:
    attention = 2 * (model.query_heads + model.kv_heads) * model.head_dim
    return model.emb_dim * (attention + (len(model.activations) + 1) * model.mlp_dim)


def parameters(model: ModelSpec) -> int:
    norms = (2 * model.pre_norm + model.post_attention_norm + model.post_mlp_norm) * model.emb_dim
    if model.qk_norm:
        norms += model.head_dim * (2 if model.qk_norm == "head" else model.query_heads + model.kv_heads)
    tables = (1 if model.tied else 2) * model.vocab_size * model.emb_dim
    return tables + len(model.layers) * (_layer_matrices(model) + norms) + model.emb_dim


def flops_per_token(model: ModelSpec, length: int) -> Flops:
    """Attention counts only the scores that a causal mask or a window leaves, as if the row were one document."""
    weights = len(model.layers) * _layer_matrices(model) + model.vocab_size * model.emb_dim
    windows = [min(layer.window or length, length) for layer in model.layers]
    keys_seen = sum(window - window**2 / (2 * length) for window in windows)
    return Flops(6 * weights, 12 * model.query_heads * model.head_dim * keys_seen)
