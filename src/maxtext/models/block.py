"""One decoder layer."""

from flax import nnx
from jax import Array

from maxtext.kernels.target import Target
from maxtext.models.attention import Attention
from maxtext.models.mlp import Mlp
from maxtext.models.norm import norm_if
from maxtext.models.rope import Rotation
from maxtext.specs.model import ModelSpec


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.pre_attention_norm = norm_if(spec.pre_norm, spec, spec.emb_dim)
        self.attention = Attention(spec)
        self.post_attention_norm = norm_if(spec.post_attention_norm, spec, spec.emb_dim)
        self.pre_mlp_norm = norm_if(spec.pre_norm, spec, spec.emb_dim)
        self.mlp = Mlp(spec)
        self.post_mlp_norm = norm_if(spec.post_mlp_norm, spec, spec.emb_dim)

    def __call__(self, x: Array, rotate: Rotation, segments: Array | None, window: int | None, target: Target) -> Array:
        x += self.post_attention_norm(self.attention(self.pre_attention_norm(x), rotate, segments, window, target))
        return x + self.post_mlp_norm(self.mlp(self.pre_mlp_norm(x), target))
