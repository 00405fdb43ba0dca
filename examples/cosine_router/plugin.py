"""A router that scores an expert by the angle between a token and the expert's key, as X-MoE does."""

import math

import pydantic

from maxtext import plugins
from maxtext.plugins import Init, Weight


class Options(pydantic.BaseModel):
    cosine_dim: int = pydantic.Field(16, ge=1)
    cosine_temperature: float = pydantic.Field(0.3, gt=0)  # At the start. It is learnt.


@plugins.router("cosine", Options)
class CosineRouter(plugins.Router):
    def weights(self):
        width, dim = self.model.emb_dim, self.options.cosine_dim
        return {
            "down": Weight(plugins.matrix_init(self.model, width), multiplies=True, embed=width, rank=dim),
            "keys": Weight(Init(std=1.0), multiplies=True, rank=dim, choice=self.model.moe.experts),
            "log_temperature": Weight(Init(mean=math.log(self.options.cosine_temperature)), one=1),
        }

    def forward(self, weights, x, context):
        """The logits. The trainer takes the top k, and adds the balancing losses and the metrics."""
        import jax.numpy as jnp  # Here and not at the top, so that `plan` stays quick.

        def unit(vectors, axis):
            return vectors / jnp.sqrt((vectors * vectors).sum(axis, keepdims=True) + 1e-12)

        down, keys, log_temperature = (
            weight[...].astype(jnp.float32) for weight in (weights.down, weights.keys, weights.log_temperature)
        )
        tokens = unit(jnp.matmul(x.astype(jnp.float32), down, precision="highest"), -1)
        return jnp.matmul(tokens, unit(keys, 0), precision="highest") / jnp.exp(log_temperature)
