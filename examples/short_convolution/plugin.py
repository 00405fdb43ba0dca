"""A token mixer: a short causal convolution between two gates, as in Liquid's LFM2. Its letter is C."""

import pydantic

from maxtext import plugins
from maxtext.plugins import Projection, Weight


class Options(pydantic.BaseModel):
    conv_taps: int = pydantic.Field(3, ge=1, le=16)


@plugins.mixer("C", Options)
class ShortConvolution(plugins.Mixer):
    def weights(self):
        width, taps = self.model.emb_dim, self.options.conv_taps
        return {
            # A side named embed is split by FSDP, and one named heads by tensor parallelism.
            "value": Projection("value_proj", embed=width, heads=width),
            "gate_in": Projection("key_proj", embed=width, heads=width),
            "gate_out": Projection("query_proj", embed=width, heads=width),
            "taps": Weight(plugins.matrix_init(self.model, taps), multiplies=True, tap=taps, channel=width),
            "out": Projection("out_proj", heads=width, embed=width),
        }

    def forward(self, weights, x, context):
        import jax.numpy as jnp  # Here and not at the top, so that `plan` stays quick.

        gated = (weights.gate_in(x, context) * weights.value(x, context)).astype(jnp.float32)
        mixed = 0
        for back in range(self.options.conv_taps):
            earlier = jnp.pad(gated, ((0, 0), (back, 0), (0, 0)))[:, : x.shape[1]]
            # Positions start at 0 in each packed document, so this keeps documents apart.
            mixed += jnp.where(context.positions[:, :, None] >= back, earlier, 0) * weights.taps[back]
        return weights.out(weights.gate_out(x, context) * mixed.astype(x.dtype), context)
