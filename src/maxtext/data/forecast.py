"""Predicts from the sizes of its sources what a run will read: shares, epochs, padding, and where the data ends."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maxtext.configs.data_settings import mixture_phase, skipped_batches, skipped_before
from maxtext.configs.schema import Config
from maxtext.data import cursors
from maxtext.data.loader import Loader
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.data_source import DataSource, DataSources
from maxtext.data.mixing.interleaving import Interleaving
from maxtext.data.mixing.mixture import Mixture
from maxtext.data.mixing.usage import Meter
from maxtext.data.source_sizes import MOST_SAMPLED, Size, count_sequences


class Forecast(NamedTuple):
    """What a run reads up to its last step, or to where the data ends. Arrays have an entry for each source."""

    tokens: np.ndarray
    epochs: np.ndarray
    padding: float
    last_step: int | None  # The last for which there is data. None: there always is.
    ending: int  # The source that runs out.
    needed: np.ndarray  # The epochs that all of `steps` would take.


def _mixture(data: Loader) -> Mixture:
    assert isinstance(data.dataset, Mixture)
    return data.dataset


def _joint_packing_factor(data: Loader, found: list[Size]) -> float:
    """Returns the factor by which packing sources together shrinks them, as short documents fill others' gaps."""
    mixture = _mixture(data)
    if len(found) == 1 or mixture.packs_separately or not data.config.reads_documents:
        return 1
    order, counts = Interleaving(mixture.streams[0].weighted, {}), [len(size.lengths) for size in found]
    picked = [order[position] for position in range(min(sum(counts), MOST_SAMPLED))]
    lengths = [found[source].lengths[place % counts[source]] for source, place in picked]
    apart = sum(
        n * found[source].sequences / found[source].tokens for n, (source, _) in zip(lengths, picked, strict=True)
    )
    return count_sequences(data.config, lengths, whole=False) / apart if apart else 1


def shares(data: Loader, found: list[Size], phase: int) -> np.ndarray:
    """Returns each source's share of the tokens in a phase of the mixture."""
    assert data.sources
    weights = np.array([source.weights[phase] for source in data.sources], float)
    if not _mixture(data).by_tokens:
        weights *= [size.tokens / source.per_epoch for size, source in zip(found, data.sources, strict=True)]
    return weights / weights.sum()


def epochs_read(data: Loader, meter: Meter, cursor: cursors.Cursor) -> np.ndarray:
    """Returns the epochs of each source that lie behind a cursor.

    The meter lacks skipped batches and those from before a checkpoint had totals, and the cursor's places lack the open
    windows, so the larger of the two is nearer.
    """
    shards = [cursors.places(data.identity, shard) for shard in cursors.split_shards(cursor, data.shards)]

    def passed(source: DataSource) -> float:
        if cursors.history(cursor, source.fingerprint):  # Its places no longer count items from its start.
            return 0
        return sum(shard.get(interleaving.READ + source.fingerprint, 0) for shard in shards) / source.per_epoch

    return np.maximum(meter.epochs, [*map(passed, meter.sources)])


def forecast(
    config: Config,
    data: Loader,
    found: list[Size],
    batches: Mapping[int, int],
    since: tuple[int, int, np.ndarray | float] = (0, 0, 0.0),
) -> Forecast:
    """Predicts what a run reads from `since` on, which is a step with the tokens and the epochs before it.

    `batches` maps each step at which the batch size changes to that size.
    """
    assert data.sources
    step, seen, epochs_before = since
    length, skipped = config.max_target_length, skipped_batches(config.skip_batches)
    tokens, sequences = np.array([size[:2] for size in found], float).T
    sequences *= _joint_packing_factor(data, found)
    limits = np.array([source.epochs for source in data.sources])
    read = np.zeros(len(found)) + epochs_before
    if _mixture(data).pads_epochs:  # The rest of an epoch takes whole steps, like the epoch itself.
        size = batches[max(first for first in batches if first <= step)]
        read = np.ceil(read) - np.ceil(-read % 1 * sequences / size - 1e-6) / np.ceil(sequences / size)
    trained, needed = np.zeros_like(read), read
    positions, last, ending = 0, None, 0
    while step < config.steps or last is None:
        size, phase = batches[max(first for first in batches if first <= step)], mixture_phase(config, step, seen)
        share = shares(data, found, phase)
        rate = share / tokens * size / (share / tokens * sequences).sum()  # Epochs a step.
        if _mixture(data).pads_epochs:
            rate = 1 / np.ceil(sequences / size)
        edges = [*batches, config.steps, *(steps.start for steps in skipped)]
        edges += [x.step or step - (seen - (x.tokens or 0)) // (size * length) for x in config.mixture_phases]
        end = min((edge for edge in edges if edge > step), default=2**62)
        read = read + rate * skipped_before(skipped, step)
        left = np.where(rate > 0, np.maximum(limits - read, 0) / np.maximum(rate, 1e-300), np.inf)
        if last is None:
            steps = min(end - step, left.min()) if step < config.steps else 0
            trained, positions = trained + rate * steps, positions + math.ceil(steps - 1e-9) * size * length
            if left.min() < end - step - 1e-9:
                last, ending = step + math.ceil(left.min() - 1e-9) - 1, int(left.argmin())
        read, seen, step = read + rate * (end - step), seen + (end - step) * size * length, end
        needed = read if step <= config.steps else needed
        if end == 2**62:
            break
    padding = max(1 - (trained * tokens).sum() / positions, 0) if positions else 0
    last = None if data.reuse else last
    return Forecast(trained * tokens, trained + epochs_before, float(padding), last, ending, needed)


def shortfall(config: Config, sources: DataSources, found: list[Size], expected: Forecast) -> str:
    """Returns a warning if the data ends before the last step, or if a sample cannot rule that out."""
    source, error, needed = sources[expected.ending], found[expected.ending].error, expected.needed[expected.ending]
    if expected.last_step is None or (steps := expected.last_step + 1) >= config.steps * (1 + 2 * (error or 0)):
        return ""
    about = "" if not source.config.reads_documents and len(sources) == 1 else "about "
    own = " in the mixture's JSON" if "num_epoch" in source.entry.own else ""
    lower = ", or lower its weight" if len(sources) > 1 else ""
    return (
        f"the data {'will' if steps < config.steps else 'may'} run out after {about}{steps} of {config.steps} steps, "
        f"at the end of num_epoch={source.epochs} of {source.name}. All steps take {needed:.3g} epochs of it. "
        f"Raise its num_epoch{own}{lower}."
    )
