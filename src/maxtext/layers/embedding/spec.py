"""The token embedding, the head, and the input of a layer for multi-token prediction."""

from typing import Any

from maxtext.layers.part import Part
from maxtext.layers.table import Entry, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.model import MTP

LATER_TOKENS = "later_tokens"


class Embedding(Part):
    def weights(self) -> Table:
        model = self.model
        init = matrix_init(model, 1, truncated=False)
        table: dict[str, Entry] = {"embedding": Weight(init, vocab=model.vocab_size, embed=model.emb_dim)}
        if model.embedding_norm:
            table["embedding_norm"] = Norm(model.emb_dim)
        return table

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        """Embeds the token ids x [sequence, token]."""
        from maxtext.layers import ops

        embedded = ops.embed(weights.embedding[...], x, context, self.model.scales.embedding, self.model.dtype)
        return weights.embedding_norm(embedded) if self.model.embedding_norm else embedded


class Head(Part):
    """The final norm and the output matrix. The loss's kernel multiplies by the matrix, a tile of tokens at a time."""

    def weights(self) -> Table:
        model = self.model
        table: dict[str, Entry] = {"final_norm": Norm(model.emb_dim)} if model.final_norm else {}
        if not model.tied:
            table["head"] = Weight(matrix_init(model, model.emb_dim), vocab=model.vocab_size, embed=model.emb_dim)
        return table

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        x = x.astype(self.model.head_dtype)
        return weights.final_norm(x) if self.model.final_norm else x


class MtpInput(Part):
    """What a layer for multi-token prediction (MTP) has besides the parts of the model's last layer."""

    name = MTP

    def weights(self) -> Table:
        width = self.model.emb_dim
        norms = {name: Norm(width) for name in ("embedding_norm", "hidden_norm", "final_norm")}
        return {**norms, "projection": Projection("out_proj", joined=2 * width, embed=width)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        """Joins the previous layer's output with the embedding of the token that the previous layer predicts."""
        import jax.numpy as jnp

        later = weights.embedding_norm(context.shared[LATER_TOKENS])
        return weights.projection(jnp.concatenate([later, weights.hidden_norm(x)], axis=-1), context)

    def maxtext_path(self, weight: str) -> str:
        return f"mtp_block/{weight.replace('.', '/')}"
