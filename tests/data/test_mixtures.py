"""Mixtures by tokens, epochs and formats of each source, and phases."""

import json
import re
import shlex
from collections import Counter

import numpy as np
import pytest

from maxtext import prepare_data
from maxtext.data import cursors, data_shards
from maxtext.data.data_change import after_change
from maxtext.errors import DataRanOut, InputError
from tests.utils import formats
from tests.utils.sources import BOS, EOS, TEXT, inputs, lettered, loader, mixture, numbered, read, texts
from tests.utils.test_helpers import TINY, arguments, column, maths, records, train

WEIGHTS = {"w": 0.5, "c": 0.3, "b": 0.2}


def tokens_by_row(batches, letters):
    """A document's BOS counts with the letter that it predicts, and its last letter predicts EOS."""
    rows = np.concatenate([np.where(batch.inputs == BOS, batch.targets, batch.inputs) for batch, _ in batches])
    return np.stack([(rows == ord(letter)).sum(1) for letter in letters], 1)


@pytest.mark.parametrize(("streams", "stretch"), [(1, 200), (16, 400)])
def test_tokens_have_their_weights_in_every_stretch_of_rows(streams, stretch, tmp_path):
    random = np.random.default_rng(streams)
    lengths = {"w": random.integers(20, 200, 2000), "c": random.integers(3, 12, 9000), "b": [5000] * 30}
    files = ";".join(f"{lettered(tmp_path, name, lengths[name])},{weight}" for name, weight in WEIGHTS.items())
    settings = {"max_target_length": 128, "document_streams": streams, "num_epoch": 9}
    found = read(loader(16, grain_train_files=files, mixture_unit="tokens", **settings), 100)
    totals = tokens_by_row(found, WEIGHTS).cumsum(0)
    within = totals[stretch:] - totals[:-stretch]
    assert np.abs(within / within.sum(1, keepdims=True) - [*WEIGHTS.values()]).max() < 0.01


def test_a_run_says_what_its_weights_of_documents_come_to_and_logs_each_source(tmp_path, capsys):
    short, long = lettered(tmp_path, "s", [9] * 90), lettered(tmp_path, "l", [89] * 60)
    settings = TEXT | mixture(tmp_path, short={"path": short, "weight": 1}, long={"path": [long], "weight": 1})
    with pytest.raises(DataRanOut, match="after 12 of 99 steps"):
        train(tmp_path, **settings, max_target_length=100, per_device_batch_size=5, steps=99)
    printed, last = capsys.readouterr().err, records(tmp_path)[-1]
    assert "shares of tokens: short 10.0%, long 90.0%" in printed
    assert re.search(r"warning: the data will run out after about 1[23] of 99 steps.* of long", printed)
    assert (last["data/long/tokens"], last["data/long/epochs"]) == (60 * 90, 1)
    assert last["data/short/tokens"] == 900 * last["data/short/epochs"] == 600


@pytest.mark.parametrize("unit", ["documents", "tokens"])
def test_a_small_source_repeats_up_to_its_own_limit(unit, tmp_path):
    small = {"path": numbered(tmp_path / "small", range(100, 110)), "weight": 1, "num_epoch": 3}
    large = {"path": numbered(tmp_path / "large", range(200, 300)), "weight": 1}
    seen = Counter(texts(read(loader(4, **mixture(tmp_path, small=small, large=large), mixture_unit=unit))))
    assert [seen.pop(str(number)) for number in range(100, 110)] == [3] * 10
    assert set(seen.values()) == {1} and 22 <= len(seen) <= 40


@pytest.mark.parametrize(("unit", "start"), [("tokens", "step: 10"), ("documents", "tokens: 1.2k")])
def test_each_source_goes_on_from_phase_to_phase_and_from_any_cursor(unit, start, tmp_path):
    paths = {name: numbered(tmp_path / name, range(first, first + 900)) for name, first in [("a", 1000), ("b", 2000)]}
    settings = mixture(tmp_path, a={"path": paths["a"], "weight": 1}, b={"path": paths["b"], "weight": 0})
    later = start.replace("10", "20").replace("1.2k", "2560")
    phases = f"[{{{start}, weights: {{a: 1, b: 3}}}}, {{{later}, weights: {{a: 1}}}}]"
    settings |= {"mixture_unit": unit, "mixture_phases": phases}
    whole = read(loader(4, **settings), 30)
    of_b = [np.mean([text[0] == "2" for text in texts(whole[first : first + 10])]) for first in (0, 10, 20)]
    assert of_b == [0, 0.75, 0]
    alone = texts(read(loader(4, **settings | {"mixture_phases": "[{step: 999, weights: {b: 1}}]"}), 30))
    of_a = [text for text in texts(whole) if text[0] == "1"]
    assert of_a == alone[: len(of_a)] and len(set(of_a)) == len(of_a)
    for done in (3, 10, 17):
        assert inputs(read(loader(4, **settings), 30 - done, whole[done - 1][1])) == inputs(whole[done:])


@pytest.mark.slow
def test_a_run_with_phases_a_ramp_up_and_skipped_batches_resumes_exactly(tmp_path):
    a, b = (lettered(tmp_path, letter, [31] * 99) for letter in "ab")
    settings = TEXT | {"grain_train_files": f"{a},1;{b},0", "mixture_phases": f"[{{step: 4, weights: {{{b}: 1}}}}]"}
    settings |= {"enable_rampup_batch_size": True, "per_device_batch_size_start": 2, "global_rampup_samples": 4}
    settings |= {"skip_batches": "3-5", "learning_rate_schedule_steps": 6, "base_num_decoder_layers": 1}
    whole = train(tmp_path / "whole", **settings)
    assert column(whole, f"data/{a}/tokens") == [32 * rows for rows in (2, 4, 8, 12, 12, 12)]
    assert column(whole, f"data/{b}/epochs") == [0, 0, 0, 0, 4 / 99, 8 / 99]
    train(tmp_path / "parts", **settings, steps=3)
    assert maths(train(tmp_path / "parts", **settings)) == maths(whole)


def test_a_phase_that_is_added_later_neither_repeats_nor_skips_a_document(tmp_path):
    a, b = numbered(tmp_path / "a", range(1000, 1200)), numbered(tmp_path / "b", range(2000, 2900))
    first = loader(4, grain_train_files=a)
    before = read(first, 3)
    phases = f"[{{step: 5, weights: {{{a}: 1, {b}: 1}}}}]"
    second = loader(4, grain_train_files=f"{a},1;{b},0", mixture_phases=phases, mixture_unit="tokens")
    cursor = after_change(first.identity, before[-1][1], second.identity) | {cursors.STEP: 3}
    middle = read(second, 4, cursor)
    after = read(first, None, after_change(second.identity, middle[-1][1], first.identity))
    assert [text for text in texts(before + middle + after) if text[0] == "1"] == texts(read(first))


@pytest.fixture
def of_all_formats(tmp_path):
    formats.jsonl(tmp_path / "a.jsonl", ["a" * 15] * 50)
    formats.parquet(tmp_path / "b.parquet", ["b" * 15] * 50, "content")
    formats.mmap(tmp_path / "c.idx", [[BOS, *b"c" * 15, EOS]] * 50)
    np.full(32 * 30, ord("d"), "<u2").tofile(tmp_path / "d.bin")
    return {
        "a": {"path": tmp_path / "a.jsonl", "weight": 1},
        "b": {
            "path": tmp_path / "b.parquet",
            "weight": 1,
            "grain_file_type": "Parquet",
            "train_data_columns": "content",
        },
        "c": {"path": tmp_path / "c.idx", "weight": 1, "grain_file_type": "mmap"},
        "d": {"path": tmp_path / "d.bin", "weight": 1, "dataset_type": "olmo_grain", "num_epoch": 2},
    }


def test_sources_of_different_formats_mix(of_all_formats, tmp_path):
    found = read(loader(4, **mixture(tmp_path, **of_all_formats), mixture_unit="tokens"), 10)
    assert tokens_by_row(found, "abcd").sum(0).tolist() == [320] * 4
    del of_all_formats["d"]
    rows = tokens_by_row(read(loader(4, **mixture(tmp_path, **of_all_formats))), "abc")
    assert rows.sum(0).tolist() == [50 * 16] * 3 and (rows > 0).sum(1).max() == 2


def test_prepared_sources_keep_their_names_and_limits(of_all_formats, tmp_path, capsys):
    of_all_formats["a"] |= {"num_epoch": 2, "weight": 2}
    settings = TEXT | mixture(tmp_path, **of_all_formats) | {"mixture_unit": "tokens"}
    prepare_data.main([None, *arguments(**TINY | settings, prepared_data_dir=tmp_path / "tokens")])
    printed = dict(word.split("=") for word in shlex.split(capsys.readouterr().out))
    assert list(json.loads((tmp_path / "tokens/mixture.json").read_text())) == [*"abcd"]
    assert inputs(read(loader(4, **settings | printed))) == inputs(read(loader(4, **settings)))


def test_prepare_data_says_what_it_leaves_unprepared(of_all_formats, tmp_path, capsys):
    settings = TINY | TEXT | {"prepared_data_dir": tmp_path / "tokens"}
    with pytest.raises(InputError, match="every source has token ids"):
        prepare_data.main([None, *arguments(**settings | mixture(tmp_path, c=of_all_formats["c"]))])
    held_out = {"grain_eval_files": tmp_path / "ids.jsonl", "tokenize_eval_data": False}
    prepare_data.main([None, *arguments(**settings | held_out, grain_train_files=tmp_path / "a.jsonl")])
    assert "the held-out data is not prepared" in capsys.readouterr().err


def test_small_sources_are_read_an_epoch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(data_shards, "SMALL_CHARACTERS", 10**9)
    files = ";".join(f"{numbered(tmp_path / str(n), range(1000 + 40 * n, 1040 + 40 * n))},1" for n in range(10))
    first = texts(read(loader(1, grain_train_files=files, num_epoch=10**6, max_target_length=40), 50))
    assert sorted(first) == [str(number) for number in range(1000, 1400)]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({"path": 5}, {}, "A path can be a list"),
        ({"num_epoch": 0}, {}, r"num_epoch=0 \(for a in .*mixture.json\)"),
        ({"grain_file_type": "csv"}, {}, "csv"),
        ({"olmo_token_dtype": "uint16"}, {}, "is for token files"),
        ({"grain_file_type": "text", "tokenize_train_data": False}, {}, "for a in .* needs a format with token ids"),
        ({"train_data_columns": ["text", "more"]}, {}, "for a in .* has two fields"),
        ({}, {"mixture_phases": "[{step: 5, weights: {aa: 1}}]"}, "names aa, which is no source. Did you mean a"),
        ({}, {"mixture_phases": "[{step: 5, weights: {a: 0}}]"}, "no source with a weight above 0"),
        ({}, {"mixture_phases": "[{step: 5, weights: {a: -1}}]"}, r"mixture_phases.*\(at weights: a\)"),
        ({}, {"mixture_phases": "[{steps: 5, weights: {a: 1}}]"}, r"mixture_phases.*\(at steps\)"),
        ({}, {"mixture_phases": "[{step: 5, weights: {a: 1}}, {tokens: 9, weights: {a: 1}}]"}, "each phase a step"),
        ({}, {"mixture_phases": "[{step: 5, weights: {a: 1}}, {step: 4, weights: {a: 1}}]"}, "rising order"),
    ],
)
def test_a_bad_mixture_is_named(source, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        loader(1, **mixture(tmp_path, a={"path": numbered(tmp_path / "a", range(9)), "weight": 1} | source), **settings)
