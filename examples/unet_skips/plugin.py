"""A residual scheme: as in a U-Net, each layer of the second half also reads the output of its mirror in the first."""

from maxtext import plugins
from maxtext.plugins import Init, Weight


@plugins.residual("unet_skips")
class UnetSkips(plugins.Residual):
    @property
    def half(self):
        return len(self.model.layers) // 2

    def weights(self):
        return {"gain": Weight(Init(mean=1.0), one=1)}  # It has an effect only before the mixers of the second half.

    def start(self, weights, x, context):
        import jax.numpy as jnp  # Here and not at the top, so that `plan` stays quick.

        # The stream has the same shape in every layer, so that layers can be scanned.
        return {"x": x, "skips": jnp.zeros((*x.shape[:2], self.half, x.shape[2]), x.dtype)}

    def forward(self, weights, stream, branch, context):
        import jax.numpy as jnp

        x, skips = stream["x"], stream["skips"]
        slots = jnp.arange(self.half)[:, None]
        if self.sublayer.role == "mixer":
            mirror = len(self.model.layers) - 1 - context.number
            x = x + weights.gain[...] * jnp.where(slots == mirror, skips, 0).sum(axis=2)
        x = x + branch(x)
        return {"x": x, "skips": jnp.where(slots == context.number, x[:, :, None], skips)}

    def finish(self, weights, stream, context):
        return stream["x"]

    def cache(self, length):
        return {}  # Each token is treated alone, so generation has nothing to remember.

    def stream_width(self):
        return (1 + self.half) * self.model.emb_dim
