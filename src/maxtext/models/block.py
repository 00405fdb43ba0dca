"""One decoder layer: a mixer of tokens and a feed-forward part, each added to the residual stream."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.layers.moe.router import RouterSums
from maxtext.layers.part import LayerNorm, LayerScalar, stacks
from maxtext.models.branching import mixed
from maxtext.models.context import Context
from maxtext.models.declared import module_of
from maxtext.specs.model import ModelSpec

Parts = dict[str, Any]  # Modules, by name.


class Reports(NamedTuple):
    """What a layer gives besides its output, for each row. Those of several layers lead with an axis for them."""

    routers: RouterSums | None = None  # Of the routed layers only.
    largest_logits: Array | None = None  # [row, head]


def joined(join: Callable[[Any], Array], reports: Sequence[Reports]) -> Reports:
    """`join` stacks or concatenates the arrays of those that have them."""
    fields = ([value for value in values if value is not None] for values in zip(*reports, strict=True))
    return Reports(*(jax.tree.map(lambda *arrays: join(arrays), *values) if values else None for values in fields))


def declare_part(name: str, spec: ModelSpec) -> nnx.Module:
    """One layer's part of this name. `ModelSpec.owners` says which layers have it."""
    return module_of(stacks(spec).get(name) or LayerNorm(spec))


def run_layer(parts: Parts, x: Array, context: Context) -> tuple[Array, RouterSums | None]:
    x, reports = reporting_layer(parts, x, context)
    return x, reports.routers


def reporting_layer(parts: Parts, x: Array, context: Context) -> tuple[Array, Reports]:
    def norm(name: str, x: Array) -> Array:
        with jax.named_scope(f"<{name}>"):
            return parts[name](x) if name in parts else x

    def added(x: Array, output: Array) -> Array:
        return x + (output if context.residual_scale == 1 else output * context.residual_scale)

    layer = next(iter(context.layers.values()))  # Those that this may be differ only in their mixers.
    x = checkpoint_name(x, "decoder_layer_input")
    with jax.named_scope(f"<{layer.mixer}>"):
        output, largest = mixed(parts, norm("pre_attention_norm", x), context)
    x = added(x, norm("post_attention_norm", output))
    with jax.named_scope(f"<{layer.feed_forward}>"):
        output = parts[layer.feed_forward](norm("pre_mlp_norm", x), replace(context, residual=x))
    output, sums = output if layer.routed else (output, None)
    x = added(x, norm("post_mlp_norm", output))
    return parts[LayerScalar.name](x, context) if LayerScalar.name in parts else x, Reports(sums, largest)
