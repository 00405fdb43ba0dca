"""The contract that built-in parts and plug-ins share. This module imports no JAX, as the planner reads it."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from maxtext import registry
from maxtext.configs.schema import Model, Speed
from maxtext.layers.statistics import Statistic
from maxtext.layers.table import TENSOR_PARALLEL, Entry, Projection, Table, entries, is_table
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.model import ModelSpec, Sublayer

Splits = dict[tuple[str, ...], dict[str, int]]  # For some mesh axes, the named sizes that they must divide.
EMPTY: Mapping[str, Any] = MappingProxyType({})


class Output(NamedTuple):
    """What `forward` returns when it has more to give than its value."""

    value: Any = None
    losses: Mapping[str, Statistic] = EMPTY
    metrics: Mapping[str, Statistic] = EMPTY
    shared: Mapping[str, Any] = EMPTY  # New values of the arrays that `Part.shares` declares.


class Buffer:
    """The shape and type of an array in a part's cache, or of one that it shares. The default type is the model's."""

    def __init__(self, *shape: int, dtype: str | None = None) -> None:
        self.shape, self.dtype = shape, dtype


@dataclass(frozen=True)
class Part:
    """A piece of a model. A subclass needs `weights` and `forward`, and the other methods have defaults."""

    model: ModelSpec
    sublayer: Sublayer | None = None
    use: registry.Use | None = None

    name: ClassVar[str]  # Its weights are stored as layers.NAME.*. The default is the class's name in snake case.
    # Where a part that is neither a layer's mixer (1) nor its feed-forward block (2) stands among them.
    position: ClassVar[float] = 3
    # If false, the part transforms the residual stream itself, and does not go through the residual scheme.
    is_branch: ClassVar[bool] = True
    # If true, `forward` uses `Context.switch` wherever layers with the same stack have different `settings`.
    switches_settings: ClassVar[bool] = False
    # If true, `forward` honours `Context.branches`, so that the answers to a question can share its tokens.
    takes_branches: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", cls.__name__).lower()

    # Where the part stands in a model.

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        """Returns whether layer `number` has this part, if it is an extra sublayer or a built-in variant."""
        return True

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        """Returns the part's sublayer in layer `number`, with any `settings` or other `stack` that it has there.

        Layers that share a stack must have weights of the same shapes.
        """
        return sublayer

    @property
    def options(self) -> Any:
        """The values of the plug-in's own keys."""
        return self.use and self.use.options

    @property
    def settings(self) -> Any:
        """The hashable settings that `placed` gave the part in this layer."""
        return self.sublayer and self.sublayer.settings

    # What the part computes.

    def weights(self) -> Table:
        """Returns the table of the weights that the part has in each layer."""
        return {}

    def model_weights(self) -> Table:
        """Returns the table of the weights that the model has only once, for `initial_shared` or a residual scheme."""
        return {}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        """Maps x [sequence, token, emb] to an array like it, or to an `Output` with such a value."""
        raise NotImplementedError

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        """Returns what the part remembers of one sequence of up to `length` tokens during generation.

        A part that treats each token alone returns {}. None makes generation read the whole text for each new token.
        """
        return None

    def shares(self) -> Mapping[str, Buffer]:
        """Returns the arrays, for one token, that the part passes to later layers through `Output.shared`."""
        return {}

    def initial_shared(self, weights: Any, embedded: Any, context: Any) -> Mapping[str, Any]:
        """Returns the values of shared arrays before the first layer, given `model_weights`. Others start as 0."""
        return {}

    def ropes(self) -> Iterable[Hashable]:
        """Returns the `RopeSpec` of each rotation that `forward` reads from `Context.rotations`."""
        return ()

    def neutral_weights(self) -> Mapping[str, float] | None:
        """Returns the values of some weights with which the part leaves the residual stream as it is, if there are any.

        `maxtext grow` gives them to a new layer. The default is zeros in the projections back to the model's width.
        """
        outputs = {
            name.removesuffix(entry.suffix)
            for name, entry in self.entries.items()
            if isinstance(entry, Projection) and entry.role in ("out_proj", "mlpwo") and "embed" in [*entry.sizes][1:]
        }
        zeros = {name: 0.0 for name in self.entries if name.rpartition(".")[0] in outputs}
        return zeros if zeros and self.is_branch else None

    # Its kernels.

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        """Returns `tuning` with the part's choice of kernel for the job's devices."""
        return tuning

    def trials(self, job: Any) -> Iterable[Any]:
        """Yields a `Trial` for each of the part's kernels, which is compared with its reference on the device."""
        return ()

    # What it costs.

    def flops(self, length: int) -> float:
        """Returns a token's FLOPs outside matmuls with weights, forward and backward, in a sequence of this length."""
        return 0.0

    def flops_as_olmo_core(self, length: int) -> tuple[float, float]:
        """Returns OLMo-core's count of those FLOPs, split into work on weights and attention."""
        return 0.0, self.flops(length)

    def widths(self) -> dict[str, float]:
        """Returns a token's number of elements in each activation that a remat policy can save."""
        found: dict[str, float] = {}
        for entry in self.entries.values():
            if isinstance(entry, Projection):
                found[entry.role] = found.get(entry.role, 0) + entry.shape[1]
        return found

    def kept_widths(self) -> dict[str, float]:
        """Returns `widths` with the extra arrays that this trainer saves beside them. A float32 counts as two."""
        return self.widths()

    def scratch_bytes(self) -> float:
        """Returns the bytes that a token needs in the backward pass, besides the saved activations."""
        return 0.0

    def moved_elements(self) -> float | None:
        """Returns the numbers that a mixer reads and writes for a token outside matmuls, forward and backward.

        With None, the planner counts the mixer as attention, or with the letter K as the delta rule.
        """
        return None

    # How it is sharded and named.

    def named_splits(self, config: Speed) -> Splits:
        """Returns the sizes that mesh axes must divide, under the names that an error message gives them."""
        return {TENSOR: self._tensor_parallel_sizes}

    def splits(self, config: Speed) -> Splits:
        """Returns `named_splits`, and under manual sharding every tensor-parallel dimension that those leave out."""
        splits = self.named_splits(config)
        if not self.splits_by_hand(config):
            return splits
        named = [size for axes in (TENSOR, TOKENS) for size in splits.get(axes, {}).values() if size]
        sizes = self._tensor_parallel_sizes
        others = {name: size for name, size in sizes.items() if all(size % each for each in named)}
        return splits | {TENSOR: splits.get(TENSOR, {}) | others}

    def splits_by_hand(self, config: Speed) -> bool:
        """Returns whether projections are sharded by a shard_map, which unlike the compiler needs equal shards."""
        float32_sums = config.gradient_reduce_dtype == "float32" and self.model.dtype != "float32"
        return config.use_collective_matmul or float32_sums or config.has_te_recipe

    def maxtext_path(self, weight: str) -> str:
        """Returns MaxText's path of a weight within a layer, which adamw_mask is matched against."""
        return f"{self.name}/{weight.replace('.', '/')}"

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The entries of the table of weights, by the dotted names of their arrays."""
        return dict(entries(self.table))

    @cached_property
    def table(self) -> Table:
        """The checked result of `weights`."""
        return checked_table(self.weights)

    @cached_property
    def _tensor_parallel_sizes(self) -> dict[str, int]:
        return {
            f"{self.name}.{name}'s {dimension}": size
            for name, entry in self.entries.items()
            if isinstance(entry, Projection)
            for dimension, size in entry.sizes.items()
            if dimension in TENSOR_PARALLEL
        }


class Mixer(Part):
    """A part that lets the tokens of a sequence see each other, as attention does."""

    # The letter of the built-in mixer whose keys a subclass reads.
    letter: ClassVar[str] = ""


class FeedForward(Part):
    """A part that works on each token alone, as an MLP does."""


class Route(NamedTuple):
    """A router's result. Each field is [sequence, token, expert], in float32."""

    logits: Any
    scores: Any = None  # The experts' weights. The default is routed_score_func of the logits.
    ranking: Any = None  # A token takes the experts that rank highest. The default is the scores.
    gains: Any = None  # Factors on the weights of the chosen experts, after norm_topk_prob.


class Router(Part):
    """A part that scores the experts. `forward` returns a `Route`, or only its logits."""


class Residual(Part):
    """A residual scheme, which decides what each sublayer reads and how its output joins the residual stream.

    The stream is any pytree of arrays [sequence, token, ...]. Each sublayer has its own copy of `weights`, and
    `start` and `finish` get `model_weights`.
    """

    def start(self, weights: Any, x: Any, context: Any) -> Any:
        """Makes the stream from the embedded tokens."""
        return x

    def forward(self, weights: Any, stream: Any, branch: Callable[[Any], Any], context: Any) -> Any:  # type: ignore[override]
        """Returns the stream after one sublayer. Call `branch` once: it runs the sublayer's part with its norms."""
        raise NotImplementedError

    def finish(self, weights: Any, stream: Any, context: Any) -> Any:
        """Reduces the stream to the final norm's input, [sequence, token, emb]."""
        return stream

    def neutral_weights(self) -> Mapping[str, float] | None:
        """Returns the values with which the scheme leaves the stream as it is if its branch gives zeros, if any."""
        return None

    def stream_width(self) -> float:
        """Returns a token's number of elements in the stream, for the planner."""
        return self.model.emb_dim

    def maxtext_path(self, weight: str) -> str:
        stack = self.sublayer.residual if self.sublayer else self.name
        return f"{stack}/{weight.replace('.', '/')}"


def checked_table(method: Callable[[], Table]) -> Table:
    """Calls a part's method that returns a table of weights, and reports a wrong result by file and line."""
    with registry.plugin_errors():
        table = method()
    if not is_table(table):
        raise registry.fault(method, "it must give a dict from names to Projection, Weight or Norm")
    return table


def own_cache(part: Part, length: int) -> Mapping[str, Buffer] | None:
    """Returns a part's cache, or None if it has none.

    A plug-in does not inherit a built-in part's cache unless it says so, since its own code may look at other tokens.
    """
    definer = next(base for base in type(part).__mro__ if "cache" in vars(base))
    if part.use and part.use.kind.module and definer.__module__.startswith("maxtext."):
        return None
    with registry.plugin_errors():
        return part.cache(length)
