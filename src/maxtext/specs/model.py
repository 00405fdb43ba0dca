"""A model as sizes and features. Layers read this, and never a model's name."""

import math
from dataclasses import dataclass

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
class LayerSpec:
    """What can differ between the layers of one model."""

    window: int | None
    rope: RopeSpec


@dataclass(frozen=True)
class Scales:
    """Constant factors that a parametrisation can apply in the forward pass or keep inside the weights."""

    query: float
    embedding: float
    logits: float
    gain_offset: float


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
    qk_norm: str | None  # "head" or "projection"
    norm_epsilon: float
    attention_cap: float | None
    logits_cap: float | None
    scales: Scales
    folded_query_scale: float  # The part of the attention scale that the initial query weights carry.
    init_std: float | None
    dtype: str
    weight_dtype: str
    head_dtype: str

    @property
    def period(self) -> int:
        """The length of the shortest run of layers that repeats through the whole model."""
        count = len(self.layers)
        return next(size for size in range(1, count + 1) if self.layers[:size] * (count // size) == self.layers)


def model_spec(config: Model) -> ModelSpec:
    attention_scale = (config.query_pre_attn_scalar or config.head_dim) ** -0.5
    folded = config.fold_query_scale and not config.use_qk_norm
    normalize_logits = config.logits_via_embedding and config.normalize_embedding_logits
    return ModelSpec(
        vocab_size=config.vocab_size,
        emb_dim=config.emb_dim,
        mlp_dim=config.mlp_dim,
        query_heads=config.num_query_heads,
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        layers=tuple(_layer(config, local=letter == "L") for letter in config.layer_pattern),
        activations=config.mlp_activations,
        tied=config.logits_via_embedding,
        pre_norm=config.use_pre_norm,
        post_attention_norm=config.use_post_attn_norm,
        post_mlp_norm=config.use_post_ffw_norm,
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
        dtype=config.dtype,
        weight_dtype=config.weight_dtype,
        head_dtype="float32" if config.logits_dot_in_fp32 else config.dtype,
    )


def _layer(config: Model, local: bool) -> LayerSpec:
    window = config.sliding_window_size if local else None
    own_theta = local and config.local_rope_max_timescale > 0
    theta = config.local_rope_max_timescale if own_theta else config.rope_max_timescale
    if config.rope_type == "default" or (local and not config.local_rope_scaling):
        return LayerSpec(window, RopeSpec(theta))
    factor, length = config.rope_factor, config.original_max_position_embeddings
    if config.rope_type == "llama3.1":
        bands = Llama3Scaling(factor or 8, length or 8192, config.rope_low_freq_factor, config.rope_high_freq_factor)
        return LayerSpec(window, RopeSpec(theta, bands))
    yarn = YarnScaling(factor or 40, length or 4096, config.beta_fast, config.beta_slow, config.rope_truncate)
    amplitude = config.rope_attention_factor or 1 + 0.1 * math.log(yarn.factor)
    return LayerSpec(window, RopeSpec(theta, yarn, amplitude if config.rope_attention_scaling else 1.0))
