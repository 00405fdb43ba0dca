"""Compressed attention as a part: its weights, cache and costs."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model, Speed
from maxtext.errors import InputError
from maxtext.layers.attention.spec import mean_seen
from maxtext.layers.compressed_attention.keys import CompressedSpec, IndexerSpec, compressed_of
from maxtext.layers.indexer.spec import in_warm_up, indexer_weights, with_indexer_remark
from maxtext.layers.part import Buffer, Mixer, Splits
from maxtext.layers.table import Init, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import Sublayer
from maxtext.specs.remat import ROUTES


class CompressedAttention(Mixer):
    """Multi-query attention over a sliding window and compressed entries, whose keys are also its values.

    A layer has no entries, or sees all those of its document, or sees those that an indexer chooses. Each of the three
    kinds has its own stack.
    """

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.is_compressed

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        settings = compressed_of(config, number)
        return replace(sublayer, settings=settings, stack=settings.kind)

    @property
    def layer(self) -> CompressedSpec:
        return self.settings

    def weights(self) -> Table:
        model, layer = self.model, self.layer
        width, queries, ranks = model.emb_dim, model.query_heads * model.head_dim, layer.out_groups * layer.out_rank
        group = queries // layer.out_groups
        table: dict[str, Any] = {
            "query_down": Projection("query_proj", embed=width, rank=layer.query_rank),
            "query_rank_norm": Norm(layer.query_rank),
            "query_up": Projection("query_proj", rank=layer.query_rank, heads=queries),
            "key_value": Projection("key_proj", embed=width, head=model.head_dim),
            "key_value_norm": Norm(model.head_dim),
            # The groups' matrices lie side by side.
            "out_groups_kernel": Weight(matrix_init(model, group, False), multiplies=True, embed=group, heads=ranks),
            "out": Projection("out_proj", heads=ranks, embed=width),
        }
        if model.attention_options.sinks:
            table["sinks"] = Weight(Init(), head=model.query_heads)
        if layer.ratio:
            table["compressor"] = self._compressor(model.head_dim)
        if layer.indexer:
            table["indexer"] = self._indexer(layer.indexer)
        return table

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.compressed_attention import forward

        return forward.forward(self, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer]:
        """Holds the window, and each compressor's entries with the tokens that later entries can still need."""
        layer = self.layer
        buffers = {"window": Buffer(layer.window - 1, self.model.head_dim)}
        dims = {"compressor": layer.ratio and self.model.head_dim, "indexer": layer.indexer and layer.indexer.dim}
        for name, dim in dims.items():
            if dim:
                buffers[f"{name}_entries"] = Buffer(max(length // layer.ratio, 1), dim)
                buffers[f"{name}_tail"] = Buffer(2 * layer.ratio - 1, 2 * self._projected_width(dim))
        return buffers

    def ropes(self) -> Iterable[Hashable]:
        return [self.layer.rope]

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        if tuning.context and request.config.context_parallel_strategy == "ulysses":
            raise InputError(
                "context_parallel_strategy=ulysses cannot split the one key head of attention_type=compressed. "
                "Use auto or all_gather."
            )
        tuning = replace(tuning, context=tuning.context and "all_gather").with_kernel("attention", "compressed")
        if tuning.quantization.name:
            tuning = tuning.with_remark("the first matmul of the grouped output projection is not quantized")
        return with_indexer_remark(tuning, self.model) if self.layer.indexer else tuning

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.compressed_attention import check

        yield check.attention_trial(job, self.layer)

    def flops(self, length: int) -> float:
        """Counts attention on what a query sees and the indexer's scores, as if the sequence were one document."""
        layer, loss = self.layer, self.model.indexer_loss
        count = length // layer.ratio if layer.ratio else 0
        chooses = layer.indexer and not in_warm_up(self.model)
        seen = mean_seen(min(layer.indexer.top_k, count) if layer.indexer and chooses else count, count)
        flops = 12 * self.model.query_heads * self.model.head_dim * (mean_seen(layer.window, length) + seen)
        if layer.indexer:
            scored = (count / 2 if chooses else 0) + (3 * seen if loss else 0)
            flops += 2 * layer.indexer.heads * layer.indexer.dim * scored
        return flops

    def widths(self) -> dict[str, float]:
        return super().widths() | {"context": self.model.query_heads * self.model.head_dim}

    def kept_widths(self) -> dict[str, float]:
        """Adds the indexer's choice, and the target of its loss."""
        widths, top_k = self.widths(), self.layer.indexer.top_k if self.layer.indexer else 0
        return widths | {ROUTES: 2 * top_k, "context": widths["context"] + 2 * top_k * bool(self.model.indexer_loss)}

    def scratch_bytes(self) -> float:
        """Counts the queries and the outputs after RoPE, with their gradients, and the queries' norm in float32."""
        return 12 * self.model.query_heads * self.model.head_dim

    def named_splits(self, config: Speed) -> Splits:
        sizes = {"base_num_query_heads": self.model.query_heads}
        return {TENSOR: sizes | ({"o_groups": self.layer.out_groups} if self.splits_by_hand(config) else {})}

    def maxtext_path(self, weight: str) -> str:
        return f"self_attention/{weight.replace('.', '/').replace('_kernel', '/kernel')}"

    def _projected_width(self, dim: int) -> int:
        """Returns the channels that a compressor gives each token. With overlap, half are for the next entry."""
        return 2 * dim if self.layer.indexer else dim

    def _compressor(self, dim: int) -> Table:
        width, channels = self.model.emb_dim, self._projected_width(dim)
        return {
            "key_value": Projection("value_proj", embed=width, head=channels),
            "gate": Projection("value_proj", embed=width, head=channels),
            "position_bias": Weight(Init(), tap=self.layer.ratio, channel=channels),
            "norm": Norm(dim),
        }

    def _indexer(self, indexer: IndexerSpec) -> Table:
        table: Table = {
            "compressor": self._compressor(indexer.dim),
            "query": Projection("query_proj", rank=self.layer.query_rank, heads=indexer.heads * indexer.dim),
            "head_weights": Projection("query_proj", embed=self.model.emb_dim, head=indexer.heads),
        }
        return indexer_weights(self.model, table)
