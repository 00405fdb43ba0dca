"""Divides the reading of documents between hosts. Each lane fills its own run of every batch's rows.

The number of lanes follows from the batch and the data, so any number of hosts gets the same batches.
"""

import itertools
import statistics
import zlib
from collections.abc import Callable, Collection, Mapping

import numpy as np

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Data
from maxtext.data.mixing.data_source import DataSources
from maxtext.data.streams import Item

Take = Callable[[int, int], Item | None]  # A lane's next row, given the mixture's phase and a position among all rows.
# document_streams=auto. Text below SMALL_CHARACTERS gains nothing, and a lane of few rows would be mostly padding.
MOST_LANES, SMALL_CHARACTERS, FEWEST_ROWS, FEWEST_DOCUMENTS, SAMPLED_DOCUMENTS = 64, 2**20, 64, 16, 32


def count(config: Data, supplies: DataSources, batch: int) -> int:
    """`batch` divides the rows of every batch of the run."""
    documents = min(map(len, supplies))
    if batch == 1 or documents < 2 * FEWEST_DOCUMENTS or config.packing_window == "fixed":
        return 1
    characters = 0.0
    for supply in supplies:
        sample = (item for _, item in supply.sample(SAMPLED_DOCUMENTS, SMALL_CHARACTERS))
        lengths = [len(item) * (4 if isinstance(item, np.ndarray) else 1) for item in sample]
        characters += len(supply) * statistics.fmean(lengths or [0])
    rows = characters / 4 / config.max_target_length
    most = min(MOST_LANES, documents / FEWEST_DOCUMENTS, rows / FEWEST_ROWS) if characters >= SMALL_CHARACTERS else 1
    return max(number for number in divisors(batch) if number <= max(most, 1))


def needed(own: Collection[int], size: int, lanes: int) -> list[int]:
    """The lanes that fill these rows of a batch."""
    return [*range(lanes)] if size % lanes else sorted({row // (size // lanes) for row in own})


def deal(
    takes: Mapping[int, Take], lanes: int, size: int, phase: int, before: int, turn: int, whole: bool
) -> tuple[dict[int, list[Item]], int]:
    """The rows of one batch, by lane, and the next `turn`. `before` is the number of rows in earlier batches.

    Rows that are left over, or that a lane lacks as it has run out, go to the others in turn. That takes all lanes.
    If a batch must be `whole`, the first refusal ends the data, and there are no rows.
    """
    each, taken = size // lanes, {}
    shift = zlib.crc32(b"%d" % before)  # So that a lane does not meet the same part of a schedule at every step.
    for lane, take in takes.items():
        rows = (take(phase, before + (row + shift) % size) for row in range(lane * each, (lane + 1) * each))
        taken[lane] = list(itertools.takewhile(bool, rows))
        if whole and len(taken[lane]) < each:
            return {}, turn
    missing, refused = size - sum(map(len, taken.values())), 0
    while len(takes) == lanes and missing and refused < lanes:
        if item := takes[turn](phase, before + size - missing):
            taken[turn].append(item)
        elif whole:
            return {}, turn
        missing, refused, turn = missing - bool(item), 0 if item else refused + 1, (turn + 1) % lanes
    return taken, turn  # type: ignore[return-value]
