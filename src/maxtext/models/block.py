"""One decoder layer: a mixer of tokens and a feed-forward part, each added to the residual stream."""

from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.layers.experts.router import RouterSums
from maxtext.layers.part import LayerNorm, stacks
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

    layer = next(iter(context.layers.values()))  # Those that this may be differ only in their mixers.
    x = checkpoint_name(x, "decoder_layer_input")
    x += norm("post_attention_norm", mixed(parts, norm("pre_attention_norm", x), context))
    output = parts[layer.feed_forward](norm("pre_mlp_norm", x), context)
    output, sums = output if layer.routed else (output, None)
    return x + norm("post_mlp_norm", output), sums
