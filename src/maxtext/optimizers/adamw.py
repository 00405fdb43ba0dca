"""Builds AdamW as PyTorch and MaxText compute it: the decay is decoupled, and multiplied by the learning rate."""

from collections.abc import Callable
from typing import Any

import optax

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer
from maxtext.optimizers.weight_decay import weight_decay


def build(config: Optimization, schedule: optax.Schedule, decayed: Callable[[Any], Any]) -> Optimizer:
    moments = config.adam_b1, config.adam_b2, config.adam_eps, config.adam_eps_root
    return Optimizer(
        optax.chain(
            optax.scale_by_adam(*moments, mu_dtype=config.mu_dtype or None),
            weight_decay(config.adam_weight_decay, decayed, config.cautious_weight_decay),
            optax.scale_by_learning_rate(schedule),
        )
    )
