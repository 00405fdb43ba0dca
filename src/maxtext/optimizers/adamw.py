"""Builds AdamW as PyTorch and MaxText compute it: the decay is decoupled, and multiplied by the learning rate."""

from collections.abc import Callable
from typing import Any

import optax

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer


def build(config: Optimization, schedule: optax.Schedule, decayed: Callable[[Any], Any]) -> Optimizer:
    return Optimizer(
        optax.adamw(
            schedule,
            b1=config.adam_b1,
            b2=config.adam_b2,
            eps=config.adam_eps,
            eps_root=config.adam_eps_root,
            mu_dtype=config.mu_dtype or None,
            weight_decay=config.adam_weight_decay,
            mask=decayed,
        )
    )
