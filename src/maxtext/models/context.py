"""What a part needs besides its weights and its input."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.target import Target
from maxtext.layers.attention.branches import Branches
from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.attention.rope import Rotation, rotation
from maxtext.layers.stacks import all_parts
from maxtext.specs.model import LayerSpec, ModelSpec


@dataclass(frozen=True)
class Context:
    """The batch and the layer that a part is running on."""

    target: Target
    tokens: Array  # [sequence, token]
    real: Array  # The padding mask, which is False on padding.
    positions: Array  # [sequence or 1, token]
    segments: Array | None
    keys: Array | None  # A random key for each sequence, in training only.
    rotations: Mapping[RopeSpec, Rotation]
    # The layers that this code stands for, by number: one, or all of those at one place in a scan or a pipeline.
    layers: Mapping[int, LayerSpec] = field(default_factory=dict)
    number: int | Array = 0
    unmapped_number: Array | None = None  # `number` as a scalar that is not mapped over stages, inside a shard_map.
    residual: Array | None = None  # A sublayer's input before its norm.
    shared: Mapping[str, Array] = field(default_factory=dict)  # What earlier parts have passed on.
    cache: dict[str, Array] | None = None  # In generation, the part's own cache, whose entries it replaces.
    branches: Branches | None = None  # In scoring, where several answers share one question.

    @property
    def training(self) -> bool:
        """Whether this is a training step. Only those have random keys."""
        return self.keys is not None

    def switch(self, feature: Callable[[LayerSpec], Hashable], function: Callable[..., Any], *operands: Any) -> Any:
        """Returns `function(feature(layer), *operands)` for this layer. Layers whose feature is None never get here.

        The program branches only where the stages of a pipeline have different layers at the same place.
        """
        features = {number: feature(layer) for number, layer in self.layers.items()}
        cases = [case for case in dict.fromkeys(features.values()) if case is not None]
        if len(cases) == 1:
            return function(cases[0], *operands)
        table = [cases.index(features[n]) if features.get(n) in cases else 0 for n in range(max(features) + 1)]
        branch = jnp.array(table)[self.number if self.unmapped_number is None else self.unmapped_number]
        return jax.lax.switch(branch, [partial(function, case) for case in cases], *operands)


def context_of(
    spec: ModelSpec,
    target: Target,
    tokens: Array,
    positions: Array | None = None,
    segments: Array | None = None,
    real: Array | None = None,
    keys: Array | None = None,
) -> Context:
    """Builds the per-batch context that all layers share."""
    positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
    real = jnp.ones(tokens.shape, bool) if real is None else real
    ropes: Any = dict.fromkeys(rope for part, _ in all_parts(spec) for rope in part.ropes())
    rotations = {rope: rotation(rope, rope.dim or spec.head_dim, positions) for rope in ropes}
    return Context(target, tokens, real, positions, segments, keys, rotations)
