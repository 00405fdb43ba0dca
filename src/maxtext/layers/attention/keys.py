"""Attention's keys, their checks, and what they mean for a layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from maxtext.configs.fields import Count, Natural, Needs, NonNegative, Positive, divisors
from maxtext.layers.sizes import Sizes

STACKS = ("attention", "global_attention")  # The second is for G layers whose heads have a size of their own.


class AttentionKeys(Sizes):
    use_qk_norm: bool
    qk_norm_scope: Literal["head", "head_gains", "projection"]
    use_attention_gate: bool
    use_scalable_softmax: bool
    query_pre_attn_scalar: Positive | None
    attn_logits_soft_cap: NonNegative | None
    attention_pattern: Annotated[str, BeforeValidator(lambda value: str(value).upper()), Field(pattern="^[A-Z]+$")]
    attention_type: Literal["global", "local_sliding"]
    sliding_window_size: Natural
    global_head_dim: Annotated[Natural, Field(multiple_of=2)]
    global_num_kv_heads: Natural
    rope_type: Literal["default", "llama3.1", "yarn", "nope"]
    rope_max_timescale: Annotated[float, Field(gt=1)]
    local_rope_max_timescale: float
    local_rope_scaling: bool
    rope_factor: Annotated[float, Field(ge=1)] | None
    original_max_position_embeddings: Count | None
    rope_low_freq_factor: Positive
    rope_high_freq_factor: Positive
    beta_fast: Positive
    beta_slow: Positive
    rope_truncate: bool
    rope_attention_scaling: bool
    rope_attention_factor: Positive | None

    @property
    def layer_pattern(self) -> str:
        """The letter of each layer's mixer."""
        pattern = "L" if self.attention_type == "local_sliding" else self.attention_pattern
        return "".join(pattern[layer % len(pattern)] for layer in range(self.num_decoder_layers))


def problems(config: AttentionKeys) -> Iterator[str]:
    for key, heads in (
        ("base_num_kv_heads", config.base_num_query_heads),
        ("global_num_kv_heads", config.num_query_heads),
    ):
        if heads % (count := getattr(config, key) or 1):
            yield f"{key}={count} must divide base_num_query_heads={heads}. Use one of {divisors(heads)}."
    if "L" in config.layer_pattern and not config.sliding_window_size:
        yield "This model has sliding-window layers. Set sliding_window_size, or attention_pattern=G."
    if config.rope_high_freq_factor <= config.rope_low_freq_factor:
        yield "rope_high_freq_factor must be larger than rope_low_freq_factor."
    if 0 < config.local_rope_max_timescale <= 1:
        yield "local_rope_max_timescale must be larger than 1, or -1 for rope_max_timescale."
    if config.beta_fast < config.beta_slow:
        yield "beta_fast must not be smaller than beta_slow."


def needs(config: AttentionKeys) -> Needs:
    yield "an L in attention_pattern", "L" in config.layer_pattern, "sliding_window_size local_rope_max_timescale"
    yield "a G in attention_pattern", "G" in config.layer_pattern, "global_head_dim global_num_kv_heads"
    yield "another rope_type", config.rope_type in ("llama3.1", "yarn"), "rope_factor original_max_position_embeddings"
    yield "rope_type=llama3.1", config.rope_type == "llama3.1", "rope_low_freq_factor rope_high_freq_factor"
    yield "rope_type=yarn", config.rope_type == "yarn", "beta_fast beta_slow rope_truncate rope_attention_scaling"
    yield "rope_attention_scaling=true", config.rope_attention_scaling, "rope_attention_factor"
    yield "use_qk_norm=true", config.use_qk_norm, "qk_norm_scope"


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
    dim: int | None = None  # Where it is not the model's head_dim.


@dataclass(frozen=True)
class Heads:
    kv_heads: int
    head_dim: int
    query_scale: float  # Over the model's.


@dataclass(frozen=True)
class AttentionSpec:
    """What can differ between a model's attention layers."""

    window: int | None
    rope: RopeSpec | None
    heads: Heads | None = None  # Where they are not the model's.


def attention_of(config: AttentionKeys, letter: str) -> AttentionSpec | None:
    """None for the letters of other mixers."""
    if letter != "G":
        return AttentionSpec(config.sliding_window_size, _rope(config, local=True)) if letter == "L" else None
    rope, size = _rope(config, local=False), config.global_head_dim or config.head_dim
    kv_heads = config.global_num_kv_heads or config.num_kv_heads
    if (kv_heads, size) == (config.num_kv_heads, config.head_dim):
        return AttentionSpec(None, rope)
    scale = 1.0 if config.query_pre_attn_scalar else (config.head_dim / size) ** 0.5
    return AttentionSpec(None, replace(rope, dim=size) if rope else None, Heads(kv_heads, size, scale))


def _rope(config: AttentionKeys, local: bool) -> RopeSpec | None:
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
