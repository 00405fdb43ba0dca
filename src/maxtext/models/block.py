"""One decoder layer: a mixer of tokens and a feed-forward part, each added to the residual stream."""

from dataclasses import replace
from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.layers.experts.router import RouterSums
from maxtext.layers.part import LayerNorm, LayerScalar, stacks
from maxtext.models.branching import mixed
from maxtext.models.context import Context
from maxtext.models.declared import module_of
from maxtext.specs.model import ModelSpec

Parts = dict[str, Any]  # Modules, by name.


def declare_part(name: str, spec: ModelSpec) -> nnx.Module:
    """One layer's part of this name. `ModelSpec.owners` says which layers have it."""
    return module_of(stacks(spec).get(name) or LayerNorm(spec))


def run_layer(parts: Parts, x: Array, context: Context) -> tuple[Array, RouterSums | None]:
    def norm(name: str, x: Array) -> Array:
        return parts[name](x) if name in parts else x

    def added(x: Array, output: Array) -> Array:
        return x + (output if context.residual_scale == 1 else output * context.residual_scale)

    layer = next(iter(context.layers.values()))  # Those that this may be differ only in their mixers.
    x = checkpoint_name(x, "decoder_layer_input")
    x = added(x, norm("post_attention_norm", mixed(parts, norm("pre_attention_norm", x), context)))
    output = parts[layer.feed_forward](norm("pre_mlp_norm", x), replace(context, residual=x))
    output, sums = output if layer.routed else (output, None)
    x = added(x, norm("post_mlp_norm", output))
    return parts[LayerScalar.name](x, context) if LayerScalar.name in parts else x, sums
