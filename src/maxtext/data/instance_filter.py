"""Implements OLMo-core's filter for sequences that a repeated n-gram dominates. They stay, but lose their targets."""

from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.batch import Batch


def is_repetitive(tokens: np.ndarray, shortest: int, longest: int, count: int) -> bool:
    """Returns whether some span repeats `count` times, with a period from `shortest` to `longest`."""
    for period in range(shortest, min(longest, len(tokens) // 3) + 1):
        differs, needed = tokens[period:] != tokens[:-period], (count - 1) * period
        if len(differs) - np.count_nonzero(differs) >= needed:
            breaks = np.flatnonzero(np.concatenate([[True], differs, [True]]))
            if np.diff(breaks).max() > needed:
                return True
    return False


def filtered(batch: Batch, config: Data, whole: bool) -> Batch:
    """Masks the loss of a batch's repetitive sequences.

    If the batch is not `whole`, its `rank_weights` cannot be known here, and the step computes them.
    """
    limits = config.olmo_ngram_min_period, config.olmo_ngram_max_period, config.olmo_ngram_max_count
    masked = batch.padding_mask[:, 0] & _suspects(batch.inputs, *limits)
    masked[masked] = [is_repetitive(sequence, *limits) for sequence in batch.inputs[masked]]
    batch = batch._replace(loss_mask=batch.loss_mask & ~masked[:, None])
    if config.loss_divisor == "targets":
        return batch._replace(share=np.where(masked, 0, batch.share))
    if config.num_experts > 1:  # OLMo-core's MoE trainer divides as if no sequence were masked.
        return batch
    share = batch.share + masked  # Its dense trainer counts all positions of a masked sequence.
    return batch._replace(share=share, weight=rank_weights(share, config) if whole else batch.weight)


def weighs_ranks(config: Data) -> bool:
    """Returns whether sequences need `rank_weights`, to match OLMo-core's dense trainer on several ranks."""
    dense = config.filtered and config.loss_divisor == "olmo_core" and config.num_experts == 1
    return dense and config.olmo_data_parallel_ranks > 1


def rank_weights(share: Any, config: Data) -> Any:
    """Returns the weights under which the loss is the mean of each rank's own ratio, as in OLMo-core's dense trainer.

    `share` is a NumPy or JAX array.
    """
    ranks = share.reshape(-1, config.olmo_data_parallel_ranks)
    weights = share.sum() / (ranks.shape[1] * ranks.sum(0).clip(1))
    return (weights + 0 * ranks).reshape(share.shape).astype(np.float32)


def _suspects(sequences: np.ndarray, shortest: int, longest: int, count: int) -> np.ndarray:
    """Returns a mask that includes every repetitive sequence, and is quick to compute.

    A repeated span must cover four evenly spaced positions in succession.
    """
    found = np.zeros(len(sequences), bool)
    for period in range(shortest, min(longest, sequences.shape[1] // 3) + 1):
        if not (stride := (count - 1) * period // 4):
            return np.ones_like(found)
        same = sequences[:, period::stride] == sequences[:, :-period:stride]
        pairs = same[:, 1:] & same[:, :-1]
        found |= (pairs[:, 2:] & pairs[:, :-2]).any(1)
    return found
