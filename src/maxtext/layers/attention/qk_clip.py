"""Kimi K2's QK-clip: after a step, a head whose max logit passed the threshold is scaled back to it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.layers.attention.spec import Attention
from maxtext.layers.stacks import stacks
from maxtext.layers.statistics import StepTotals, TokenMax


class MaxLogits(TokenMax):
    """Reduces the max attention logit of each [sequence, head]."""

    per_token = False

    def new_weights(
        self, rows: Array, layers: Sequence[int], step: StepTotals, old: Any, new: Any, skipped: Any
    ) -> dict[str, Array]:
        threshold, changed = step.config.qk_clip_threshold, {}
        factors = threshold / jnp.maximum(jnp.where(skipped, 0, rows.max(1)), threshold)  # [layer, head]
        for stack, part in stacks(step.model).items():
            if not isinstance(part, Attention):
                continue
            own = factors[np.array([layers.index(number) for number in step.model.owners[stack]])]
            for weight, powers in part.clip_powers().items():
                name = f"layers.{stack}.{weight}"
                columns = (own[:, :, None] ** np.array(powers, np.float32)).reshape(len(own), -1)
                columns = columns[:, None] if weight.endswith("kernel") else columns
                changed[name] = (new[name] * columns).astype(new[name].dtype)
        return changed
