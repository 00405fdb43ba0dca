"""Divides the reading of documents between hosts. Each data shard fills its own run of every batch's sequences.

The number of shards, `document_streams`, follows from the batch and the data, so any number of hosts gets the same
batches.
"""

import statistics
import zlib
from collections.abc import Callable, Collection, Mapping

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Data
from maxtext.data.mixing.data_source import DataSources, size_in_characters
from maxtext.data.streams import PackedSequence

# Returns a shard's next sequence, given the mixture's phase and a position among all sequences of the run.
Take = Callable[[int, int], PackedSequence | None]
# The limits of document_streams=auto.
MOST_SHARDS = 64
SMALL_CHARACTERS = 2**20  # Less text than this gains nothing from shards.
FEWEST_SEQUENCES, FEWEST_DOCUMENTS = 64, 16  # A shard with less would be mostly padding.
SAMPLED_DOCUMENTS = 32


def count(config: Data, sources: DataSources, batch: int) -> int:
    """Returns the number of shards for document_streams=auto. `batch` divides the size of every batch of the run."""
    documents = min(map(len, sources))
    if batch == 1 or documents < 2 * FEWEST_DOCUMENTS or config.packing_window == "fixed":
        return 1
    characters = 0.0
    for source in sources:
        lengths = [size_in_characters(item) for _, item in source.sample(SAMPLED_DOCUMENTS, SMALL_CHARACTERS)]
        characters += len(source) * statistics.fmean(lengths or [0])
    if characters < SMALL_CHARACTERS:
        return 1
    sequences = characters / 4 / config.max_target_length
    most = min(MOST_SHARDS, documents / FEWEST_DOCUMENTS, sequences / FEWEST_SEQUENCES)
    return max(number for number in divisors(batch) if number <= max(most, 1))


def needed(own: Collection[int], size: int, shards: int) -> list[int]:
    """Returns the shards that fill the sequences at the indices `own` of a batch of `size`."""
    if size % shards or shards == 1:
        return [*range(shards)]
    return sorted({index // (size // shards) for index in own})


def partition(
    takes: Mapping[int, Take], shards: int, size: int, phase: int, before: int, turn: int, must_be_full: bool
) -> tuple[dict[int, list[PackedSequence]], int]:
    """Returns the sequences of one batch by shard, and the next `turn`. Earlier batches had `before` sequences.

    Sequences that are left over, or that a shard lacks as it has run out, come from the others in turn. That needs all
    shards. If the batch `must_be_full`, the first shard that runs out ends the data, and there are no sequences.
    """
    each = size // shards
    taken: dict[int, list[PackedSequence]] = {shard: [] for shard in takes}
    shift = zlib.crc32(b"%d" % before)  # So that a shard does not meet the same part of a schedule at every step.
    for shard, take in takes.items():
        for index in range(shard * each, (shard + 1) * each):
            if sequence := take(phase, before + (index + shift) % size):
                taken[shard].append(sequence)
            elif must_be_full:
                return {}, turn
            else:
                break
    missing, exhausted = size - sum(map(len, taken.values())), 0
    while len(takes) == shards and missing and exhausted < shards:
        if sequence := takes[turn](phase, before + size - missing):
            taken[turn].append(sequence)
            missing, exhausted = missing - 1, 0
        elif must_be_full:
            return {}, turn
        else:
            exhausted += 1
        turn = (turn + 1) % shards
    return taken, turn


def by_index(taken: Mapping[int, list[PackedSequence]], shards: int, size: int) -> dict[int, PackedSequence]:
    """Returns the sequences of `partition` by their index in the batch, or none if the data has ended for this host."""
    if len(taken) == shards:
        return dict(enumerate(sequence for sequences in taken.values() for sequence in sequences))
    each = size // shards
    if any(len(sequences) < each for sequences in taken.values()):  # Only all shards together can fill the gap.
        return {}
    return {shard * each + index: sequence for shard in taken for index, sequence in enumerate(taken[shard])}
