"""What the trainer and the planner ask of a part of a layer. A kind of part is a subclass. No JAX."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

from maxtext import registry
from maxtext.configs.schema import Speed
from maxtext.layers.table import WIDE, Entry, Init, Norm, Projection, Table, Weight, entries, is_table
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.model import MTP, LayerSpec, ModelSpec

Splits = dict[tuple[str, ...], dict[str, int]]


@dataclass(frozen=True)
class Part:
    """A subclass needs `weights` and `forward`. The other methods have defaults that follow from the weights."""

    model: ModelSpec
    layer: LayerSpec | None = None
    use: registry.Use | None = None

    name: ClassVar[str]  # In checkpoints, its weights are layers.NAME.*. The default is the class's, in snake case.
    builder: ClassVar[str] = ""  # In place of `forward`: the "module:function" that turns the part into an nnx module.

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", cls.__name__).lower()

    @property
    def options(self) -> Any:
        """The values of the kind's own keys."""
        return self.use and self.use.options

    def weights(self) -> Table:
        return {}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        """x is [row, token, emb]. `weights` has an attribute for each name in the table."""
        raise NotImplementedError

    def flops(self, length: int) -> float:
        """For a token in a row of this length, forward and backward, besides its products with weights."""
        return 0.0

    def flops_as_olmo_core(self, length: int) -> tuple[float, float]:
        """What OLMo-core counts besides the products with weights: as work on weights, and as attention."""
        return 0.0, self.flops(length)

    def widths(self) -> dict[str, float]:
        """The numbers that a token has in each tensor that a remat policy can keep."""
        found: dict[str, float] = {}
        for entry in self.entries.values():
            if isinstance(entry, Projection):
                found[entry.role] = found.get(entry.role, 0) + entry.shape[1]
        return found

    def kept_widths(self) -> dict[str, float]:
        """The same as this trainer keeps them, in which a float32 counts as two."""
        return self.widths()

    def scratch_bytes(self) -> float:
        """What a token needs in the backward pass, besides those tensors."""
        return 0.0

    def named_splits(self, config: Speed) -> Splits:
        """For some mesh axes, the sizes that they must divide, under the names that an error gives them."""
        return {TENSOR: self._wide_sides}

    def splits(self, config: Speed) -> Splits:
        """`named_splits` and, where projections are split by hand, every wide side that those leave out."""
        splits = self.named_splits(config)
        if not self.splits_by_hand(config):
            return splits
        named = [size for axes in (TENSOR, TOKENS) for size in splits.get(axes, {}).values() if size]
        others = {name: size for name, size in self._wide_sides.items() if all(size % each for each in named)}
        return splits | {TENSOR: splits.get(TENSOR, {}) | others}

    def splits_by_hand(self, config: Speed) -> bool:
        """Whether `kernels/projection.py` splits products itself. Unlike the compiler, it needs equal shares."""
        float32_sums = config.gradient_reduce_dtype == "float32" and self.model.dtype != "float32"
        return config.use_collective_matmul or float32_sums or config.quantization.startswith("te_")

    def maxtext_path(self, weight: str) -> str:
        """What MaxText calls the weight within a layer, which is what adamw_mask is matched against."""
        return f"{self.name}/{weight.replace('.', '/')}"

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Of the table, by the names of their weights."""
        return dict(entries(self.table))

    @cached_property
    def table(self) -> Table:
        with registry.plugin_errors():
            table = self.weights()
        if not is_table(table):
            raise registry.fault(self.weights, "it must give a dict from names to Projection, Weight or Norm")
        return table

    @cached_property
    def _wide_sides(self) -> dict[str, int]:
        """Those of its projections that the tensor axes split."""
        projections = {name: entry for name, entry in self.entries.items() if isinstance(entry, Projection)}
        sides = ((name, side, size) for name, entry in projections.items() for side, size in entry.sizes.items())
        return {f"{self.name}.{name}'s {side}": size for name, side, size in sides if side in WIDE}


class Mixer(Part):
    """Mixes a row's tokens. `forward` gives an array like x."""


class FeedForward(Part):
    """Works on each token alone. `forward` gives an array like x."""


class Route(NamedTuple):
    """Each is [row, token, expert], in float32."""

    logits: Any
    scores: Any = None  # The experts' weights. The default is routed_score_func of the logits.
    ranking: Any = None  # A token takes the experts with the highest. The default is the scores.
    gains: Any = None  # On the weights of the chosen experts, after norm_topk_prob.


class Router(Part):
    """Scores the experts. `forward` gives a `Route`, or only its logits."""


class LayerNorm(Part):
    """One of the norms around a layer's mixer and feed-forward part. Its name is that of its place."""

    builder = "maxtext.models.norm:build"

    def weights(self) -> Table:
        return {"scale": Weight(Init(mean=1 - self.model.scales.gain_offset), norm=self.model.emb_dim)}


class LayerScalar(Part):
    """A factor on a layer's whole output. It is loaded and saved, and never trained."""

    def weights(self) -> Table:
        return {"factor": Weight(Init(mean=1), one=1)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        import jax  # Only now, as planning reads this file.

        return x * jax.lax.stop_gradient(weights.factor[...])


class PredictionPart(Part):
    """What a layer for multi-token prediction (MTP) has besides the parts of the model's last layer."""

    name = MTP

    def weights(self) -> Table:
        width = self.model.emb_dim
        norms = {name: Norm(width) for name in ("embedding_norm", "hidden_norm", "final_norm")}
        return {**norms, "projection": Projection("out_proj", joined=2 * width, embed=width)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        """The layer's input, from the last layer's output and the embedding of the token that that one predicts."""
        import jax.numpy as jnp  # Only now, as planning reads this file.

        joined = jnp.concatenate([weights.embedding_norm(context.ahead), weights.hidden_norm(x)], axis=-1)
        return weights.projection(joined, context)

    def maxtext_path(self, weight: str) -> str:
        return f"mtp_block/{weight.replace('.', '/')}"


@lru_cache(maxsize=256)
def parts_of(model: ModelSpec, layer: LayerSpec) -> dict[str, Part]:
    """A layer's parts, by the names of their stacks."""
    names = layer.mixer, layer.feed_forward
    own = {name: use.kind.thing(model, layer, use) for name, use in zip(names, layer.uses, strict=True)}
    own |= {name: LayerNorm(model) for name in model.norms if name not in layer.lacks}
    own |= {PredictionPart.name: PredictionPart(model)} if layer.predicts_ahead else {}
    return own | ({LayerScalar.name: LayerScalar(model)} if model.layer_scalar else {})


def stacks(model: ModelSpec) -> dict[str, Part]:
    """For each stack of weights, the part of the first layer that has it."""
    return {name: parts_of(model, model.every_layer[owners[0]])[name] for name, owners in model.owners.items()}


def all_parts(model: ModelSpec) -> list[tuple[Part, int]]:
    """The parts of each kind of layer, with the number of such layers."""
    kinds = Counter(model.every_layer)
    return [(part, count) for layer, count in kinds.items() for part in parts_of(model, layer).values()]
