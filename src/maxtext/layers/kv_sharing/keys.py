"""The keys of cross-layer KV sharing, under MaxText's names."""

from collections.abc import Iterator

from maxtext.configs.fields import Natural, Needs
from maxtext.layers.attention.keys import AttentionKeys


class KvSharingKeys(AttentionKeys):
    num_kv_shared_layers: Natural
    use_double_wide_mlp: bool

    @property
    def first_reusing_layer(self) -> int:
        return self.num_decoder_layers - self.num_kv_shared_layers

    def kv_source(self, number: int) -> int:
        """Returns the last layer with keys of its own that has the same letter as layer `number`, or -1."""
        return self.layer_letters.rfind(self.layer_letters[number], 0, max(self.first_reusing_layer, 0))

    def problems(self) -> Iterator[str]:
        if not (count := self.num_kv_shared_layers):
            return
        reusing = range(max(self.first_reusing_layer, 0), self.num_decoder_layers)
        if self.is_latent or any(self.layer_letters[number] not in "GL" for number in reusing):
            yield f"num_kv_shared_layers={count} needs a G or an L for each of those layers, and no attention_type=mla."
        elif any(self.kv_source(number) < 0 for number in reusing):
            yield f"num_kv_shared_layers={count} leaves a G or an L layer no earlier one of its kind. Lower it."
        elif any(self.has_rope(number) != self.has_rope(self.kv_source(number)) for number in reusing):
            yield f"num_kv_shared_layers={count} has a layer with RoPE share keys with one without. Change nope_layers."
        if getattr(self, "use_qk_clip", False):
            yield "use_qk_clip=true would scale keys that the layers of num_kv_shared_layers reuse. Turn one off."
        if self.use_double_wide_mlp and set(getattr(self, "feed_forward_kinds", ())) != {"mlp"}:
            yield "use_double_wide_mlp=true needs the plain MLP in every layer, and so no experts. Turn it off."

    def needs(self) -> Needs:
        yield "num_kv_shared_layers", self.num_kv_shared_layers > 0, "use_double_wide_mlp"
