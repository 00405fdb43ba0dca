"""Mixes the data sources of a split into batches of sequences.

A mixture is a list of streams. Each stream interleaves some of the sources item by item, and packs them together. Each
sequence of a data shard comes from the stream that is furthest behind its share.

By default, one stream has all sources. With a stream for each source, the shares of tokens hold whatever the documents'
lengths are, and the weights can change between any two sequences.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np

from maxtext.configs.data_settings import mixture_phase, skipped_batches, skipped_before
from maxtext.configs.schema import Data, Split
from maxtext.data import cursors, data_shards
from maxtext.data.cursors import Cursor
from maxtext.data.mixing.data_source import DataSource, DataSources
from maxtext.data.mixing.interleaving import Interleaving, WeightedSource
from maxtext.data.streams import PADDING, DocumentStream, PackedSequence, Stream, TokenFileStream
from maxtext.data.tokenization.workers import Workers

# These decide the order of sequences, so they are part of the checkpoint format.
SLACK_SEQUENCES = 2  # How far a shard may stray from the batch's schedule before it corrects that.
SAMPLED_SEQUENCES = 64


class Mixture:
    """The streams of a split, with their weights in each phase."""

    def __init__(self, config: Data, split: Split, sources: DataSources) -> None:
        self.config, self.split, self.sources = config, split, sources
        self.packs_separately = split == "train" and _needs_separate_packing(config, sources)
        self.by_tokens = self.packs_separately and config.mixture_unit == "tokens"
        groups = [[source] for source in sources] if self.packs_separately else [list(sources)]
        self.streams = [self._open_stream(group) for group in groups]
        self.shards = self.streams[0].shards
        # Whether the last batch of each epoch is padded. Otherwise a batch goes on into the next epoch.
        self.pads_epochs = len(sources) == self.shards == 1 and not self.packs_separately
        # Whether a batch's sequences are still to be fetched from a bucket.
        self.remote = any(isinstance(stream, TokenFileStream) and stream.remote for stream in self.streams)
        weights = np.array([source.weights for source in sources]).T
        self.weights = weights / weights.sum(1, keepdims=True)  # [phase, source]
        # Everything that decides the sequences, under the keys that set it.
        self.identity: dict[str, Any] = {key: x for stream in self.streams for key, x in stream.identity.items()}
        if self.packs_separately:
            self.identity[config.files_key(split)] = [[source.key, source.weights[0]] for source in sources]
            phases = zip(config.mixture_phases, weights[1:].tolist(), strict=True)
            later = [[phase.step, phase.tokens, phase_weights] for phase, phase_weights in phases]
            self.identity[cursors.SEPARATE_PACKING] = [config.mixture_unit, *later]

    def batches(
        self, cursor: Cursor, size: int, own: Sequence[int], all_shards: bool
    ) -> Iterator[tuple[list[PackedSequence], Cursor]]:
        """Yields the sequences at the indices `own` of each batch, with the cursor that follows the batch."""
        config, count = self.config, self.shards
        numbers = range(count) if all_shards else data_shards.needed(own, size, count)
        turn = cursor.get(cursors.TURN, 0)
        shared = {key: cursor[key] for key in [cursors.HISTORY] if key in cursor}
        shared |= {cursors.STREAMS: count} if cursors.FITTED in self.identity else {}
        with ExitStack() as stack:
            workers = None
            if self.sources.tokenizer:
                workers = stack.enter_context(closing(Workers(self.sources.tokenizer, self.streams[0].processes)))
            shards = self._open_shards(cursor, numbers, workers)
            takes = {shard.number: shard.take for shard in shards}
            must_be_full = self.packs_separately and count > 1
            for (step, tokens), (next_step, next_tokens) in itertools.pairwise(self._steps(cursor, size)):
                for shard in shards:
                    shard.start_batch()
                phase, before = mixture_phase(config, step, tokens), tokens // config.max_target_length
                taken, turn = data_shards.partition(takes, count, size, phase, before, turn, must_be_full)
                batch = data_shards.by_index(taken, count, size)
                if not batch:
                    return
                after = cursors.join_shards({shard.number: shard.cursor for shard in shards}, count)
                after |= {cursors.TURN: turn} if turn else {}
                after |= {cursors.STEP: next_step, cursors.TOKENS: next_tokens} if self.packs_separately else {}
                yield [batch.get(index, PADDING) for index in own], after | shared

    @cached_property
    def mean_tokens(self) -> np.ndarray:
        """The number of tokens in a typical sequence of each stream."""
        means = []
        for stream in self.streams:
            sample = itertools.islice(stream.sequences({}), SAMPLED_SEQUENCES)
            means.append(np.mean([sum(piece.size for piece in sequence.pieces) for sequence in sample] or [1]))
        return np.array(means)

    @cached_property
    def schedules(self) -> list[Interleaving]:
        """For each phase, the stream of each sequence of the run, such that typical sequences give the weights."""
        weights = np.ceil(1e12 * self.weights / self.mean_tokens).astype(int).tolist()
        return [Interleaving([WeightedSource("", weight, 1) for weight in phase], {}) for phase in weights]

    def _open_stream(self, group: list[DataSource]) -> Stream:
        kind = DocumentStream if group[0].config.reads_documents else TokenFileStream
        return kind(self.config, self.split, self.sources, group, self.packs_separately)

    def _open_shards(self, cursor: Cursor, numbers: Sequence[int], workers: Workers | None) -> list["Shard"]:
        starts, history = cursors.split_shards(cursor, self.shards), cursor.get(cursors.HISTORY, {})
        shards = [Shard(self, number, starts[number], history, workers) for number in numbers]
        if self.packs_separately and len(shards) == self.shards:
            for shard in shards:
                shard.lenders = shards
        return shards

    def _steps(self, cursor: Cursor, size: int) -> Iterator[tuple[int, int]]:
        """Yields each batch's step and the tokens before that step. A skipped batch belongs to the next step."""
        skipped, first = skipped_batches(self.config.skip_batches), cursor.get(cursors.STEP, 0)
        for step in itertools.count(first):
            tokens = cursor.get(cursors.TOKENS, 0) + (step - first) * size * self.config.max_target_length
            yield from itertools.repeat((step, tokens), 1 + skipped_before(skipped, step))


class Shard:
    """Reads one data shard's part of every stream of a mixture, and keeps the cursor after its last sequence."""

    def __init__(self, mixture: Mixture, number: int, start: Cursor, history: Cursor, workers: Workers | None) -> None:
        self.mixture, self.number = mixture, number
        self.lenders: Sequence[Shard] = ()  # All shards, if one host reads them all.
        if mixture.packs_separately:
            self.cursor = {key: value for key, value in start.items() if key.startswith(cursors.SOURCE_PREFIXES)}
            self.cursor |= {key: start[key] for key in ("phase", "credit") if key in start}
            starts = [cursors.source_cursor(start, source.key) for source in mixture.sources]
        else:
            self.cursor, starts = start, [start]
        self.streams = [
            stream.sequences(cursor | {cursors.HISTORY: history}, number, workers)
            for stream, cursor in zip(mixture.streams, starts, strict=True)
        ]
        self.phase = start.get("phase")
        self.credit = np.array(start.get("credit", ()))  # How far each stream is behind its share.
        self.batch_epoch: int | None = None
        self.held_back: PackedSequence | None = None  # The first sequence of an epoch, until the next batch starts.

    def start_batch(self) -> None:
        self.batch_epoch = None

    def take(self, phase: int, position: int) -> PackedSequence | None:
        """Returns the sequence for this position among all of the run, or None if the stream in turn has run out."""
        if not self.mixture.packs_separately:  # The only stream has applied the weights.
            return self._next(0)
        stream, scheduled = self._choose(phase, position)
        sequence = self._next(stream) or self._borrow(stream, position)
        if sequence:
            self._update_credit(phase, sequence, stream, scheduled)
        return sequence

    def _choose(self, phase: int, position: int) -> tuple[int, int | None]:
        """Returns the stream to read from, and the one that the schedule has at this position, if there is a schedule.

        A single shard takes what it lacks most. Many that did so would stray together, so they follow one schedule.
        """
        mixture, weights, length = self.mixture, self.mixture.weights[phase], self.mixture.config.max_target_length
        if phase != self.phase:
            self.phase, self.credit = phase, np.zeros(len(weights))
            if mixture.shards > 1 and not mixture.by_tokens:
                self.credit = np.random.RandomState(self.number).rand(len(weights))
        credit = np.where(weights > 0, self.credit, -np.inf)
        if not mixture.by_tokens or mixture.shards == 1:
            return int((credit + weights * (length if mixture.by_tokens else 1e-9)).argmax()), None
        scheduled, neediest = mixture.schedules[phase][position][0], int(credit.argmax())
        has_strayed = credit[neediest] - credit[scheduled] > SLACK_SEQUENCES * length
        return neediest if has_strayed else scheduled, scheduled

    def _update_credit(self, phase: int, sequence: PackedSequence, stream: int, scheduled: int | None) -> None:
        """Charges a stream for a sequence, in tokens or in documents, and credits all streams by their weights."""
        mixture = self.mixture
        taken = sum(piece.size if mixture.by_tokens else piece.size / piece.total for piece in sequence.pieces)
        earned = 0 if scheduled is None else mixture.mean_tokens[scheduled]
        self.credit = self.credit + mixture.weights[phase] * (taken - earned)
        if scheduled is not None:
            self.credit[scheduled] += earned
        self.credit[stream] -= taken
        self.cursor = self.cursor | {"phase": phase, "credit": self.credit.tolist()}

    def _next(self, stream: int) -> PackedSequence | None:
        """Returns a stream's next sequence and moves the cursor. Returns None at its end, or where a batch must end."""
        mixture = self.mixture
        sequence, self.held_back = self.held_back or next(self.streams[stream], None), None
        if sequence is None:
            return None
        if mixture.pads_epochs and self.batch_epoch not in (None, sequence.epoch):
            self.held_back = sequence
            return None
        self.batch_epoch = sequence.epoch
        if mixture.packs_separately:
            self.cursor = self.cursor | {cursors.SOURCE + mixture.sources[stream].key: sequence.cursor}
        else:
            self.cursor = sequence.cursor
        return sequence

    def _borrow(self, stream: int, position: int) -> PackedSequence | None:
        """Takes a sequence from another shard. Shards have equal numbers of a source's documents, but not of tokens."""
        first = position % max(len(self.lenders), 1)
        for lender in [*self.lenders[first:], *self.lenders[:first]]:
            if sequence := lender._next(stream):
                return sequence
        return None


def _needs_separate_packing(config: Data, sources: DataSources) -> bool:
    """Returns whether each source needs a stream of its own."""
    if config.mixture_phases or any(source.config.reads_documents != config.reads_documents for source in sources):
        return True
    # Many shards that each interleaved the documents would all meet a source's long documents in the same batch.
    is_sharded = (config.document_streams or 1) > 1 and config.packing_window == "fitted"
    return len(sources) > 1 and config.reads_documents and (config.mixture_unit == "tokens" or is_sharded)
