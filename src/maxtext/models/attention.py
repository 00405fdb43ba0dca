"""Grouped-query self-attention."""

from flax import nnx
from jax import Array

from maxtext.kernels.attention import attend
from maxtext.kernels.target import Target
from maxtext.models.linear import Linear
from maxtext.models.norm import NoNorm, RMSNorm, norm_if
from maxtext.models.rope import Rotation
from maxtext.models.weights import matrix_init
from maxtext.specs.model import ModelSpec


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        width, queries, keys = spec.emb_dim, spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        init = matrix_init(spec, width, truncated=False)
        query_init = matrix_init(spec, width, truncated=False, gain=spec.folded_query_scale)
        self.query = Linear(spec, "query_proj", query_init, embed=width, heads=queries)
        self.key = Linear(spec, "key_proj", init, embed=width, heads=keys)
        self.value = Linear(spec, "value_proj", init, embed=width, heads=keys)
        self.out = Linear(spec, "out_proj", matrix_init(spec, queries, truncated=False), heads=queries, embed=width)
        whole = spec.qk_norm == "projection"
        self.query_norm = norm_if(bool(spec.qk_norm), spec, queries if whole else spec.head_dim)
        self.key_norm = norm_if(bool(spec.qk_norm), spec, keys if whole else spec.head_dim)

    def __call__(self, x: Array, rotate: Rotation, segments: Array | None, window: int | None, target: Target) -> Array:
        query = rotate(self._heads(self.query(x, target), self.query_norm)) * self.spec.scales.query
        key = rotate(self._heads(self.key(x, target), self.key_norm))
        value = self._heads(self.value(x, target), NoNorm())
        mixed = attend(
            query.astype(x.dtype), key.astype(x.dtype), value, segments, window, self.spec.attention_cap, target
        )
        return self.out(mixed.reshape(*x.shape[:2], -1), target)

    def _heads(self, x: Array, norm: RMSNorm | NoNorm) -> Array:
        """[row, token, head * dim] to [row, token, head, dim], normalised."""
        shape = (*x.shape[:2], -1, self.spec.head_dim)
        return norm(x).reshape(shape) if self.spec.qk_norm == "projection" else norm(x.reshape(shape))
