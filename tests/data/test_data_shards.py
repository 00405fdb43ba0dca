"""Each host reads its share, rows are full at any length, and a run of the first release keeps its batches."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from grain.experimental import index_shuffle

from maxtext.checkpoint import auto_keys, manifest
from maxtext.configs.pyconfig import initialize
from maxtext.data.loader import Loader
from maxtext.data.mixing.order import GrainOrder
from maxtext.data.readers import megatron
from maxtext.data.readers.files import Ranges
from tests.utils import released_batches as released
from tests.utils.sources import inputs, lettered, loader, numbered, read, texts
from tests.utils.test_helpers import GOLDENS


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Over a million characters, in documents of unequal lengths that start with their numbers."""
    folder, lengths = tmp_path_factory.mktemp("large"), np.random.default_rng(0).integers(8, 120, 20_000)
    lines = (json.dumps({"text": str(number).ljust(length)}) + "\n" for number, length in enumerate(lengths))
    (folder / "text").write_text("".join(lines))
    return {"grain_train_files": folder / "text", "max_target_length": 128, "data_cache_dir": folder}


def test_any_number_of_hosts_gets_the_same_batches_and_each_reads_its_share(large, monkeypatch):
    data, counted, plain = loader(64, **large | {"max_target_length": 64}), [], Ranges.read
    assert data.shards == 64
    monkeypatch.setattr(Ranges, "read", lambda self, start, size: counted.append(size) or plain(self, start, size))
    whole = read(data)
    everything = sum(counted)
    for hosts in (4, 64):
        own, counted[:] = range(64 - 64 // hosts, 64), []
        part = read(data, own=own)
        assert len(part) > 0.8 * len(whole)
        assert inputs(part[:250]) == [rows[own.start :] for rows in inputs(whole[:250])]
        assert sum(counted) == pytest.approx(everything / hosts, rel=0.1)


@pytest.mark.parametrize("size", [16, 24])
def test_streams_that_run_out_lose_nothing_and_pad_only_the_last_batch(size, large):
    data = loader(size, **large, document_streams=16)
    whole = read(data)
    assert sorted(map(int, texts(whole))) == list(range(20_000))
    assert all(batch.padding_mask[:, 0].all() for batch, _ in whole[:-1])
    for done in (7, len(whole) - 4):
        assert inputs(read(data, 5, whole[done - 1][1])) == inputs(whole[done : done + 5])
    late = data.reads(whole[-4][1], own=[0], all_shards=True)
    assert [each.batch.inputs.tolist() for each in late] == [rows[:1] for rows in inputs(whole[-3:])]


def test_a_source_with_fewer_documents_than_streams_is_read_evenly(large, tmp_path):
    files = f"{large['grain_train_files']},9;{numbered(tmp_path / 'tiny', range(-5, 0))},1"
    seen = Counter(texts(read(loader(8, **large | {"grain_train_files": files}, num_epoch=8))))
    assert [seen[str(number)] for number in range(-5, 0)] == [8] * 5


@pytest.mark.parametrize(("length", "lengths"), [(2**17, (200, 9000)), (2**15, (12_000, 30_000)), (2**13, (9, 20_000))])
def test_long_rows_are_full_and_every_pair_of_tokens_is_there_once(length, lengths, tmp_path):
    sizes = np.random.default_rng(length).integers(*lengths, 70 * length * 2 // sum(lengths))
    ends = np.cumsum([0, *sizes])
    documents = (np.arange(start, end, dtype=np.int32) for start, end in pairwise(ends))
    megatron.write(tmp_path / "a.idx", tmp_path / "a.bin", documents, ends[-1])
    settings = {"grain_file_type": "mmap", "grain_train_files": tmp_path / "a", "vocab_size": ends[-1]}
    found = [batch for batch, _ in read(loader(1, **settings, max_target_length=length))]
    assert np.mean([batch.padding_mask.mean() for batch in found[:60]]) > 0.98
    assert all((batch.targets == batch.inputs + 1)[batch.padding_mask].all() for batch in found)
    predicted = np.sort(np.concatenate([batch.targets[batch.loss_mask] for batch in found]))
    np.testing.assert_array_equal(predicted, np.setdiff1d(np.arange(ends[-1]), ends, assume_unique=True))
    if lengths[1] < length / 10:
        assert sum(batch.segments.max() for batch in found) == len(sizes)


@pytest.mark.parametrize(("items", "seed"), [(2, 0), (3, 9), (40, 5), (257, 2**32 - 1), (4096, 77)])
def test_the_order_of_a_few_items_is_grains(items, seed):
    wanted = [index_shuffle(index, items - 1, (seed + epoch) % 2**32, 4) for epoch in (0, 1) for index in range(items)]
    assert list(GrainOrder(items, 2, seed)) == wanted


@pytest.fixture(scope="module")
def released_files(tmp_path_factory):
    released.write_files(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.parametrize("name", released.JOBS)
def test_a_run_of_the_first_release_goes_on_with_its_own_batches(name, released_files):
    saved = json.loads((GOLDENS / "released_batches.json").read_text())[name]
    config, size = initialize(released.settings(name, released_files)), released.JOBS[name][1]
    checkpoint = manifest.Checkpoint(released_files, config, saved["data"], size)
    resumed = Loader(config.model_copy(update=auto_keys.resolve(config, checkpoint)), "train", size)
    assert resumed.identity == saved["data"]
    for data in (resumed, Loader(config, "train", size)):  # A program can keep a cursor without a checkpoint.
        assert released.checksums(read(data, len(saved["later"]), saved["cursor"])) == saved["later"]


@pytest.mark.parametrize("books", [1, 12])
def test_streams_lend_each_other_a_source_until_it_ends(books, tmp_path):
    """The books have 6,000 positions, which are a quarter of 24,000: 46 whole batches of 8 rows of 64."""
    lengths = (
        np.diff([0, *sorted(np.random.default_rng(0).choice(np.arange(64, 6000, 64), books - 1, False)), 6000]) - 1
    )
    files = f"{lettered(tmp_path, 'w', [31] * 2000)},0.75;{lettered(tmp_path, 'b', lengths)},0.25"
    data = loader(8, grain_train_files=files, mixture_unit="tokens", document_streams=8, max_target_length=64)
    batches = read(data)
    ids = np.concatenate([batch.inputs for batch, _ in batches])
    assert 45 <= len(batches) <= 47 and (ids == ord("b")).mean() == pytest.approx(0.25, abs=0.02)
    assert inputs(read(data, cursor=batches[29][1])) == inputs(batches[30:])


def test_many_streams_do_not_meet_a_mixtures_long_documents_together(tmp_path):
    """By documents, 1 of 1,280 positions comes with 40 of 32."""
    files = f"{lettered(tmp_path, 'w', [31] * 4000)},40;{lettered(tmp_path, 'b', [1279] * 100)},1"
    batches = read(loader(8, grain_train_files=files, document_streams=8, max_target_length=64), 100)
    shares = np.reshape([(batch.inputs == ord("b")).mean() for batch, _ in batches], (10, 10)).mean(1)
    assert abs(shares[2:] - 0.5).max() < 0.1
