"""Builds Pax's Adam. It corrects the bias inside its moments, which gives AdamW's updates. It has no `mu_dtype`."""

from collections.abc import Callable
from typing import Any

import optax

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer, adamw


def build(config: Optimization, schedule: optax.Schedule, decayed: Callable[[Any], Any]) -> Optimizer:
    return adamw.build(config.updated({"mu_dtype": ""}), schedule, decayed)
