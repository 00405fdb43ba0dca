"""N-gram embeddings as a part: their weights, cache and costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model
from maxtext.errors import InputError
from maxtext.layers.ngram.keys import NgramSpec, ngram_of
from maxtext.layers.part import Buffer, Part
from maxtext.layers.table import Init, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.model import Sublayer

FLOAT32_COPIES = 6  # Of the streams, in the backward pass.


class Ngram(Part):
    """Looks up the n-grams that end at each token, and adds them to the residual streams before the layer's mixer."""

    position, is_branch = 0, False

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return number in config.ngram_layers

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        """Gives each layer a stack of its own, as their tables differ in size."""
        return replace(sublayer, settings=ngram_of(config, number), stack=f"{cls.name}_{number}")

    @property
    def ngram(self) -> NgramSpec:
        return self.settings

    @property
    def streams(self) -> int:
        if self.model.gated_residual:
            return self.model.gated_residual.streams
        if (scheme := self.model.residual.kind.name) != "plain":
            raise InputError(f"use_ple_layer=true needs a plain residual or hc_count, and not {scheme}. Turn one off.")
        return 1

    def weights(self) -> Table:
        model, ngram, width = self.model, self.ngram, self.streams * self.model.emb_dim
        init, columns = matrix_init(model, 1, truncated=False), ngram.width // len(ngram.head_rows)
        return {
            "table": Weight(init, table_row=ngram.rows, table_column=columns),
            "key": Projection("key_proj", ngram=ngram.width, embed=width),
            "value": Projection("value_proj", ngram=ngram.width, embed=model.emb_dim),
            **{name: Norm(width) for name in ("query_norm", "key_norm", "conv_norm")},
            "conv": Weight(Init(), channel=width, one=1, tap=ngram.taps),
        }

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.ngram.forward import add_ngrams

        return add_ngrams(self.ngram, weights, x, self.streams, context)

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {
            "tokens": Buffer(self.ngram.longest - 1, dtype="int32"),
            "conv": Buffer(self.ngram.reach, self.streams * self.model.emb_dim),
        }

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        """Turns off what would gather the table: gradients for each data replica, and stages that branch."""
        assert self.sublayer
        tuning, plan = replace(tuning, sums_replicas_once=False), tuning.pipeline
        if not plan or (number := self.model.owners[self.sublayer.stack][0]) < plan.first_layer:
            return tuning
        return replace(tuning, pipeline=replace(plan, branches=False)).with_remark(
            f"each stage of the pipeline holds a copy of the n-gram table of layer {number}. "
            f"With pipeline_parallel_layers of at most {len(self.model.layers) - number - 1}, they share one"
        )

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.ngram import check

        yield check.lookup_trial(job)

    def scratch_bytes(self) -> float:
        return FLOAT32_COPIES * 4 * self.streams * self.model.emb_dim
