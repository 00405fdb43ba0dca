"""The keys of Mamba-2, their checks, and what they mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from maxtext.configs.fields import Count, Needs, NonNegative, Positive, divisors
from maxtext.layers.attention.keys import AttentionKeys

EXPANSION = 2  # With mamba_num_heads=auto, the heads together are this many times as wide as the model.


class MambaKeys(AttentionKeys):
    mamba_num_heads: Count | None
    mamba_head_dim: Count
    mamba_state_dim: Count
    mamba_num_groups: Count
    mamba_conv_taps: Annotated[Count, Field(le=64)]
    mamba_conv_bias: bool
    mamba_projection_bias: bool
    mamba_min_step: NonNegative
    mamba_max_step: Positive | None

    @property
    def mamba_heads(self) -> int:
        return self.mamba_num_heads or EXPANSION * self.emb_dim // self.mamba_head_dim

    def problems(self) -> Iterator[str]:
        return _problems(self) if "M" in self.layer_pattern else iter(())

    def needs(self) -> Needs:
        own = [key for key in MambaKeys.model_fields if key.startswith("mamba_")]
        yield "an M in attention_pattern", "M" in self.layer_pattern, " ".join([*own, "mamba_chunk_size"])


def _problems(config: MambaKeys) -> Iterator[str]:
    heads, width = config.mamba_heads, EXPANSION * config.emb_dim
    if not config.mamba_num_heads and width % config.mamba_head_dim:
        yield f"mamba_head_dim={config.mamba_head_dim} must divide twice the width, {width}. Or set mamba_num_heads."
    elif heads % config.mamba_num_groups:
        yield (
            f"mamba_num_groups={config.mamba_num_groups} must divide mamba_num_heads={heads}. "
            f"Use one of {divisors(heads)}."
        )
    if config.mamba_max_step and config.mamba_max_step < config.mamba_min_step:
        yield "mamba_max_step must not be smaller than mamba_min_step."


@dataclass(frozen=True)
class MambaSpec:
    heads: int
    head_dim: int
    state_dim: int
    groups: int  # The heads of a group share their queries and keys, and are normalized together.
    taps: int
    conv_bias: bool
    projection_bias: bool
    min_step: float
    max_step: float | None


def mamba_of(config: MambaKeys) -> MambaSpec:
    return MambaSpec(
        heads=config.mamba_heads,
        head_dim=config.mamba_head_dim,
        state_dim=config.mamba_state_dim,
        groups=config.mamba_num_groups,
        taps=config.mamba_conv_taps,
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_projection_bias,
        min_step=config.mamba_min_step,
        max_step=config.mamba_max_step,
    )
