"""A model as the sums that the planner's formulas need."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from maxtext.layers.moe.keys import HASH_MOE
from maxtext.layers.part import FeedForward, Mixer, Part, Residual
from maxtext.layers.stacks import all_weights, residual_of, shared_buffers, stacks
from maxtext.layers.table import ROLES
from maxtext.specs import counts, sharded_table
from maxtext.specs.model import MTP, ModelSpec
from maxtext.specs.periods import runs
from maxtext.specs.remat import ROUTES


@dataclass(frozen=True)
class Shape:
    """A model's sizes. Widths and weights are those of the mean layer, under the names of remat policies."""

    model: ModelSpec
    layers: int
    total: int
    active: int
    tables: int  # The embedding and the output matrix.
    routed: int  # All routed experts.
    routed_share: float  # Of the layers.
    largest_layer: tuple[int, int]  # Its other weights, and its routed ones.
    widths: dict[str, float]  # What each tensor holds for a token.
    weights: dict[str, float]  # What each multiplies a token by.
    routed_weights: float  # The part of those that is in routed experts.
    dispatched: float  # What a token sends to its experts.
    routed_hidden: float = 0.0  # The part of mlpwi_1 that is in routed experts.
    kept_widths: dict[str, float] = field(default_factory=dict)  # `widths`, as this trainer keeps them.
    scratch_bytes: float = 0.0  # The most that a part needs for a token in its backward pass, besides those tensors.
    carry_width: float = 0.0  # A token's elements between layers: the residual stream, and what parts share.
    longest_period: int = 1  # The most layers that one scan unrolls.
    ngram_tables: int = 0  # All devices share them, and they are never gathered.
    frozen: tuple["Shape", ...] = ()  # The models that the objective runs beside this one, such as a teacher.

    def beside(self, frozen: Iterable[ModelSpec]) -> "Shape":
        """Returns this shape with these frozen models."""
        return replace(self, frozen=tuple(map(shape_of, frozen)))

    @property
    def in_layers(self) -> int:
        """The number of weights that are neither tables nor routed."""
        return self.total - self.tables - self.routed - self.ngram_tables


@lru_cache(maxsize=64)
def shape_of(model: ModelSpec) -> Shape:
    layers, width, moe, gates = len(model.layers), model.emb_dim, model.moe, len(model.activations)
    parts = stacks(model)
    share = {name: len(model.owners[name]) / layers for name in parts}
    sizes = {name: counts.part(name, model) for name in parts}
    mixers = [name for name in parts if isinstance(parts[name], Mixer)]
    # Matmuls in any other part, such as a residual scheme, count with those of the feed-forward blocks.
    dense = [name for name in parts if name not in (*mixers, MTP)]
    blocks = [name for name in parts if isinstance(parts[name], FeedForward)]

    def mean(widths_of: Callable[[Part], dict[str, float]]) -> dict[str, float]:
        roles = *ROLES, "context", ROUTES
        return {role: sum(share[n] * widths_of(parts[n]).get(role, 0) for n in parts) for role in roles}

    widths, qkv = mean(lambda part: part.widths()), ("query_proj", "key_proj", "value_proj")
    mixer, feed_forward = (sum(share[name] * sizes[name].matrices for name in names) for names in (mixers, dense))
    out, unit, all_qkv = min(widths["context"] * width, mixer), feed_forward / (gates + 1), sum(widths[n] for n in qkv)
    weights = {name: (mixer - out) * (widths[name] / all_qkv if all_qkv else 1 / 3) for name in qkv}
    weights |= {"out_proj": out, "mlpwi_0": unit * (gates - 1), "mlpwi_1": unit, "mlpwo": unit}

    expert = (gates + 1) * (moe.latent_dim or width) * moe.mlp_dim if moe else 0
    mixtures = [name for name in ("moe", HASH_MOE) if name in parts]
    routed, routed_share = expert * moe.experts if moe else 0, sum(share[name] for name in mixtures)
    largest = max((sum(sizes[name]) for name in mixers), default=0)
    largest += sum(sizes[mixtures[0]]) - routed if moe else max((sum(sizes[name]) for name in blocks), default=0)
    shared = sum(math.prod(buffer.shape) for buffer in shared_buffers(model).values())
    return Shape(
        model=model,
        layers=layers,
        total=counts.parameters(model),
        active=counts.active_parameters(model),
        tables=(1 if model.tied else 2) * model.vocab_size * width,
        routed=routed * sum(len(model.owners[name]) for name in mixtures),
        routed_share=routed_share,
        largest_layer=(largest, routed),
        widths=widths,
        weights=weights,
        routed_weights=routed_share * moe.top_k * expert if moe else 0,
        dispatched=routed_share * moe.top_k * (moe.latent_dim or width) if moe else 0,
        routed_hidden=routed_share * moe.top_k * moe.mlp_dim if moe else 0,
        kept_widths=mean(lambda part: part.kept_widths()),
        scratch_bytes=max(map(_scratch_bytes, parts.values())),
        carry_width=residual_of(model).stream_width() + shared,
        longest_period=max(run.period for run in runs(model.layers)),
        ngram_tables=sum(
            count * entry.size for entry, count in all_weights(model).values() if (*entry.sizes,) == sharded_table.AXES
        ),
    )


def _scratch_bytes(part: Part) -> float:
    """Returns a part's scratch bytes with those of the residual scheme, which are live while the part runs."""
    is_inside = part.sublayer and part.is_branch and not isinstance(part, Residual)
    return part.scratch_bytes() + (residual_of(part.model, part.sublayer).scratch_bytes() if is_inside else 0)


# A search asks for these thousands of times.
flops_per_token = lru_cache(maxsize=64)(counts.flops_per_token)
step_flops_per_token = lru_cache(maxsize=64)(counts.step_flops_per_token)
