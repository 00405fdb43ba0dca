"""Builds plain gradient descent, without momentum or decay."""

from collections.abc import Callable
from typing import Any

import optax

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer


def build(config: Optimization, schedule: optax.Schedule, decayed: Callable[[Any], Any]) -> Optimizer:
    return Optimizer(optax.sgd(schedule))
