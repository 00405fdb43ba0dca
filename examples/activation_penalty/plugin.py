"""A feed-forward block with a loss and a metric: an L1 penalty that makes a ReLU MLP's hidden units sparse."""

import pydantic

from maxtext import plugins
from maxtext.plugins import Loss, Max, Mean, Output, Projection


class Options(pydantic.BaseModel):
    penalty_weight: float = pydantic.Field(0.01, ge=0)


@plugins.feed_forward("penalized", Options)
class PenalizedMlp(plugins.FeedForward):
    def weights(self):
        width, hidden = self.model.emb_dim, self.model.mlp_dim
        return {
            "up": Projection("mlpwi_1", embed=width, mlp=hidden),
            "down": Projection("mlpwo", mlp=hidden, embed=width),
        }

    def forward(self, weights, x, context):
        import jax  # Here and not at the top, so that `plan` stays quick.

        hidden = jax.nn.relu(weights.up(x, context))
        exact = hidden.astype("float32")
        # Each of these has a value for each token. The trainer leaves out padding, and reduces over the whole step.
        return Output(
            weights.down(hidden, context),
            losses={"activation_penalty": Loss(exact.mean(axis=-1), self.options.penalty_weight)},
            metrics={"active_fraction": Mean((exact > 0).mean(axis=-1)), "max_activation": Max(exact.max(axis=-1))},
        )

    def cache(self, length):
        return {}  # Each token is treated alone, so generation has nothing to remember.
