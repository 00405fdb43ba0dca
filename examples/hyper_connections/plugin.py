"""A residual scheme: dynamic hyper-connections (arXiv 2409.19606), with several streams that each token remixes."""

import pydantic

from maxtext import plugins
from maxtext.plugins import Init, Norm, Weight


class Options(pydantic.BaseModel):
    expansion_rate: int = pydantic.Field(4, ge=1, le=16)


@plugins.residual("hyper_connections", Options)
class HyperConnections(plugins.Residual):
    def weights(self):
        streams, width = self.options.expansion_rate, self.model.emb_dim
        # Each stream has a column for what the sublayer reads, one for what it writes, and one for each stream.
        return {
            "norm": Norm(width),
            "static": Weight(Init(), stream=streams, choice=2 + streams),
            "dynamic": Weight(Init(), multiplies=True, channel=width, choice=2 + streams),
            "gain": Weight(Init(mean=0.01), choice=2 + streams),
        }

    def start(self, weights, x, context):
        return x[:, :, None].repeat(self.options.expansion_rate, axis=2)  # [sequence, token, stream, emb]

    def forward(self, weights, stream, branch, context):
        import jax.numpy as jnp  # Here and not at the top, so that `plan` stays quick.

        count = self.options.expansion_rate
        learned = weights.static[...] + weights.gain[...] * jnp.tanh(weights.norm(stream) @ weights.dynamic[...])
        # At first, the sublayers read the streams in turn and write to all, which is a plain residual connection.
        turn = 2 * context.number + (self.sublayer.role == "feed_forward")
        read = learned[..., 0] + (jnp.arange(count) == turn % count)
        write = learned[..., 1] + 1
        mix = learned[..., 2:] + jnp.eye(count)
        output = branch(jnp.einsum("bts,btse->bte", read, stream))
        return jnp.einsum("btsr,btse->btre", mix, stream) + write[..., None] * output[:, :, None]

    def finish(self, weights, stream, context):
        return stream.sum(axis=2)

    def cache(self, length):
        return {}  # Each token is treated alone, so generation has nothing to remember.

    def stream_width(self):
        return self.options.expansion_rate * self.model.emb_dim

    def flops(self, length):
        count, width = self.options.expansion_rate, self.model.emb_dim
        return 6 * width * (2 + count) * (2 * count - 1)  # The mixing, and `dynamic` on the further streams.
