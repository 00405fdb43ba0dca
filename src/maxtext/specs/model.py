"""A model as sizes and features. Layers read this, and never a model's name."""

import math
from dataclasses import dataclass
from functools import cached_property

from maxtext.configs.schema import Model


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_length: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None
    amplitude: float = 1.0


@dataclass(frozen=True)
class AttentionSpec:
    window: int | None
    rope: RopeSpec | None


@dataclass(frozen=True)
class LayerSpec:
    """What can differ between the layers of one model."""

    attention: AttentionSpec | None  # None: delta attention.
    routed: bool

    @property
    def mixer(self) -> str:
        return "attention" if self.attention else "delta_attention"


@dataclass(frozen=True)
class DeltaSpec:
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    beta_limit: float
    norm_epsilon: float


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    mlp_dim: int
    shared_dim: int
    latent_dim: int
    sigmoid: bool
    normalize: bool
    scale: float
    bias: bool


@dataclass(frozen=True)
class PoolSpec:
    smallest: int
    largest: int
    evaluation: int
    eos: int | None
    eos_opens: bool


@dataclass(frozen=True)
class RoutingSpec:
    """Limits on the router's choice, which belong to a run and not to its weights."""

    capacity_factor: float | None = None
    random: bool = False
    pools: PoolSpec | None = None


@dataclass(frozen=True)
class Scales:
    """Constant factors that a parametrisation can apply in the forward pass or keep inside the weights."""

    query: float
    embedding: float
    logits: float
    gain_offset: float


@dataclass(frozen=True)
class LatentSpec:
    """DeepSeek's latent attention. Queries and keys have the model's head_dim, of which `rope_dim` is shared."""

    query_rank: int
    key_value_rank: int
    rope_dim: int
    value_dim: int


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

    @property
    def value_dim(self) -> int:
        return self.counted.latent.value_dim if self.counted.latent else self.head_dim

    @cached_property
    def owners(self) -> dict[str, tuple[int, ...]]:
        """For each part that a layer can have, the numbers of the layers that have it."""
        norms = {
            "pre_attention_norm": self.pre_norm,
            "pre_mlp_norm": self.pre_norm,
            "post_attention_norm": self.post_attention_norm,
            "post_mlp_norm": self.post_mlp_norm,
        }
        owners: dict[str, tuple[int, ...]] = {}
        for number, layer in enumerate(self.layers):
            for part in (layer.mixer, "moe" if layer.routed else "mlp", *(name for name in norms if norms[name])):
                owners[part] = (*owners.get(part, ()), number)
        return owners

    def qk_gains(self, heads: int) -> tuple[int, ...]:
        """The shape of the gains of a norm over this many heads."""
        if self.qk_norm == "head_gains":
            return heads, self.head_dim
        return (heads * self.head_dim if self.qk_norm == "projection" else self.head_dim,)


def model_spec(config: Model) -> ModelSpec:
    attention_scale = (config.query_pre_attn_scalar or config.head_dim) ** -0.5
    folded = config.fold_query_scale and not config.use_qk_norm
    normalize_logits = config.logits_via_embedding and config.normalize_embedding_logits
    return ModelSpec(
        vocab_size=config.vocab_size,
        emb_dim=config.emb_dim,
        mlp_dim=config.mlp_dim if config.num_experts == 1 or config.first_num_dense_layers else 0,
        query_heads=config.num_query_heads,
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        layers=tuple(
            LayerSpec(_attention(config, letter), config.num_experts > 1 and number >= config.first_num_dense_layers)
            for number, letter in enumerate(config.layer_pattern)
        ),
        activations=config.mlp_activations,
        tied=config.logits_via_embedding,
        pre_norm=config.use_pre_norm,
        post_attention_norm=config.use_post_attn_norm,
        post_mlp_norm=config.use_post_ffw_norm,
        embedding_norm=config.use_embedding_norm,
        attention_gate=config.use_attention_gate,
        scalable_softmax=config.use_scalable_softmax,
        delta=_delta(config) if "K" in config.layer_pattern else None,
        moe=_moe(config) if config.num_experts > 1 else None,
        routing=_routing(config),
        qk_norm=config.qk_norm_scope if config.use_qk_norm else None,
        norm_epsilon=config.normalization_layer_epsilon,
        attention_cap=config.attn_logits_soft_cap or None,
        logits_cap=config.final_logits_soft_cap or None,
        scales=Scales(
            query=1.0 if folded else attention_scale,
            embedding=config.emb_dim**0.5 if config.scale_embedding else 1.0,
            logits=config.emb_dim**-0.5 if normalize_logits else 1.0,
            gain_offset=config.norm_gain_offset,
        ),
        folded_query_scale=attention_scale if folded else 1.0,
        init_std=config.init_std,
        init_cutoff=config.init_cutoff,
        dtype=config.dtype,
        weight_dtype=config.weight_dtype,
        head_dtype="float32" if config.logits_dot_in_fp32 else config.dtype,
        stated_active_parameters=config.stated_active_parameters,
    )


def _delta(config: Model) -> DeltaSpec:
    key_dim = config.kda_key_dim or config.head_dim
    return DeltaSpec(
        heads=config.kda_num_heads or config.num_query_heads,
        key_dim=key_dim,
        value_dim=config.kda_value_dim or 2 * key_dim,
        taps=config.kda_conv_taps,
        beta_limit=2.0 if config.kda_allow_negative_eigenvalues else 1.0,
        norm_epsilon=config.kda_norm_epsilon,
    )


def _moe(config: Model) -> MoeSpec:
    return MoeSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        mlp_dim=config.moe_mlp_dim,
        shared_dim=config.shared_experts * config.moe_mlp_dim,
        latent_dim=config.moe_latent_dim,
        sigmoid=config.routed_score_func == "sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor or config.num_experts_per_tok,
        bias=config.routed_bias,
    )


def _routing(config: Model) -> RoutingSpec:
    low, high, pools = config.emo_min_document_expert_pool, config.emo_max_document_expert_pool, None
    if high:
        evaluation = config.emo_eval_document_expert_pool or (low + high) // 2
        pools = PoolSpec(low, high, evaluation, config.eos_token_id, config.emo_eos_rule == "opens")
    return RoutingSpec(config.capacity_factor if config.capacity_factor > 0 else None, config.use_random_routing, pools)


def _attention(config: Model, letter: str) -> AttentionSpec | None:
    local = letter == "L"
    return None if letter == "K" else AttentionSpec(config.sliding_window_size if local else None, _rope(config, local))


def _rope(config: Model, local: bool) -> RopeSpec | None:
    if config.rope_type == "nope":
        return None
    own_theta = local and config.local_rope_max_timescale > 0
    theta = config.local_rope_max_timescale if own_theta else config.rope_max_timescale
    if config.rope_type == "default" or (local and not config.local_rope_scaling):
        return RopeSpec(theta)
    factor, length = config.rope_factor, config.original_max_position_embeddings
    if config.rope_type == "llama3.1":
        bands = Llama3Scaling(factor or 8, length or 8192, config.rope_low_freq_factor, config.rope_high_freq_factor)
        return RopeSpec(theta, bands)
    yarn = YarnScaling(factor or 40, length or 4096, config.beta_fast, config.beta_slow, config.rope_truncate)
    amplitude = config.rope_attention_factor or 1 + 0.1 * math.log(yarn.factor)
    return RopeSpec(theta, yarn, amplitude if config.rope_attention_scaling else 1.0)
