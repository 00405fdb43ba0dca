"""A model as sizes and features. Layers read this, and never a model's name."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from maxtext import registry
from maxtext.configs.schema import Model
from maxtext.layers.attention.keys import STACKS, AttentionOptions, AttentionSpec, attention_of, attention_options
from maxtext.layers.attention.latent_keys import LatentSpec, latent_of
from maxtext.layers.delta_rule.keys import DeltaSpec, delta_of
from maxtext.layers.mlp.keys import MlpOptions, mlp_options
from maxtext.layers.moe.keys import MoeSpec, RoutingSpec, moe_of, routing_of
from maxtext.registry import Use

PRE_NORMS, POST_NORMS = ("pre_attention_norm", "pre_mlp_norm"), ("post_attention_norm", "post_mlp_norm")
MTP = "mtp"  # The stack of what only the layers for multi-token prediction have.


@dataclass(frozen=True)
class LayerSpec:
    """What can differ between the layers of one model."""

    attention: AttentionSpec | None  # None: another mixer.
    routed: bool
    plugged_mixer: Use | None = None
    plugged_feed_forward: Use | None = None
    lacks: tuple[str, ...] = ()  # Norms that other layers have.
    predicts_ahead: bool = False  # It is for multi-token prediction.

    @cached_property
    def uses(self) -> tuple[Use, Use]:
        """The kinds of its mixer and of its feed-forward part."""
        return (
            self.plugged_mixer or Use(registry.get("mixer", "G" if self.attention else "K")),
            self.plugged_feed_forward or Use(registry.get("feed_forward", "moe" if self.routed else "mlp")),
        )

    @cached_property
    def mixer(self) -> str:
        """The name of the stack that has its weights. Layers share a stack only if they have the same shapes."""
        return STACKS[1] if self.attention and self.attention.heads else self.uses[0].kind.thing.name

    @cached_property
    def feed_forward(self) -> str:
        return self.uses[1].kind.thing.name


@dataclass(frozen=True)
class Scales:
    """Constant factors that a parametrisation can apply in the forward pass or keep inside the weights."""

    query: float
    embedding: float
    logits: float
    gain_offset: float


@dataclass(frozen=True)
class Counted:
    """What the planner counts, and the trainer does not build."""

    latent: LatentSpec | None = None
    linear_biases: bool = False
    norm_biases: bool = False
    attention_sinks: bool = False
    learned_positions: int = 0


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    emb_dim: int
    mlp_dim: int
    query_heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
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
    delayed_scaling: bool = False  # Projections take their operands' recent ranges, and report the present ones.
    counted: Counted = Counted()
    stated_active_parameters: float | None = None
    attention_options: AttentionOptions = field(default_factory=AttentionOptions)
    mlp_options: MlpOptions = field(default_factory=MlpOptions)
    residual_scale: float = 1.0
    layer_scalar: bool = False
    latent: LatentSpec | None = None
    mtp_depth: int = 0  # Layers for multi-token prediction, after `layers`.
    mtp_after_norm: bool = False  # The first of them reads the final norm's output, and not its input.
    reports_logits: bool = False  # Attention layers give their heads' largest logits.
    width_ratio: float = 1.0  # Under muP, the width over the base width.

    def __hash__(self) -> int:
        return hash((self.emb_dim, self.vocab_size, len(self.layers)))  # Quick, as the planner's caches ask often.

    @property
    def value_dim(self) -> int:
        latent = self.latent or self.counted.latent
        return latent.value_dim if latent else self.head_dim

    @cached_property
    def every_layer(self) -> tuple[LayerSpec, ...]:
        """With those for multi-token prediction, which are like the last. Their weights end the same stacks."""
        return self.layers + (replace(self.layers[-1], predicts_ahead=True),) * self.mtp_depth

    @property
    def norms(self) -> list[str]:
        """The names of those that a layer has, unless it `lacks` them."""
        return _norms(self.pre_norm, self.post_attention_norm, self.post_mlp_norm)

    @cached_property
    def owners(self) -> dict[str, tuple[int, ...]]:
        """For each part that a layer can have, the numbers of the layers that have it."""
        owners: dict[str, list[int]] = {}
        for number, layer in enumerate(self.every_layer):
            norms = [name for name in self.norms if name not in layer.lacks]
            others = ["layer_scalar"] * self.layer_scalar + [MTP] * layer.predicts_ahead
            for part in (layer.mixer, layer.feed_forward, *norms, *others):
                owners.setdefault(part, []).append(number)
        return {part: tuple(numbers) for part, numbers in owners.items()}

    @property
    def repeating_layers(self) -> int:
        """The number after the dense ones that lead a mixture of experts. A pipeline can take up to so many."""
        routed = [number for number, layer in enumerate(self.layers) if layer.routed] or [0]
        step = routed[1] - routed[0] if len(routed) > 1 else 1
        return len(self.layers) - (routed[0] + 1 - step)

    def qk_gains(self, heads: int) -> tuple[int, ...]:
        """The shape of the gains of a norm over this many heads."""
        if self.qk_norm == "head_gains":
            return heads, self.head_dim
        return (heads * self.head_dim if self.qk_norm == "projection" else self.head_dim,)


def model_spec(config: Model) -> ModelSpec:
    attention_scale, epsilon = config.attention_scale, config.normalization_layer_epsilon
    # muP keeps the factors of the base model, and divides logits and attention's scores by how much each sum grew.
    mup = config.parametrization == "mup"
    width, head = (mup and config.mup_base_emb_dim) or config.emb_dim, (mup and config.mup_base_head_dim) or 0
    width_ratio, head_ratio = config.emb_dim / width, config.query_dim / head if head else 1
    attention_scale *= 1 if config.attention_multiplier or config.query_pre_attn_scalar else head_ratio**0.5
    folded = config.fold_query_scale and not config.use_qk_norm and not config.clip_qkv
    normalize_logits = config.logits_via_embedding and config.normalize_embedding_logits
    mixers = {letter: _plugged(config, "mixer", letter) for letter in set(config.layer_pattern)}
    if "K" in mixers and config.delta_type == "gdn":
        mixers["K"] = Use(registry.get("mixer", "gdn"))
    usual = _norms(config.use_pre_norm, config.use_post_attn_norm, config.use_post_ffw_norm)
    norms = {letter: list(PRE_NORMS) if letter == "K" and config.delta_pre_norm else usual for letter in mixers}
    some = [name for name in (*PRE_NORMS, *POST_NORMS) if any(name in own for own in norms.values())]
    dense = len(config.routed_layers) < config.num_decoder_layers
    feed_forward = _plugged(config, "feed_forward", config.feed_forward_type) if dense else None

    def layer(number: int, letter: str) -> LayerSpec:
        routed = number in config.routed_layers
        kinds = mixers[letter], None if routed else feed_forward
        lacks = tuple(name for name in some if name not in norms[letter])
        return LayerSpec(attention_of(config, letter, number), routed, *kinds, lacks)

    return ModelSpec(
        vocab_size=config.vocab_size,
        emb_dim=config.emb_dim,
        mlp_dim=config.mlp_dim if dense else 0,
        query_heads=config.num_query_heads,
        kv_heads=config.num_query_heads if config.is_latent else config.num_kv_heads,
        head_dim=config.query_dim,
        layers=tuple(layer(*each) for each in enumerate(config.layer_pattern)),
        activations=config.mlp_activations,
        tied=config.logits_via_embedding,
        pre_norm="pre_mlp_norm" in some,
        post_attention_norm="post_attention_norm" in some,
        post_mlp_norm="post_mlp_norm" in some,
        embedding_norm=config.use_embedding_norm,
        attention_gate=config.use_attention_gate,
        scalable_softmax=config.use_scalable_softmax,
        delta=delta_of(config, epsilon) if "K" in config.layer_pattern else None,
        moe=moe_of(config, _plugged(config, "router", config.router_type)) if config.num_experts > 1 else None,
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
        residual_scale=config.residual_multiplier,
        layer_scalar=config.use_layer_scalar,
        latent=latent_of(config, epsilon) if config.is_latent else None,
        mtp_depth=config.mtp_num_layers,
        mtp_after_norm=config.mtp_norm_main_hidden_state and config.mtp_num_layers > 0,
        width_ratio=width_ratio,
    )


def _norms(before: bool, after_attention: bool, after_mlp: bool) -> list[str]:
    return [*PRE_NORMS * before, *POST_NORMS[:1] * after_attention, *POST_NORMS[1:] * after_mlp]


def _plugged(config: Model, category: str, name: str) -> Use | None:
    """None for the kinds that a spec means without it."""
    kind = registry.get(category, name, config.plugins)
    return kind.use(config.plugin_options) if kind.module or (category == "router" and name != "linear") else None
