"""A model as sizes and features. Layers read this, and never a model's name."""

import graphlib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from maxtext import registry
from maxtext.configs.schema import Model
from maxtext.errors import InputError
from maxtext.layers.attention.keys import AttentionOptions, attention_options
from maxtext.layers.attention.latent_keys import LatentSpec, latent_of
from maxtext.layers.delta_rule.keys import DeltaSpec, delta_of
from maxtext.layers.gated_residual.keys import GatedResidualSpec, gated_residual_of
from maxtext.layers.hyper_connections.keys import MhcSpec, mhc_of
from maxtext.layers.mlp.keys import MlpOptions, mlp_options
from maxtext.layers.moe.keys import MoeSpec, RoutingSpec, moe_of, routing_of
from maxtext.layers.sizes import ABSENT
from maxtext.layers.sparse_attention.keys import IndexerLoss, indexer_loss_of
from maxtext.registry import Use

T = TypeVar("T")
MIXER, FEED_FORWARD = "mixer", "feed_forward"
# The stacks of the norms before and after a layer's mixer and its feed-forward block.
NORMS = {MIXER: ("pre_attention_norm", "post_attention_norm"), FEED_FORWARD: ("pre_mlp_norm", "post_mlp_norm")}
MTP = "mtp"  # The stack of the weights that only the layers for multi-token prediction have.


@dataclass(frozen=True)
class Sublayer:
    """One part of a layer, with its norms and its connection to the residual stream."""

    role: str  # MIXER, FEED_FORWARD, or the name of an extra sublayer.
    part: Any  # A subclass of `Part`.
    use: Use
    stack: str  # The name of the stack that holds the part's weights.
    settings: Hashable = None  # Whatever the part wants to know about this layer.
    pre_norm: str | None = None  # The stack of the norm on the part's input, if there is one.
    post_norm: str | None = None
    residual: str | None = None  # The stack of the residual scheme's weights, if it has any.

    @property
    def norms(self) -> list[str]:
        return [name for name in (self.pre_norm, self.post_norm) if name]

    @property
    def outline(self) -> Hashable:
        """The sublayer without the choice of a mixer. A pipeline's stages branch between those with one outline."""
        return (self.pre_norm, self.post_norm, self.residual) if self.role == MIXER else self


@dataclass(frozen=True)
class LayerSpec:
    """A layer, as the sequence of its sublayers."""

    sublayers: tuple[Sublayer, ...]
    is_mtp: bool = False  # Whether the layer is for multi-token prediction.

    def __hash__(self) -> int:
        return hash(self.stacks)  # Quick, as the planner hashes layers often.

    @cached_property
    def stacks(self) -> tuple[str, ...]:
        """The names of the stacks in which the layer has weights."""
        names = [each.stack for each in self.sublayers]
        names += [name for each in self.sublayers for name in (*each.norms, each.residual) if name]
        return (*names, MTP) if self.is_mtp else tuple(names)

    @cached_property
    def outline(self) -> Hashable:
        """The layer without the choice of a mixer."""
        return tuple(each.outline for each in self.sublayers)

    @cached_property
    def by_role(self) -> dict[str, Sublayer]:
        return {each.role: each for each in self.sublayers}

    def find(self, kind: type[T]) -> T | None:
        """Returns the settings of the first sublayer whose settings have this type."""
        return next((each.settings for each in self.sublayers if isinstance(each.settings, kind)), None)


@dataclass(frozen=True)
class Scales:
    """Constant factors that a parametrisation can apply in the forward pass or keep inside the weights."""

    query: float
    embedding: float
    logits: float
    gain_offset: float


@dataclass(frozen=True)
class LoraSpec:
    """The size of LoRA's adapters, and the patterns that choose their matrices. Without any, all are chosen."""

    rank: int
    alpha: float
    patterns: tuple[str, ...] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Counted:
    """Features that the planner counts in other trainers' models, and that this trainer does not build."""

    latent: LatentSpec | None = None
    linear_biases: bool = False
    norm_biases: bool = False
    attention_sinks: bool = False
    learned_positions: int = 0


@dataclass(frozen=True)
class ModelSpec:
    """The architecture and parametrisation of a model."""

    vocab_size: int
    emb_dim: int
    mlp_dim: int
    query_heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    residual: Use  # The residual scheme.
    activations: tuple[str, ...]
    tied: bool
    pre_norm: bool
    post_attention_norm: bool
    post_mlp_norm: bool
    embedding_norm: bool
    qk_norm: str | None  # A qk_norm_scope.
    attention_gate: bool
    scalable_softmax: bool
    delta: DeltaSpec | None
    moe: MoeSpec | None
    routing: RoutingSpec
    norm_epsilon: float
    attention_cap: float | None
    logits_cap: float | None
    scales: Scales
    folded_query_scale: float  # The part of the attention scale that the initial query weights carry.
    init_std: float | None
    init_cutoff: float
    dtype: str
    weight_dtype: str
    head_dtype: str
    delayed_scaling: bool = False  # Projections read their operands' amax history, and report the new amax.
    counted: Counted = Counted()
    stated_active_parameters: float | None = None
    attention_options: AttentionOptions = field(default_factory=AttentionOptions)
    mlp_options: MlpOptions = field(default_factory=MlpOptions)
    mhc: MhcSpec | None = None
    residual_scale: float = 1.0
    gated_residual: GatedResidualSpec | None = None
    final_norm: bool = True
    latent: LatentSpec | None = None
    indexer_loss: IndexerLoss | None = None  # None also where the indexers are not trained.
    mtp_depth: int = 0  # Layers for multi-token prediction, after `layers`.
    mtp_after_norm: bool = False  # The first of them reads the final norm's output, and not its input.
    reports_logits: bool = False  # Attention layers report their heads' max logits, for QK-clip.
    reports_activations: bool = False  # Layers report the size of the residual stream.
    width_ratio: float = 1.0  # Under muP, the width over the base width.
    lora: LoraSpec | None = None

    def __hash__(self) -> int:
        return hash((self.emb_dim, self.vocab_size, len(self.layers)))  # Quick, as the planner's caches ask often.

    @property
    def value_dim(self) -> int:
        latent = self.latent or self.counted.latent
        return latent.value_dim if latent else self.head_dim

    @cached_property
    def every_layer(self) -> tuple[LayerSpec, ...]:
        """The layers, followed by those for multi-token prediction. These are like the last, and end its stacks."""
        return self.layers + (replace(self.layers[-1], is_mtp=True),) * self.mtp_depth

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """The roles of all sublayers, in an order that every layer follows."""
        order = graphlib.TopologicalSorter[str]()
        for layer in dict.fromkeys(self.layers):
            roles = list(layer.by_role)
            for index, role in enumerate(roles):
                order.add(role, *roles[:index])
        return tuple(order.static_order())

    @cached_property
    def norms(self) -> list[str]:
        """The names of the stacks of the norms around the sublayers."""
        return [name for pair in NORMS.values() for name in pair if name in self.owners]

    @cached_property
    def owners(self) -> dict[str, tuple[int, ...]]:
        """For each stack of weights, the numbers of the layers that have it."""
        owners: dict[str, list[int]] = {}
        for number, layer in enumerate(self.every_layer):
            for stack in layer.stacks:
                owners.setdefault(stack, []).append(number)
        return {stack: tuple(numbers) for stack, numbers in owners.items()}

    @property
    def repeating_layers(self) -> int:
        """The number of layers after the dense ones that lead a mixture of experts. A pipeline takes up to so many."""
        routed = [number for number in self.owners.get("moe", ()) if number < len(self.layers)] or [0]
        step = routed[1] - routed[0] if len(routed) > 1 else 1
        if routed != list(range(routed[0], len(self.layers), step)):
            return len(self.layers)
        return len(self.layers) - max(routed[0] + 1 - step, 0)

    @property
    def routes_by_document(self) -> bool:
        """Whether, in evaluation, a token's experts can depend on later tokens of its document, through EMO's pools."""
        return bool(self.moe and self.routing.pools and self.routing.pools.evaluation < self.moe.experts)

    def find_all(self, kind: type[T]) -> list[T]:
        """Returns the settings of this type, for each layer that has some."""
        return [found for layer in self.layers if (found := layer.find(kind)) is not None]

    def qk_gains(self, heads: int) -> tuple[int, ...]:
        """Returns the shape of the gains of a norm over this many heads."""
        if self.qk_norm == "head_gains":
            return heads, self.head_dim
        return (heads * self.head_dim if self.qk_norm == "projection" else self.head_dim,)


def model_spec(config: Model) -> ModelSpec:
    """Returns the model that a config's keys describe."""
    attention_scale, epsilon = config.attention_scale, config.normalization_layer_epsilon
    # muP keeps the factors of the base model, and divides logits and attention's scores by how much each sum grew.
    mup = config.parametrization == "mup"
    width, head = (mup and config.mup_base_emb_dim) or config.emb_dim, (mup and config.mup_base_head_dim) or 0
    width_ratio, head_ratio = config.emb_dim / width, config.query_dim / head if head else 1
    attention_scale *= 1 if config.attention_multiplier or config.query_pre_attn_scalar else head_ratio**0.5
    folded = config.fold_query_scale and not config.use_qk_norm and not config.clip_qkv
    normalize_logits = config.logits_via_embedding and config.normalize_embedding_logits
    residual = _variant(config, "residual", 0) or _use(config, "residual", config.residual_type)
    layers = _layers(config, residual)
    norms = {name for layer in layers for each in layer.sublayers for name in each.norms}
    return ModelSpec(
        vocab_size=config.vocab_size,
        emb_dim=config.emb_dim,
        mlp_dim=config.mlp_dim if config.has_dense_layers else 0,
        query_heads=config.num_query_heads,
        kv_heads=config.num_query_heads if config.is_latent else config.num_kv_heads,
        head_dim=config.query_dim,
        layers=layers,
        residual=residual,
        activations=config.mlp_activations,
        tied=config.logits_via_embedding,
        pre_norm=not norms.isdisjoint(before for before, _ in NORMS.values()),
        post_attention_norm="post_attention_norm" in norms,
        post_mlp_norm="post_mlp_norm" in norms,
        embedding_norm=config.use_embedding_norm,
        attention_gate=config.use_attention_gate,
        scalable_softmax=config.use_scalable_softmax,
        delta=delta_of(config, epsilon) if "K" in config.layer_pattern else None,
        moe=moe_of(config, _use(config, "router", config.router_type)) if config.num_experts > 1 else None,
        routing=routing_of(config),
        qk_norm=config.qk_norm_scope if config.use_qk_norm else None,
        norm_epsilon=epsilon,
        attention_cap=config.attn_logits_soft_cap or None,
        logits_cap=config.final_logits_soft_cap or None,
        scales=Scales(
            query=(1.0 if folded else attention_scale) / head_ratio,
            embedding=(width**0.5 if config.scale_embedding else 1.0) * config.embedding_multiplier,
            logits=(width**-0.5 if normalize_logits else 1.0) / config.logits_scaling / width_ratio,
            gain_offset=config.norm_gain_offset,
        ),
        folded_query_scale=attention_scale if folded else 1.0,
        init_std=config.init_std,
        init_cutoff=config.init_cutoff,
        dtype=config.dtype,
        weight_dtype=config.weight_dtype,
        head_dtype="float32" if config.logits_dot_in_fp32 else config.dtype,
        stated_active_parameters=config.stated_active_parameters,
        attention_options=attention_options(config),
        mlp_options=mlp_options(config),
        mhc=mhc_of(config),
        residual_scale=config.residual_multiplier,
        gated_residual=gated_residual_of(config),
        final_norm=config.use_final_norm,
        latent=latent_of(config, epsilon) if config.is_latent else None,
        indexer_loss=indexer_loss_of(config),
        mtp_depth=config.mtp_num_layers,
        mtp_after_norm=config.mtp_norm_main_hidden_state and config.mtp_num_layers > 0,
        width_ratio=width_ratio,
        lora=LoraSpec(rank, config.lora_alpha or rank, config.lora_module_path) if (rank := config.lora_rank) else None,
    )


def _layers(config: Model, residual: Use) -> tuple[LayerSpec, ...]:
    """Builds each layer from the kinds that the patterns name, and from the extra sublayers that ask to be in it."""
    use = cache(partial(_use, config))
    extras = [kind.name for kind in registry.built_in("sublayer")]
    extras += dict.fromkeys(config.extra_sublayers)
    has_post_norm = {MIXER: config.use_post_attn_norm, FEED_FORWARD: config.use_post_ffw_norm}
    scheme = residual.kind.thing
    scheme_has_weights = any("weights" in vars(base) for base in scheme.__mro__[:-2])

    def sublayer(number: int, role: str, chosen: Use, only_pre_norms: bool) -> Sublayer:
        part = chosen.kind.thing
        before, after = NORMS.get(role, (None, None))
        plain = Sublayer(
            role,
            part,
            chosen,
            part.name,
            pre_norm=before if config.use_pre_norm or only_pre_norms else None,
            post_norm=after if has_post_norm.get(role) and not only_pre_norms else None,
            residual=f"{role}_{scheme.name}" if scheme_has_weights and part.is_branch else None,
        )
        with registry.plugin_errors():
            return part.placed(config, number, plain)

    layers = []
    for number, (letter, block) in enumerate(zip(config.layer_letters, config.feed_forward_kinds, strict=True)):
        if letter == ABSENT and not block:
            raise InputError(
                f"Layer {number} has neither a mixer nor a feed-forward block. "
                "Change attention_pattern or feed_forward_pattern."
            )
        chosen = []
        if letter != ABSENT:
            chosen.append((1, MIXER, _variant(config, MIXER, number) or use(MIXER, letter)))
        if block:
            chosen.append((2, FEED_FORWARD, _variant(config, FEED_FORWARD, number) or use(FEED_FORWARD, block)))
        for name in extras:
            extra = use("sublayer", name)
            with registry.plugin_errors():
                if extra.kind.thing.in_layer(config, number):
                    chosen.append((extra.kind.thing.position, name, extra))
        chosen.sort(key=lambda each: each[0])
        only_pre_norms = config.delta_pre_norm and config.layer_pattern[number] == "K"
        layers.append(LayerSpec(tuple(sublayer(number, role, each, only_pre_norms) for _, role, each in chosen)))
    _check_names(layers)
    return tuple(layers)


def _check_names(layers: list[LayerSpec]) -> None:
    """Refuses a plug-in whose weights would be stored under the name of a built-in part of the same model."""
    sublayers = [each for layer in layers for each in layer.sublayers]
    built_in = {each.stack for each in sublayers if not each.use.kind.module}
    for each in sublayers:
        if each.use.kind.module and each.stack in built_in:
            raise InputError(
                f"{each.stack!r}, the name of {each.use.kind}, is that of a built-in part. "
                "Give its class another `name`."
            )


def _variant(config: Model, role: str, number: int) -> Use | None:
    """Returns the built-in part that keys of its own put in place of the named one, if any."""
    kinds = registry.built_in(f"{role}_variant")
    found = [kind for kind in kinds if kind.thing.in_layer(config, number)]
    if len(found) > 1 or (found and role == "residual" and config.residual_type != "plain"):
        other = found[1].name if len(found) > 1 else f"residual_type={config.residual_type}"
        raise InputError(f"The settings ask for both {found[0].name} and {other} as the {role}. Turn one off.")
    return Use(found[0]) if found else None


def _use(config: Model, category: str, name: str) -> Use:
    return registry.get(category, name, config.plugins).use(config.plugin_options)
