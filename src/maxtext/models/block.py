"""One decoder layer: a mixer of tokens and a feed-forward part, each added to the residual stream."""

from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.attention import Attention
from maxtext.models.context import Context
from maxtext.models.delta_attention import DeltaAttention
from maxtext.models.experts import MixtureOfExperts
from maxtext.models.mlp import Mlp
from maxtext.models.norm import RMSNorm
from maxtext.models.router import RouterSums
from maxtext.specs.model import ModelSpec

Parts = dict[str, Any]  # Modules, by name.


def declare_part(name: str, spec: ModelSpec) -> nnx.Module:
    """One layer's part of this name. `ModelSpec.owners` says which layers have it."""
    match name:
        case "attention":
            return Attention(spec)
        case "delta_attention" if spec.delta:
            return DeltaAttention(spec, spec.delta)
        case "mlp":
            return Mlp(spec, spec.mlp_dim)
        case "moe" if spec.moe:
            return MixtureOfExperts(spec, spec.moe)
    return RMSNorm(spec, spec.emb_dim)


def run_layer(parts: Parts, x: Array, context: Context) -> tuple[Array, RouterSums | None]:
    def norm(name: str, x: Array) -> Array:
        return parts[name](x) if name in parts else x

    def mix(name: str, x: Array) -> Array:
        return parts[name](x, context)

    x = checkpoint_name(x, "decoder_layer_input")
    x += norm("post_attention_norm", context.switch(lambda layer: layer.mixer, mix, norm("pre_attention_norm", x)))
    hidden = norm("pre_mlp_norm", x)
    output, sums = parts["moe"](hidden, context) if "moe" in parts else (parts["mlp"](hidden, context.target), None)
    return x + norm("post_mlp_norm", output), sums
