"""What a run will read, worked out from a sample of each source: shares, epochs, padding, and where the data ends."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.derived import mixture_phase, skipped_batches, skipped_before
from maxtext.configs.schema import Config, Data
from maxtext.data import cursors
from maxtext.data.loader import Loader
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.blend import Blend
from maxtext.data.mixing.data_source import DataSource, DataSources
from maxtext.data.mixing.interleaving import Mixture
from maxtext.data.mixing.usage import Meter
from maxtext.data.packing.windows import LONG_ROW, MOST_ROWS, Window
from maxtext.data.streams import TextStream
from maxtext.errors import InputError

MOST_SAMPLED, FEWEST_SAMPLED = 2**14, 32  # Documents of a source.
SAMPLED_CHARACTERS = 2**20  # Before a run starts.


class Cuts(NamedTuple):
    """What one epoch of a source loses because conversations are longer than a row."""

    shortened: int = 0
    skipped: int = 0
    lost: float = 0.0  # The mean over its documents of the share of their answers that is lost.
    sampled: bool = False


class Size(NamedTuple):
    """Of one epoch of a source."""

    tokens: float
    rows: float
    error: float | None  # The standard error of `tokens`, as a fraction. None: all was counted.
    lengths: Any = (0,)  # The positions that each sampled document fills.
    cuts: Cuts = Cuts()


class Forecast(NamedTuple):
    """Up to the last step, or to where the data ends. Arrays have an entry for each source."""

    tokens: np.ndarray
    epochs: np.ndarray
    padding: float
    last_step: int | None  # The last for which there is data. None: there always is.
    ending: int  # The source that runs out.
    needed: np.ndarray  # The epochs that all of `steps` would take.


def sizes(supplies: DataSources, characters: int) -> list[Size]:
    """From about so many characters in all."""
    return [_size(supply, supplies, characters // len(supplies)) for supply in supplies]


def _size(supply: DataSource, supplies: DataSources, characters: int) -> Size:
    length = supply.config.max_target_length
    if not supply.config.reads_documents:
        return Size(supply.per_epoch * length, supply.per_epoch, None)
    sample = []
    for _, document in supply.sample(MOST_SAMPLED, 8 * characters):
        sample.append(document)
        if (characters := characters - len(document)) <= 0 and len(sample) >= FEWEST_SAMPLED:
            break
    documents = list(filter(len, sample))
    tokenized = supplies.tokenizer.documents(documents) if supplies.tokenizer else documents
    fitted = [supply.fitted(document, ids) for document, ids in zip(documents, tokenized, strict=True)]
    lengths = np.array([len(ids) - 1 for ids, _ in fitted] + [0] * (len(sample) - len(documents)), int)
    size = _of_sample(supply, lengths.clip(0, length if supply.config.use_truncation else None))
    if not (kept := [share for _, share in fitted if share is not None]):
        return size
    scale, skipped = len(supply) / len(sample), kept.count(0)
    lost = (len(kept) - sum(kept)) / len(documents)
    return size._replace(cuts=Cuts(round((len(kept) - skipped) * scale), round(skipped * scale), lost, scale > 1))


def _of_sample(supply: DataSource, lengths: np.ndarray) -> Size:
    if not lengths.any():
        return Size(1, 1, math.inf)
    if len(lengths) == len(supply):
        return Size(lengths.sum(), _rows(supply.config, lengths, whole=True), None, lengths)
    total, error = lengths.mean() * len(supply), lengths.std() / lengths.mean() / math.sqrt(len(lengths))
    stored = [getattr(file, "tokens", 0) for file in getattr(supply.items, "sources", [None])]
    if known := all(stored) and not supply.config.use_truncation:  # Megatron's files say.
        total = sum(stored) - len(supply)
    rows = total / lengths.sum() * _rows(supply.config, lengths, whole=False)
    return Size(total, rows, None if known else float(error * math.sqrt(1 - len(lengths) / len(supply))), lengths)


def _rows(config: Data, lengths: Iterable[int], whole: bool) -> float:
    """That documents of these lengths fill. Those of a sample are packed again and again, up to a usual window."""
    window, rounds, lengths = Window(config), 0, list(lengths)
    while not rounds or not (whole or len(window.fit.rows) >= 4 * MOST_ROWS or window.documents >= MOST_SAMPLED):
        for length in lengths:
            window.add(0, 0, 0, range(length + 1), False)
        rounds += 1
    rows = len(window.rows(window.length >= LONG_ROW, None))
    return (rows if whole else max(rows - 0.5, window.fit.tokens / window.length)) / rounds


def _together(data: Loader, found: list[Size]) -> float:
    """A factor on the rows of sources that are packed together, as one's short documents fill another's gaps."""
    if len(found) == 1 or not isinstance(data.stream, TextStream):
        return 1
    mixture, counts = Mixture(data.stream.parts, {}), [len(size.lengths) for size in found]
    picked = [mixture[position] for position in range(min(sum(counts), MOST_SAMPLED))]
    lengths = [found[source].lengths[place % counts[source]] for source, place in picked]
    apart = sum(n * found[source].rows / found[source].tokens for n, (source, _) in zip(lengths, picked, strict=True))
    return _rows(data.config, lengths, whole=False) / apart if apart else 1


def shares(data: Loader, found: list[Size], phase: int) -> np.ndarray:
    """Of the tokens of a phase."""
    assert data.supplies
    weights = np.array([supply.weights[phase] for supply in data.supplies], float)
    if not (isinstance(data.stream, Blend) and data.stream.by_tokens):
        weights *= [size.tokens / supply.per_epoch for size, supply in zip(found, data.supplies, strict=True)]
    return weights / weights.sum()


def epochs_read(data: Loader, meter: Meter, cursor: cursors.Cursor) -> np.ndarray:
    """Returns the epochs of each source that lie behind a cursor.

    The meter lacks skipped batches and those from before a checkpoint had totals, and the cursor's places lack the open
    windows, so the larger of the two is nearer.
    """
    lanes = [cursors.places(data.identity, lane) for lane in cursors.by_lane(cursor, data.lanes)]

    def passed(supply: DataSource) -> float:
        if cursors.history(cursor, supply.fingerprint):  # Its places no longer count items from its start.
            return 0
        return sum(lane.get(interleaving.READ + supply.fingerprint, 0) for lane in lanes) / supply.per_epoch

    return np.maximum(meter.epochs, [*map(passed, meter.supplies)])


def forecast(
    config: Config,
    data: Loader,
    found: list[Size],
    batches: Mapping[int, int],
    since: tuple[int, int, np.ndarray | float] = (0, 0, 0.0),
) -> Forecast:
    """`batches` has the rows from each step on. `since` is a step, with the tokens and the epochs before it."""
    assert data.supplies
    (step, seen, _), length, skipped = since, config.max_target_length, skipped_batches(config.skip_batches)
    tokens, rows = np.array([size[:2] for size in found], float).T
    rows *= _together(data, found)
    limits = np.array([supply.epochs for supply in data.supplies])
    read = np.zeros(len(found)) + since[2]
    if data.stream.apart and data.lanes == 1:  # The rest of an epoch takes whole steps, like the epoch itself.
        size = batches[max(first for first in batches if first <= step)]
        read = np.ceil(read) - np.ceil(-read % 1 * rows / size - 1e-6) / np.ceil(rows / size)
    trained, positions, last, ending, needed = 0 * read, 0, None, 0, read
    while step < config.steps or last is None:
        size, phase = batches[max(first for first in batches if first <= step)], mixture_phase(config, step, seen)
        share = shares(data, found, phase)
        rate = share / tokens * size / (share / tokens * rows).sum()  # Epochs a step.
        if data.stream.apart and data.lanes == 1:
            rate = 1 / np.ceil(rows / size)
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
    return Forecast(trained * tokens, trained + since[2], float(padding), None if data.reuse else last, ending, needed)


def mostly_lost(supplies: DataSources, found: list[Size]) -> str:
    """Returns why not to start, if most of a source's answers do not fit in a row with their questions."""
    for supply, (*_, cuts) in zip(supplies, found, strict=True):
        if cuts.lost > 0.5 and any(supply.weights):
            return (
                f"max_target_length={supply.config.max_target_length} loses {'about ' * cuts.sampled}{cuts.lost:.0%} "
                f"of {supply.name}. Of its {len(supply):,} records, {cuts.skipped:,} are conversations whose first "
                f"answer does not fit, and {cuts.shortened:,} lose their last turns. Raise max_target_length, "
                "or set use_truncation=true to cut them in the middle of a turn."
            )
    return ""


def check_conversations(supplies: DataSources | None) -> None:
    """Refuses a source that is `mostly_lost`, by a sample."""
    chats = supplies and any(supply.keeps_whole_turns for supply in supplies)
    if supplies and chats and (problem := mostly_lost(supplies, sizes(supplies, SAMPLED_CHARACTERS))):
        raise InputError(problem)


def shortfall(config: Config, supplies: DataSources, found: list[Size], expected: Forecast) -> str:
    """A warning, if the data ends before the last step or a sample cannot rule that out."""
    supply, error, needed = supplies[expected.ending], found[expected.ending].error, expected.needed[expected.ending]
    if expected.last_step is None or (steps := expected.last_step + 1) >= config.steps * (1 + 2 * (error or 0)):
        return ""
    about = "" if not supply.config.reads_documents and len(supplies) == 1 else "about "
    own = " in the mixture's JSON" * ("num_epoch" in supply.entry.own)
    return (
        f"the data {'will' if steps < config.steps else 'may'} run out after {about}{steps} of {config.steps} steps, "
        f"at the end of num_epoch={supply.epochs} of {supply.name}. All steps take {needed:.3g} epochs of it. "
        f"Raise its num_epoch{own}{', or lower its weight' * (len(supplies) > 1)}."
    )
