"""The keys of per-layer embeddings, under MaxText's names."""

from collections.abc import Iterator

from maxtext.configs.fields import Count, Natural, Needs
from maxtext.layers.sizes import Sizes


class PerLayerEmbeddingKeys(Sizes):
    hidden_size_per_layer_input: Natural
    vocab_size_per_layer_input: Natural
    vocab_size: Count

    def problems(self) -> Iterator[str]:
        if not self.hidden_size_per_layer_input:
            return
        if 0 < self.vocab_size_per_layer_input < self.vocab_size:
            yield f"vocab_size_per_layer_input must be at least vocab_size={self.vocab_size}, or 0 for the same."
        if getattr(self, "mtp_num_layers", 0):
            yield "hidden_size_per_layer_input has no embeddings for the layers of mtp_num_layers. Set one to 0."

    def needs(self) -> Needs:
        yield "hidden_size_per_layer_input", self.hidden_size_per_layer_input > 0, "vocab_size_per_layer_input"
