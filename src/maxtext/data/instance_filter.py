"""OLMo-core's filter for rows that are dominated by a repeated n-gram. Such a row stays, but loses its targets."""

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


def filtered(batch: Batch, config: Data) -> Batch:
    limits = config.olmo_ngram_min_period, config.olmo_ngram_max_period, config.olmo_ngram_max_count
    masked = batch.real[:, 0] & np.array([is_repetitive(row, *limits) for row in batch.inputs])
    batch = batch._replace(counted=batch.counted & ~masked[:, None])
    if config.loss_divisor == "targets":
        return batch._replace(share=np.where(masked, 0, batch.share))
    if config.num_experts > 1:  # OLMo-core's MoE trainer divides as if no row were masked.
        return batch
    # Its dense trainer counts all positions of a masked row, and takes the mean of each rank's own ratio.
    share, ranks = batch.share + masked, config.olmo_data_parallel_ranks
    of_rank = np.maximum(share.reshape(-1, ranks).sum(0), 1)
    return batch._replace(share=share, weight=np.resize(share.sum() / (ranks * of_rank), len(share)).astype(np.float32))
