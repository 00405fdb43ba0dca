"""OLMo-core's filter for rows that are dominated by a repeated n-gram. Such a row stays, but loses its targets."""

from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.batch import Batch


def is_repetitive(tokens: np.ndarray, shortest: int, longest: int, count: int) -> bool:
    """Whether some stretch repeats `count` times, with a period from `shortest` to `longest`."""
    for period in range(shortest, min(longest, len(tokens) // 3) + 1):
        differs, needed = tokens[period:] != tokens[:-period], (count - 1) * period
        if len(differs) - np.count_nonzero(differs) >= needed:
            breaks = np.flatnonzero(np.concatenate([[True], differs, [True]]))
            if np.diff(breaks).max() > needed:
                return True
    return False


def filtered(batch: Batch, config: Data, whole: bool = True) -> Batch:
    """Some of a batch's rows cannot know their `rank_weights`, which the step then finds."""
    limits = config.olmo_ngram_min_period, config.olmo_ngram_max_period, config.olmo_ngram_max_count
    masked = batch.padding_mask[:, 0] & _suspects(batch.inputs, *limits)
    masked[masked] = [is_repetitive(row, *limits) for row in batch.inputs[masked]]
    batch = batch._replace(loss_mask=batch.loss_mask & ~masked[:, None])
    if config.loss_divisor == "targets":
        return batch._replace(share=np.where(masked, 0, batch.share))
    if config.num_experts > 1:  # OLMo-core's MoE trainer divides as if no row were masked.
        return batch
    share = batch.share + masked  # Its dense trainer counts all positions of a masked row.
    return batch._replace(share=share, weight=rank_weights(share, config) if whole else batch.weight)


def weighs_ranks(config: Data) -> bool:
    dense = config.filtered and config.loss_divisor == "olmo_core" and config.num_experts == 1
    return dense and config.olmo_data_parallel_ranks > 1


def rank_weights(share: Any, config: Data) -> Any:
    """OLMo-core's dense trainer takes the mean of each rank's own ratio. `share` is a NumPy or JAX array."""
    ranks = share.reshape(-1, config.olmo_data_parallel_ranks)
    weights = share.sum() / (ranks.shape[1] * ranks.sum(0).clip(1))
    return (weights + 0 * ranks).reshape(share.shape).astype(np.float32)


def _suspects(rows: np.ndarray, shortest: int, longest: int, count: int) -> np.ndarray:
    """A quick test that no repetitive row passes: its stretch covers four evenly spaced places in succession."""
    found = np.zeros(len(rows), bool)
    for period in range(shortest, min(longest, rows.shape[1] // 3) + 1):
        if not (stride := (count - 1) * period // 4):
            return ~np.zeros_like(found)
        same = rows[:, period::stride] == rows[:, :-period:stride]
        pairs = same[:, 1:] & same[:, :-1]
        found |= (pairs[:, 2:] & pairs[:, :-2]).any(1)
    return found
