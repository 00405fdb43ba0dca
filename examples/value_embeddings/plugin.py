"""A mixer: the built-in attention, whose values are blended with a table that each token looks up. Its letter is V."""

from maxtext import plugins
from maxtext.plugins import Init, Weight


@plugins.mixer("V")
class ValueEmbeddings(plugins.Attention):
    cache = plugins.Attention.cache  # The lookup reads no other token, so attention's cache is all that is needed.

    def weights(self):
        model = self.sized
        return {
            **super().weights(),
            # These names shard the table as the token embedding is sharded.
            "table": Weight(Init(std=1.0), vocab=model.vocab_size, embed=model.kv_heads * model.value_dim),
            "blend": Weight(Init(mean=0.5), choice=2),
        }

    def forward(self, weights, x, context):
        from maxtext.layers import ops  # Here and not at the top, so that `plan` stays quick.

        heads = self.project(weights, x, context)
        looked_up = ops.embed(weights.table[...], context.tokens, context).reshape(heads.value.shape)
        value = weights.blend[0] * heads.value + weights.blend[1] * looked_up
        return self.attend(weights, heads._replace(value=value.astype(x.dtype)), context)
