"""Mixtures, workers, streams, prepared data, ramp-up, skipped batches and changes of data."""

import json
import shlex
from collections import Counter

import grain
import numpy as np
import pytest

from maxtext import prepare_data
from maxtext.data import instance_filter, streams
from maxtext.data.data_change import after_change
from maxtext.data.loader import Loader
from maxtext.data.mixing.interleaving import Interleaving, WeightedSource
from maxtext.data.mixing.order import GrainOrder
from maxtext.data.tokenization import prepare
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.utils.test_helpers import TINY, arguments, column, maths, text_settings, tiny_config, train, write_documents

TEXT = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes"}


def read(size=1, cursor=None, own=None, **settings):
    loader = Loader(tiny_config(**settings), "train", size)
    return [(batch.inputs.tolist(), after) for batch, after in loader.batches(cursor or {}, own=own)]


@pytest.fixture
def numbered(tmp_path):
    """Two token files of 20 and 50 rows. A row is known by its first id."""
    np.arange(40, dtype="<u2").tofile(tmp_path / "a")
    np.arange(100, 200, dtype="<u2").tofile(tmp_path / "b")
    return {"dataset_type": "olmo_grain", "max_target_length": 2}


def test_the_order_is_grains():
    assert list(GrainOrder(37, 3, 5)) == list(grain.MapDataset.range(37).shuffle(5).repeat(3))


@pytest.mark.parametrize("seed", range(5))
def test_a_mixture_keeps_its_proportions_at_every_position(seed):
    weights = np.random.default_rng(seed).integers(1, 50, seed + 2).tolist()
    mixture, counts = (
        Interleaving([WeightedSource(str(n), weight, 9) for n, weight in enumerate(weights)], {}),
        Counter(),
    )
    for position in range(500):
        assert mixture.read(position) == [counts[source] for source in range(len(weights))]
        assert all(abs(counts[n] - position * w / sum(weights)) < len(weights) for n, w in enumerate(weights))
        assert (max(counts.values(), default=0) <= 9) == (position <= mixture.end(0))
        source, place = mixture[position]
        assert place == counts[source]
        counts[source] += 1


def test_documents_are_mixed_by_weight_in_either_notation(tmp_path):
    a, b = (write_documents(tmp_path / name, name * 30) for name in "ab")
    found = read(**TEXT, packing=False, grain_train_files=f"{a},0.25; {b},0.75;")
    assert Counter(chr(rows[0][1]) for rows, _ in found) == {"a": 10, "b": 30}
    (tmp_path / "mix").write_text(json.dumps({"a": {"path": str(a), "weight": 1}, "b": {"path": str(b), "weight": 3}}))
    assert read(**TEXT, packing=False, grain_train_mixture_config_path=tmp_path / "mix") == found
    for wrong in (f"{a};{b}", f"{a},-1;{b},2", f"{a},0;{b},0"):
        with pytest.raises(InputError, match=r"grain_train_files.*weight"):
            tiny_config(**TEXT, grain_train_files=wrong)


def test_a_small_source_causes_no_padding_and_more_epochs_go_on_without_loss(numbered, tmp_path, capsys):
    a, b = write_documents(tmp_path / "x", map(chr, range(40, 120))), write_documents(tmp_path / "y", "!")
    settings = TEXT | {"packing": False, "grain_train_files": f"{a},1;{b},1"}
    first = read(4, **settings, num_epoch=10)
    assert f"as {b} has only 1" in capsys.readouterr().err
    assert all(row[0] == 256 for rows, _ in first[:-1] for row in rows)
    both = first[:2] + read(4, cursor=first[1][1], **settings, num_epoch=30)
    seen = Counter(row[1] for rows, _ in both for row in rows if row[0])
    assert seen.pop(ord("!")) == 30 and set(seen.values()) == {1} and len(seen) in (30, 31)

    files = {"olmo_train_files": f"{tmp_path}/a,1;{tmp_path}/b,1", "num_epoch": 3}
    batches = len(read(30, **numbered, **files))
    assert batches in (4, 5)


def test_after_a_change_of_mixture_each_source_goes_on(numbered, tmp_path):
    stages, seen, identity, cursor = ["{0}/a", "{0}/a,1;{0}/b,1", "{0}/b", "{0}/b,3;{0}/a,1"], [], None, {}
    for files in stages:
        settings = numbered | {"olmo_train_files": files.format(tmp_path)}
        new = Loader(tiny_config(**settings), "train", 1).identity
        cursor = after_change(identity, cursor, new) if identity else {}
        whole = read(cursor=cursor, **settings)
        assert read(cursor=whole[2][1], **settings) == whole[3:]
        seen, identity, cursor = seen + [rows[0][0] for rows, _ in whole[:8]], new, whole[7][1]
    for name, own in (("a", [x for x in seen if x < 100]), ("b", [x for x in seen if x >= 100])):
        alone = [rows[0][0] for rows, _ in read(**numbered, olmo_train_files=tmp_path / name)]
        assert own == alone[: {"a": 8 + 4 + 2, "b": 4 + 8 + 6}[name]]


def test_workers_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_CHARACTERS", 200)
    settings = text_settings(tmp_path)
    whole = read(2, **settings)
    assert read(2, whole[2][1], **settings, grain_worker_count=2) == whole[3:]


def test_hosts_read_only_their_own_rows(numbered, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_CHARACTERS", 9)
    path = write_documents(tmp_path / "text", [chr(40 + number) for number in range(80)])
    text = TEXT | {"grain_train_files": path, "document_streams": 4, "packing": False}
    for settings in (text, numbered | {"olmo_train_files": tmp_path / "a"}):
        whole = read(4, **settings)
        assert len({tuple(row) for rows, _ in whole for row in rows}) == 4 * len(whole) in (20, 80)
        first, second = (read(4, own=own, **settings) for own in ([0, 1], [2, 3]))
        assert [(x + y, a | b) for (x, a), (y, b) in zip(first, second, strict=True)] == whole
        assert read(4, whole[1][1], **settings) == whole[2:]

    asked, documents = [], Tokenizer.documents
    monkeypatch.setattr(Tokenizer, "documents", lambda self, texts: asked.extend(texts) or documents(self, texts))
    read(4, own=[3], **text)
    assert len(asked) == 20


def test_a_late_cursor_reads_nothing_before_it(tmp_path):
    settings = text_settings(tmp_path) | {"num_epoch": 10**9}
    assert len(read(cursor={"document": 60 * (10**9 - 1)}, **settings)) < 99


@pytest.mark.parametrize("seed", range(4))
def test_the_quick_test_for_repeats_misses_none(seed):
    random = np.random.default_rng(seed)
    rows, count = random.integers(50, size=(200, 96)), 2 + 2 * seed
    for row in rows:
        period, start = random.integers(1, 7), random.integers(40)
        length = period * count + random.integers(-1, 2)
        row[start : start + length] = np.resize(row[start : start + period], length)
    truly = np.array([instance_filter.is_repetitive(row, 1, 6, count) for row in rows])
    assert truly.sum() > 100 and instance_filter._suspects(rows, 1, 6, count)[truly].all()


def test_prepared_data_gives_the_texts_rows_and_survives_an_interruption(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(prepare, "SHARD_CHARACTERS", 400)
    text, write = text_settings(tmp_path), prepare.megatron.write
    text["grain_train_files"] = (
        f"{text['grain_train_files']},1;{text_settings(tmp_path, seed=1)['grain_train_files']},2"
    )
    words = [None, *arguments(**TINY | text, prepared_data_dir=tmp_path / "my tokens")]

    def interrupted(index, data, documents, size):
        write(index, data, map(lambda _: 1 / 0, documents) if index.stem.endswith("2") else documents, size)  # noqa: C417

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(prepare.megatron, "write", interrupted)
        prepare_data.main(words)
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "my tokens").iterdir()}
    assert sorted(path.suffix for path in done) == [".bin", ".bin", ".idx", ".idx", ".json", ".json"]
    prepare_data.main(words)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in done.items())
    printed = dict(word.split("=") for word in shlex.split(capsys.readouterr().out))
    assert read(**printed) == read(**text)
    with pytest.raises(InputError, match="tokenizer"):
        prepare_data.main([*words, "add_bos=false"])


@pytest.mark.slow
def test_a_ramp_up_has_maxtexts_sizes_and_resumes_exactly(tmp_path):
    ramp = {"per_device_batch_size_start": 2, "per_device_batch_size_increment": 2, "global_rampup_samples": 5}
    settings = text_settings(tmp_path) | ramp | {"enable_rampup_batch_size": True, "learning_rate_schedule_steps": 6}
    whole = train(tmp_path / "whole", **settings)
    assert column(whole, "perf/total_tokens") == [32 * rows for rows in (2, 4, 6, 10, 14, 18)]
    targets = [batch.loss_mask.sum() for batch, _ in Loader(tiny_config(**settings), "train", 2).batches({})]
    assert column(whole, "learning/total_weights")[:4] == [*targets[:3], targets[3] + targets[4]]
    for steps in (2, 3, 6):
        parts = train(tmp_path / "parts", **settings, steps=steps)
    assert (maths(parts), parts[-1]["perf/total_tokens"]) == (maths(whole), 32 * 18)
    with pytest.raises(InputError, match="the ramp-up"):
        train(tmp_path / "parts", **settings | {"global_rampup_samples": 9})


def test_batches_are_skipped_and_data_is_changed_on_request(tmp_path):
    settings = text_settings(tmp_path) | {"learning_rate_schedule_steps": 6}
    targets = [batch.loss_mask.sum() for batch, _ in Loader(tiny_config(**settings), "train", 4).batches({})]
    train(tmp_path, **settings, steps=2)
    with pytest.raises(InputError, match=r"skip_batches starts at step 1.*load_full_state_path"):
        train(tmp_path, **settings, skip_batches="1-2")
    settings["skip_batches"] = "2-4,3"
    for steps in (3, 5):
        rows = train(tmp_path, **settings, steps=steps)
    assert column(rows, "learning/total_weights") == [targets[number] for number in (0, 1, 5, 7, 8)]
    other = settings | text_settings(tmp_path, seed=1) | {"allow_data_change": True}
    first, _ = next(Loader(tiny_config(**other), "train", 4).batches({}))
    assert train(tmp_path, **other)[5]["learning/total_weights"] == first.loss_mask.sum()
