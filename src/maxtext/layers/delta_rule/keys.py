"""The keys of KDA and Gated DeltaNet, their checks, and what they mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from maxtext.configs.fields import Count, Needs, Positive, divisors
from maxtext.layers.attention.keys import AttentionKeys


class DeltaKeys(AttentionKeys):
    delta_type: Literal["kda", "gdn"]
    delta_pre_norm: bool
    kda_num_heads: Count | None
    kda_key_dim: Count | None
    kda_value_dim: Count | None
    kda_conv_taps: Annotated[Count, Field(le=64)]
    kda_allow_negative_eigenvalues: bool
    kda_norm_epsilon: Positive
    kda_gate_bias: bool
    gdn_num_key_heads: Count
    gdn_num_value_heads: Count
    gdn_key_head_dim: Count
    gdn_value_head_dim: Count
    gdn_conv_kernel_dim: Annotated[Count, Field(le=64)]
    gdn_allow_negative_eigenvalues: bool
    gdn_norm_epsilon: Positive | None
    gdn_output_gate_activation: Literal["silu", "sigmoid"]
    gdn_initial_steps: tuple[Positive, ...]

    def problems(self) -> Iterator[str]:
        return _problems(self) if "K" in self.layer_pattern else iter(())

    def needs(self) -> Needs:
        return _needs(self, used="K" in self.layer_pattern)


def _problems(config: DeltaKeys) -> Iterator[str]:
    """Yields what is wrong with the keys of a model that has K layers."""
    if config.delta_type != "gdn":
        return
    if (heads := config.gdn_num_value_heads) % config.gdn_num_key_heads:
        yield (
            f"gdn_num_key_heads={config.gdn_num_key_heads} must divide gdn_num_value_heads={heads}. "
            f"Use one of {divisors(heads)}."
        )
    if (steps := config.gdn_initial_steps) and (len(steps) != 2 or steps[0] > steps[1]):
        yield "gdn_initial_steps must be the smallest and the largest, as in [0.001,0.1], or []."


def _needs(config: DeltaKeys, used: bool) -> Needs:
    """Yields the conditions under which these keys have an effect. `used` says whether the model has K layers."""
    keys = {kind: [key for key in DeltaKeys.model_fields if key.startswith(kind)] for kind in ("kda", "gdn")}
    kda, gdn = (" ".join([*keys[kind], f"{kind}_chunk_size"]) for kind in keys)
    yield "a K in attention_pattern", used, f"delta_type delta_pre_norm use_tokamax_kda {kda} {gdn}"
    yield "delta_type=kda", config.delta_type == "kda", kda
    yield "delta_type=gdn", config.delta_type == "gdn", gdn


@dataclass(frozen=True)
class DeltaSpec:
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    beta_limit: float
    norm_epsilon: float
    gate_bias: bool = True
    key_heads: int = 0  # Above 0 for Gated DeltaNet, in which several of the `heads` can share queries and keys.
    initial_steps: tuple[float, ...] = ()
    gate_activation: str = "silu"  # Gated DeltaNet's, as jax.nn names it.

    @property
    def scalar_decay(self) -> bool:
        """Whether a head has one decay, and not one for each of its key channels."""
        return self.key_heads > 0


def delta_of(config: DeltaKeys, norm_epsilon: float) -> DeltaSpec:
    if config.delta_type == "gdn":
        return DeltaSpec(
            heads=config.gdn_num_value_heads,
            key_dim=config.gdn_key_head_dim,
            value_dim=config.gdn_value_head_dim,
            taps=config.gdn_conv_kernel_dim,
            beta_limit=2.0 if config.gdn_allow_negative_eigenvalues else 1.0,
            norm_epsilon=config.gdn_norm_epsilon or norm_epsilon,
            gate_bias=False,
            key_heads=config.gdn_num_key_heads,
            initial_steps=config.gdn_initial_steps,
            gate_activation=config.gdn_output_gate_activation,
        )
    key_dim = config.kda_key_dim or config.head_dim
    return DeltaSpec(
        heads=config.kda_num_heads or config.num_query_heads,
        key_dim=key_dim,
        value_dim=config.kda_value_dim or 2 * key_dim,
        taps=config.kda_conv_taps,
        beta_limit=2.0 if config.kda_allow_negative_eigenvalues else 1.0,
        norm_epsilon=config.kda_norm_epsilon,
        gate_bias=config.kda_gate_bias,
    )
