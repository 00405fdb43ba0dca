"""A mixer with a cache: the gated convolution of arXiv 1612.08083, in its depthwise form. Its letter is C."""

import pydantic

from maxtext import plugins
from maxtext.plugins import Buffer, Projection, Weight


class Options(pydantic.BaseModel):
    kernel_width: int = pydantic.Field(4, ge=1, le=64)


@plugins.mixer("C", Options)
class GatedConvolution(plugins.Mixer):
    def weights(self):
        width, taps = self.model.emb_dim, self.options.kernel_width
        convolution = Weight(plugins.matrix_init(self.model, taps), multiplies=True, tap=taps, channel=width)
        return {
            "value": Projection("value_proj", embed=width, heads=width),
            "gate": Projection("key_proj", embed=width, heads=width),
            "value_taps": convolution,
            "gate_taps": convolution,
            "out": Projection("out_proj", heads=width, embed=width),
        }

    def forward(self, weights, x, context):
        import jax  # Here and not at the top, so that `plan` stays quick.

        from maxtext.layers import ops

        def convolved(name, projected, taps):
            # `delayed` stops at the start of a packed document, and in generation reads and updates the cache.
            delayed = ops.delayed(projected, self.options.kernel_width - 1, context, name)
            return sum(taps[back] * earlier for back, earlier in enumerate(delayed))

        value = convolved("value", weights.value(x, context), weights.value_taps[...])
        gate = convolved("gate", weights.gate(x, context), weights.gate_taps[...])
        return weights.out((value * jax.nn.sigmoid(gate)).astype(x.dtype), context)

    def cache(self, length):
        latest = Buffer(self.options.kernel_width - 1, self.model.emb_dim)
        return {"value": latest, "gate": latest}
