"""The keys of latent attention (attention_type=mla), under MaxText's names."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from maxtext.configs.fields import Count, Natural, NonNegative, Positive
from maxtext.layers.sizes import Sizes


class LatentKeys(Sizes):
    q_lora_rank: Natural
    kv_lora_rank: Count
    qk_nope_head_dim: Natural
    qk_rope_head_dim: Annotated[Natural, Field(multiple_of=2)]
    v_head_dim: Count
    mscale: NonNegative
    mla_norm_epsilon: Positive | None


@dataclass(frozen=True)
class LatentSpec:
    """Queries and keys have the model's head_dim. All heads share the last `rope_dim` of a key."""

    query_rank: int  # 0: queries come from one projection.
    key_value_rank: int
    rope_dim: int
    value_dim: int
    norm_epsilon: float | None = None


def latent_of(config: LatentKeys, norm_epsilon: float) -> LatentSpec:
    sizes = config.q_lora_rank, config.kv_lora_rank, config.qk_rope_head_dim, config.v_head_dim
    return LatentSpec(*sizes, config.mla_norm_epsilon or norm_epsilon)
