"""What a layer needs besides its weights and its input."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.target import Target
from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.attention.rope import Rotation, rotation
from maxtext.specs.model import LayerSpec, ModelSpec


@dataclass(frozen=True)
class Context:
    target: Target
    tokens: Array  # [row, token]
    real: Array  # False on padding.
    positions: Array  # [row or 1, token]
    segments: Array | None
    keys: Array | None  # A random key for each row, in training only.
    rotations: Mapping[RopeSpec, Rotation]
    layers: Mapping[int, LayerSpec]  # Those that this may be, by number: one, or those at this place in a scan.
    number: int | Array
    like: Array | None = None  # The number by which `switch` branches, where it is not mapped over stages.
    residual: Array | None = None  # For a feed-forward part: its input before the norm.
    residual_scale: float = 1.0  # On what a part adds to the residual stream.
    ahead: Array | None = None  # For multi-token prediction: the embeddings of the later tokens that a layer reads.
    watched_heads: int = 0  # Above 0: attention gives the largest logit of each of its so many heads.
    prefixes: Any = None  # In scoring and generation: one of `models/prefixes.py`.

    def switch(self, feature: Callable[[LayerSpec], Hashable], function: Callable[..., Any], *operands: Any) -> Any:
        """`function(feature(layer), *operands)` for this layer. Layers whose feature is None never get here.

        It branches only where the stages of a pipeline have different layers at the same place.
        """
        features = {number: feature(layer) for number, layer in self.layers.items()}
        kinds = [kind for kind in dict.fromkeys(features.values()) if kind is not None]
        if len(kinds) == 1:
            return function(kinds[0], *operands)
        table = [kinds.index(features[n]) if features.get(n) in kinds else 0 for n in range(max(features) + 1)]
        branch = jnp.array(table)[self.number if self.like is None else self.like]
        return jax.lax.switch(branch, [partial(function, kind) for kind in kinds], *operands)


def context_of(
    spec: ModelSpec,
    target: Target,
    tokens: Array,
    positions: Array | None,
    segments: Array | None,
    real: Array | None,
    keys: Array | None,
) -> Context:
    """For no layer yet."""
    positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
    real = jnp.ones(tokens.shape, bool) if real is None else real
    ropes = dict.fromkeys(layer.attention.rope for layer in spec.layers if layer.attention)
    rotations = {rope: rotation(rope, rope.dim or spec.head_dim, positions) for rope in ropes if rope}
    options: Any = {"residual_scale": spec.residual_scale, "watched_heads": spec.query_heads * spec.reports_logits}
    return Context(target, tokens, real, positions, segments, keys, rotations, {}, 0, **options)
