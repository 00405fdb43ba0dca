"""Attention's keys, their checks, and what they mean for a layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from maxtext import registry
from maxtext.configs.fields import Count, Fraction, Integer, Natural, Needs, NonNegative, Positive, divisors
from maxtext.layers.attention.latent_keys import LatentKeys
from maxtext.layers.sizes import ABSENT, Sizes

PLAIN_ROPES = ("default", "proportional")
YARN_FACTOR = 40  # With rope_factor=auto.
NOT_LATENT = ("use_qk_norm", "use_v_norm", "clip_qkv", "global_head_dim", "global_num_kv_heads", "share_kv_projections")


class AttentionKeys(LatentKeys):
    use_qk_norm: bool
    qk_norm_scope: Literal["head", "head_gains", "projection", "rotated"]
    use_v_norm: bool
    clip_qkv: NonNegative
    attention_bias: bool
    attention_out_bias: bool | None
    attention_sink: bool
    attention_multiplier: Positive | None
    share_kv_projections: bool
    temperature_tuning: bool
    temperature_floor_scale: Count
    temperature_attn_scale: float
    query_position_scale: float
    query_position_period: Count
    use_attention_gate: bool
    attention_gate_bias: bool
    use_scalable_softmax: bool
    query_pre_attn_scalar: Positive | None
    attn_logits_soft_cap: NonNegative | None
    attention_pattern: Annotated[str, BeforeValidator(lambda value: str(value).upper()), Field(pattern="^[-A-Z]+$")]
    attention_type: Literal["global", "local_sliding", "chunk", "mla", "compressed"]
    chunk_attn_window_size: Natural
    sliding_window_size: Natural
    global_head_dim: Annotated[Natural, Field(multiple_of=2)]
    global_num_kv_heads: Natural
    rope_type: Literal["default", "llama3.1", "yarn", "proportional", "nope"]
    nope_layer_interval: Annotated[Integer, Field(ge=-1)]
    nope_layers: tuple[Natural, ...]
    rope_pair_layout: Literal["halves", "neighbours"]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)]
    global_rope_proportion: Fraction
    local_rope_proportion: Fraction
    rope_linear_scaling_factor: Positive
    rope_use_scale: bool
    global_rope_max_timescale: float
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
        """The letter of each layer's mixer. A plug-in has the letter of the built-in mixer that it extends, or a ?."""
        letters = self.layer_letters
        for letter in set(letters) - {*registry.RESERVED_LETTERS, ABSENT}:
            if (kind := registry.find("mixer", letter, getattr(self, "plugins", ()))) and kind.module:
                letters = letters.replace(letter, kind.thing.letter or "?")
        return letters

    @property
    def layer_letters(self) -> str:
        """The letter under which each layer's mixer is registered."""
        pattern = self.attention_pattern if self.attention_type in ("global", "mla") else "L"
        letters = [pattern[layer % len(pattern)] for layer in range(self.num_decoder_layers)]
        if self.chunk_attn_window_size and "L" not in pattern:  # As in MaxText, the layers with RoPE have the chunks.
            letters = ["L" if letter == "G" and self.has_rope(n) else letter for n, letter in enumerate(letters)]
        return "".join(letters)

    @property
    def has_attention(self) -> bool:
        """Whether any layer has softmax attention."""
        return not set(self.layer_pattern).isdisjoint("GL")

    @property
    def is_latent(self) -> bool:
        return self.attention_type == "mla" and self.has_attention

    @property
    def query_dim(self) -> int:
        """The size of a head of queries or keys."""
        return self.qk_nope_head_dim + self.qk_rope_head_dim if self.is_latent else self.head_dim

    @property
    def attention_scale(self) -> float:
        """The factor on the scores. It has YaRN's correction in latent attention, where only some dims have RoPE."""
        scale = self.attention_multiplier or (self.query_pre_attn_scalar or self.query_dim) ** -0.5
        if self.is_latent and self.rope_type == "yarn":
            return scale * (1 + 0.1 * self.mscale * math.log(self.rope_factor or YARN_FACTOR)) ** 2
        return scale

    def has_rope(self, layer: int) -> bool:
        in_turn = self.nope_layer_interval > 0 and (layer + 1) % self.nope_layer_interval == 0
        return self.rope_type != "nope" and not in_turn and layer not in self.nope_layers

    def problems(self) -> Iterator[str]:
        return _problems(self)

    def needs(self) -> Needs:
        return _needs(self)


def _problems(config: AttentionKeys) -> Iterator[str]:
    for key, heads in (
        ("base_num_kv_heads", config.base_num_query_heads),
        ("global_num_kv_heads", config.num_query_heads),
    ):
        if heads % (count := getattr(config, key) or 1) and not config.is_latent:
            yield f"{key}={count} must divide base_num_query_heads={heads}. Use one of {divisors(heads)}."
    if "L" in config.layer_pattern and not config.sliding_window_size and not config.chunk_attn_window_size:
        yield "This model has sliding-window layers. Set sliding_window_size, or attention_pattern=G."
    if config.attention_type == "chunk" and not config.chunk_attn_window_size:
        yield "attention_type=chunk needs chunk_attn_window_size."
    if config.sliding_window_size and config.chunk_attn_window_size:
        yield "sliding_window_size and chunk_attn_window_size both say what an L layer sees. Set one to 0."
    if config.attention_multiplier and config.query_pre_attn_scalar:
        yield "attention_multiplier and query_pre_attn_scalar both set the scale of attention. Set one to auto."
    if config.rope_high_freq_factor < config.rope_low_freq_factor:
        yield "rope_high_freq_factor must not be smaller than rope_low_freq_factor."
    for key in ("local_rope_max_timescale", "global_rope_max_timescale"):
        if 0 < getattr(config, key) <= 1:
            yield f"{key} must be larger than 1, or -1 for rope_max_timescale."
    for size in {config.head_dim, config.global_head_dim or config.head_dim}:
        if (turned := int(size * config.partial_rotary_factor)) % 2 or not turned:
            yield f"partial_rotary_factor turns {turned} of a head's {size} numbers, and RoPE needs pairs. Change it."
    if beyond := [layer for layer in config.nope_layers if layer >= config.num_decoder_layers]:
        yield f"nope_layers has {beyond[0]}, and the layers are numbered 0 to {config.num_decoder_layers - 1}."
    if config.beta_fast < config.beta_slow:
        yield "beta_fast must not be smaller than beta_slow."
    if config.is_latent:
        for key in filter(lambda key: getattr(config, key), NOT_LATENT):
            yield f"attention_type=mla has norms and head sizes of its own, and cannot have {key}. Turn that off."
        if config.partial_rotary_factor != 1:
            yield "attention_type=mla turns qk_rope_head_dim of each head. Set that, and partial_rotary_factor=1."
        if not config.qk_rope_head_dim and (config.rope_type != "nope" or not config.qk_nope_head_dim):
            yield "qk_rope_head_dim=0 needs rope_type=nope, and a qk_nope_head_dim above 0."


def clip_problems(config: AttentionKeys) -> Iterator[str]:
    """Yields the reasons for which this model cannot have use_qk_clip."""
    if not config.has_attention:
        yield "use_qk_clip=true needs attention layers: a G or an L in attention_pattern."
    for key in filter(lambda key: getattr(config, key), ("use_qk_norm", "clip_qkv", "attn_logits_soft_cap")):
        yield f"use_qk_clip=true scales logits through the weights, which {key} undoes. Turn one off."


def _needs(config: AttentionKeys) -> Needs:
    yield "an L in attention_pattern", "L" in config.layer_pattern, "sliding_window_size local_rope_max_timescale"
    yield "a G in attention_pattern", "G" in config.layer_pattern, "global_head_dim global_num_kv_heads"
    yield "a G in attention_pattern", "G" in config.layer_pattern, "share_kv_projections global_rope_max_timescale"
    yield "rope_type=proportional", config.rope_type == "proportional", "global_rope_proportion local_rope_proportion"
    yield "rope_type=default or proportional", config.rope_type in PLAIN_ROPES, "rope_linear_scaling_factor"
    yield "rope_type=llama3.1", config.rope_type == "llama3.1", "rope_use_scale"
    yield "RoPE", config.rope_type != "nope", "nope_layer_interval nope_layers rope_pair_layout partial_rotary_factor"
    yield "temperature_tuning=true", config.temperature_tuning, "temperature_floor_scale temperature_attn_scale"
    yield "query_position_scale", config.query_position_scale != 0, "query_position_period"
    yield "layers without RoPE", not all(map(config.has_rope, range(config.num_decoder_layers))), "temperature_tuning"
    yield "another rope_type", config.rope_type in ("llama3.1", "yarn"), "rope_factor original_max_position_embeddings"
    yield "rope_type=llama3.1", config.rope_type == "llama3.1", "rope_low_freq_factor rope_high_freq_factor"
    yield "rope_type=yarn", config.rope_type == "yarn", "beta_fast beta_slow rope_truncate rope_attention_scaling"
    yield "rope_attention_scaling=true", config.rope_attention_scaling, "rope_attention_factor"
    yield "use_qk_norm=true", config.use_qk_norm, "qk_norm_scope"
    yield "use_attention_gate=true", config.use_attention_gate, "attention_gate_bias"
    latent = LatentKeys.model_fields.keys() - Sizes.model_fields.keys()
    latent -= {"q_lora_rank", "qk_rope_head_dim"} if config.attention_type == "compressed" else set()
    yield "attention_type=mla", config.is_latent, " ".join(latent)
    yield "rope_type=yarn", config.rope_type == "yarn", "mscale"
    yield "another attention_type", not config.is_latent, "base_num_kv_heads"
    yield "another attention_type", not config.is_latent or "K" in config.layer_pattern, "head_dim"
    yield "attention_type=global or mla", config.attention_type in ("global", "mla"), "attention_pattern"
    own = AttentionKeys.model_fields.keys() - Sizes.model_fields.keys() - {"attention_pattern"}
    own |= {"base_num_kv_heads", "fold_query_scale", "attention"}
    yield "a G or an L in attention_pattern", config.has_attention, " ".join(own)
    yield "an L in attention_pattern", "L" in config.layer_pattern, "local_rope_scaling chunk_attn_window_size"
    yield from _rope_needs(config)


def _rope_needs(config: AttentionKeys) -> Needs:
    turned = {letter for number, letter in enumerate(config.layer_pattern) if config.has_rope(number)} & {"G", "L"}
    yield "RoPE", bool(turned), "rope_max_timescale rope_pair_layout partial_rotary_factor"
    yield "a G layer with RoPE", "G" in turned, "global_rope_max_timescale global_rope_proportion"
    yield "an L layer with RoPE", "L" in turned, "local_rope_max_timescale local_rope_proportion local_rope_scaling"
    thetas = {"G": config.global_rope_max_timescale, "L": config.local_rope_max_timescale}
    yield "a layer with no timescale of its own", any(thetas[letter] <= 0 for letter in turned), "rope_max_timescale"
    bands = "original_max_position_embeddings rope_low_freq_factor rope_high_freq_factor"
    yield "rope_use_scale=true", config.rope_use_scale or config.rope_type != "llama3.1", f"rope_factor {bands}"
    yield "rope_type=yarn", config.rope_type == "yarn", "rope_attention_factor"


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
    slowdown: float = 1.0  # Linear scaling: every frequency is divided by this.
    partial: float = 1.0  # The share of a head that is turned, as if it were a head of that size.
    proportion: float = 1.0  # The share of a head's pairs that turn. They keep a whole head's frequencies.
    neighbours: bool = False  # Whether a pair is elements 2i and 2i + 1.


@dataclass(frozen=True)
class Heads:
    """The heads of a layer in which they differ from the model's."""

    kv_heads: int
    head_dim: int
    query_scale: float  # A factor on the model's scale of queries.
    keys_as_values: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    """The settings that can differ between a model's attention layers."""

    window: int | None
    rope: RopeSpec | None
    heads: Heads | None = None  # Where they are not the model's.
    chunked: bool = False  # The window does not slide: each document is cut into chunks of that size.


@dataclass(frozen=True)
class AttentionOptions:
    """The settings that all of a model's attention layers share."""

    bias: bool = False  # On queries, keys and values.
    out_bias: bool = False
    sinks: bool = False
    value_norm: bool = False
    clip: float = 0.0
    temperature: tuple[float, float] | None = None  # Without RoPE: the positions in one step of it, and its size.
    gate_bias: bool = False
    position_scale: tuple[int, float] | None = None  # Like `temperature`, but in every layer.


def attention_options(config: AttentionKeys) -> AttentionOptions:
    tuned = config.temperature_tuning and not all(map(config.has_rope, range(config.num_decoder_layers)))
    by_position = config.query_position_period, config.query_position_scale
    return AttentionOptions(
        bias=config.attention_bias,
        out_bias=config.attention_bias if config.attention_out_bias is None else config.attention_out_bias,
        sinks=config.attention_sink,
        value_norm=config.use_v_norm,
        clip=config.clip_qkv,
        temperature=(config.temperature_floor_scale, config.temperature_attn_scale) if tuned else None,
        gate_bias=config.use_attention_gate and config.attention_gate_bias,
        position_scale=by_position if config.query_position_scale else None,
    )


def attention_of(config: AttentionKeys, letter: str, number: int) -> AttentionSpec:
    """Returns the settings of attention in layer `number`, which is local if the letter is L, and otherwise global."""
    rope = _rope(config, local=letter == "L") if config.has_rope(number) else None
    if letter == "L":
        chunk = config.chunk_attn_window_size
        return AttentionSpec(chunk or config.sliding_window_size, rope, chunked=bool(chunk))
    size, kv_heads = config.global_head_dim or config.head_dim, config.global_num_kv_heads or config.num_kv_heads
    if (kv_heads, size) == (config.num_kv_heads, config.head_dim) and not config.share_kv_projections:
        return AttentionSpec(None, rope)
    scale = 1.0 if config.query_pre_attn_scalar or config.attention_multiplier else (config.head_dim / size) ** 0.5
    heads = Heads(kv_heads, size, scale, config.share_kv_projections)
    return AttentionSpec(None, replace(rope, dim=size) if rope else None, heads)


def _rope(config: AttentionKeys, local: bool) -> RopeSpec:
    own_theta = config.local_rope_max_timescale if local else config.global_rope_max_timescale
    rope = RopeSpec(
        own_theta if own_theta > 0 else config.rope_max_timescale,
        dim=config.qk_rope_head_dim if config.is_latent else None,
        partial=config.partial_rotary_factor,
        neighbours=config.rope_pair_layout == "neighbours",
    )
    if config.rope_type == "proportional":
        rope = replace(rope, proportion=config.local_rope_proportion if local else config.global_rope_proportion)
    if local and not config.local_rope_scaling:
        return rope
    if config.rope_type in PLAIN_ROPES:
        return replace(rope, slowdown=config.rope_linear_scaling_factor)
    factor, length = config.rope_factor, config.original_max_position_embeddings
    if config.rope_type == "llama3.1":
        bands = Llama3Scaling(factor or 8, length or 8192, config.rope_low_freq_factor, config.rope_high_freq_factor)
        return replace(rope, scaling=bands) if config.rope_use_scale else rope
    yarn = YarnScaling(factor or YARN_FACTOR, length or 4096, config.beta_fast, config.beta_slow, config.rope_truncate)
    amplitude = config.rope_attention_factor or 1 + 0.1 * math.log(yarn.factor)
    return replace(rope, scaling=yarn, amplitude=amplitude if config.rope_attention_scaling else 1.0)
