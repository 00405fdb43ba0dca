"""KDA's keys, and what they mean."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from maxtext.configs.fields import Count, Positive
from maxtext.layers.sizes import Sizes


class DeltaKeys(Sizes):
    kda_num_heads: Count | None
    kda_key_dim: Count | None
    kda_value_dim: Count | None
    kda_conv_taps: Annotated[Count, Field(le=64)]
    kda_allow_negative_eigenvalues: bool
    kda_norm_epsilon: Positive


@dataclass(frozen=True)
class DeltaSpec:
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    beta_limit: float
    norm_epsilon: float


def delta_of(config: DeltaKeys) -> DeltaSpec:
    key_dim = config.kda_key_dim or config.head_dim
    return DeltaSpec(
        heads=config.kda_num_heads or config.num_query_heads,
        key_dim=key_dim,
        value_dim=config.kda_value_dim or 2 * key_dim,
        taps=config.kda_conv_taps,
        beta_limit=2.0 if config.kda_allow_negative_eigenvalues else 1.0,
        norm_epsilon=config.kda_norm_epsilon,
    )
