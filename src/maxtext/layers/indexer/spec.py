"""The costs of attention with an indexer, and what follows from whether that indexer is trained."""

from maxtext.layers.attention.spec import Attention, mean_seen
from maxtext.layers.indexer.keys import IndexedSpec
from maxtext.layers.table import Table, entries
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.model import ModelSpec


class IndexedAttention(Attention):
    """The base of the kinds of attention whose settings are an `IndexedSpec`."""

    switches_settings = takes_branches = False

    @property
    def sparse(self) -> IndexedSpec:
        return self.settings

    def is_dense(self, length: int) -> bool:
        """Returns whether training attends to every earlier token in sequences of this length."""
        return length <= self.sparse.most_seen or in_warm_up(self.model)

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        return with_indexer_remark(super().tuned(tuning, request), self.model)

    def flops(self, length: int) -> float:
        """Counts attention on the chosen tokens and the indexer's scores, as if the sequence were one document."""
        layer = self.sparse
        per_token = 2 * layer.indexer_heads * layer.indexer_dim / layer.block_size
        choosing = length / 2 if layer.has_indexer and not self.is_dense(length) else 0
        learning = 3 * mean_seen(self._scores(length)[1], length) if self.model.indexer_loss else 0
        return super().flops(length) + per_token * (choosing + learning)

    def flops_as_olmo_core(self, length: int) -> tuple[float, float]:
        gains, attention = super().flops_as_olmo_core(length)
        return gains, attention + self.flops(length) - super().flops(length)

    def _scores(self, length: int) -> tuple[int, int]:
        return super()._scores(length)[0], length if self.is_dense(length) else self.sparse.most_seen


def in_warm_up(model: ModelSpec) -> bool:
    """Returns whether the indexers learn from dense attention, so that training does not use their choice."""
    return model.indexer_loss is not None and not model.indexer_loss.sparse


def indexer_weights(model: ModelSpec, table: Table) -> Table:
    """Returns an indexer's table, marked as not trained if the indexer has no loss, so that it does not decay."""
    for _, entry in entries(table):
        entry.trained = model.indexer_loss is not None
    return table


def with_indexer_remark(tuning: Tuning, model: ModelSpec) -> Tuning:
    """Returns `tuning` with a remark if the indexers are not trained, or are in their warm-up."""
    if not model.indexer_loss:
        return tuning.with_remark(
            "the indexer is not trained. To train it, set indexer_loss_scaling_factor=1 indexer_sparse_training=true"
        )
    if in_warm_up(model):
        return tuning.with_remark(
            "indexer_sparse_training=false is the indexer's warm-up, in which attention is dense. The other "
            "weights train too, unless trainable_parameters_mask=[indexer] freezes them"
        )
    return tuning
