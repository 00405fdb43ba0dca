"""Makes the random tokens of dataset_type=synthetic."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from maxtext.configs.schema import Data, Split
from maxtext.data.cursors import Cursor
from maxtext.data.streams import PackedSequence


class SyntheticData:
    """One batch of random tokens, which training repeats for ever. The loader reads it as it reads a `Mixture`."""

    shards = 1
    remote = False

    def __init__(self, config: Data, split: Split) -> None:
        self.config, self.split = config, split
        self.identity: dict[str, Any] = {"dataset_type": config.dataset_type}

    def batches(
        self, cursor: Cursor, size: int, own: Sequence[int], all_shards: bool
    ) -> Iterator[tuple[list[PackedSequence], Cursor]]:
        """Yields the sequences at the indices `own` of the batch, with an empty cursor."""
        config, length = self.config, self.config.max_target_length
        random = np.random.default_rng([config.data_shuffle_seed, self.split == "eval"])
        tokens = random.integers(config.vocab_size, size=(size, length + 1), dtype=np.int32)
        segment = -(-length // config.max_segments_per_seq) if config.packed else length
        starts = range(0, length, segment)
        batch = [PackedSequence(0, [tokens[index, at : at + segment + 1] for at in starts], {}) for index in own]
        for _ in itertools.count() if self.split == "train" else range(max(config.eval_steps, 1)):
            yield batch, {}
