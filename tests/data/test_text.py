import gzip
import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import tokenizers

from maxtext.data import streams
from maxtext.data.batch import assemble
from maxtext.data.loader import Loader
from maxtext.data.readers import jsonl
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.utils.test_helpers import text_settings, tiny_config, write_documents

BOS, EOS = 256, 257


def loader(path, size=1, **settings):
    text = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes", "grain_train_files": path}
    return Loader(tiny_config(**text | settings), "train", size)


def batches(source, cursor=None):
    return [batch for batch, _ in source.batches(cursor or {})]


def targets(source):
    return [int(token) for batch in batches(source) for token in batch.targets[batch.loss_mask]]


def test_positions_start_again_in_each_document():
    batch = assemble([[np.array([5, 0, EOS, 8]), np.array([1, 2, 0])]], 2, 6, packed=True)
    assert batch.inputs[0].tolist() == [5, 0, EOS, 1, 2, 0]
    assert batch.targets[0].tolist() == [0, EOS, 8, 2, 0, 0]
    assert batch.positions[0].tolist() == [0, 1, 2, 0, 1, 0]
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 0], [0] * 6]
    assert batch.loss_mask.sum(axis=1).tolist() == [5, 0]


def test_a_long_document_is_split_unless_truncation_is_asked_for(tmp_path):
    text = "abcdefghijklmnopqrstuvwxy"
    path = write_documents(tmp_path / "long.jsonl", [text])
    settings = {"max_target_length": 8, "enable_data_shuffling": False}
    assert targets(loader(path, **settings)) == [*text.encode(), EOS]
    assert targets(loader(path, use_truncation=True, **settings)) == [*b"abcdefgh"]


@pytest.mark.parametrize(("settings", "most"), [({}, 32), ({"max_segments_per_seq": 2}, 2), ({"packing": False}, 1)])
def test_every_pair_of_tokens_is_trained_on_once_an_epoch(settings, most, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_CHARACTERS", 300)
    path = text_settings(tmp_path)["grain_train_files"]
    documents = [[BOS, *json.loads(line)["text"].encode(), EOS] for line in path.read_text().splitlines()]
    wanted = Counter(pair for tokens in documents * 2 for pair in pairwise(tokens))
    got = batches(loader(path, 5, num_epoch=2, **settings))
    assert (
        Counter(pair for b in got for pair in zip(b.inputs[b.loss_mask], b.targets[b.loss_mask], strict=True)) == wanted
    )
    assert all(batch.segments is None or batch.segments.max() <= most for batch in got)


def test_each_epoch_is_another_complete_permutation(tmp_path):
    path = write_documents(tmp_path / "eight.jsonl", "abcdefgh")
    seen = bytes(targets(loader(path, num_epoch=2, packing=False, add_eos=False))).decode()
    assert sorted(seen[:8]) == sorted(seen[8:]) == list("abcdefgh")
    assert seen[:8] != seen[8:]
    assert bytes(targets(loader(path, num_epoch=2, packing=False, add_eos=False, data_shuffle_seed=1))).decode() != seen


def test_a_fresh_loader_continues_from_any_cursor_and_at_any_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_CHARACTERS", 200)
    path = text_settings(tmp_path, count=20)["grain_train_files"]
    whole = list(loader(path, 3, num_epoch=2).batches({}))
    rows = [batch.inputs[batch.loss_mask.any(axis=1)] for batch, _ in whole]
    for done, (_, cursor) in enumerate(whole[:-1], start=1):
        rest = batches(loader(path, 1, num_epoch=2), json.loads(json.dumps(cursor)))
        np.testing.assert_array_equal(np.concatenate([batch.inputs for batch in rest]), np.concatenate(rows[done:]))


@pytest.mark.parametrize("file_type", ["jsonl", "text"])
def test_a_file_as_windows_saves_it_or_gzipped_is_the_same_data(file_type, tmp_path):
    clean = '{"text": "caf\u00e9"}\n{"text": "b"}\n'
    messy = "\ufeff" + clean.replace("\n", "\r\n\r\n" if file_type == "jsonl" else "\r\n")
    (tmp_path / "clean").write_text(clean, "utf-8")
    (tmp_path / "messy [1]").write_bytes(messy.encode())
    (tmp_path / "messy.GZ").write_bytes(gzip.compress(messy.encode()))
    first, *others = (loader(tmp_path / name, grain_file_type=file_type) for name in ("clean", "messy [1]", "messy.GZ"))
    for other in others:
        assert (targets(other), other.identity) == (targets(first), first.identity)


@pytest.mark.parametrize("file_type", ["jsonl", "text"])
def test_a_file_that_changes_during_a_run_stops_it(file_type, tmp_path):
    source = loader(write_documents(tmp_path / "a", ["old"]), grain_file_type=file_type)
    write_documents(tmp_path / "a", ["newer"])
    with pytest.raises(InputError, match="has changed"):
        batches(source)


def test_a_file_that_changes_is_indexed_again(tmp_path):
    for text in ("ab", "c"):
        assert targets(loader(write_documents(tmp_path / "a.jsonl", [text]))) == [*text.encode(), EOS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "holds no text"),
        ("a.jsonl", b'\n{"text": ""}\n', "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2, is not valid JSON"),
        ("a.jsonl", b'{"Text": "a"}\n', r"\['Text'\]; train_data_columns"),
        ("a.jsonl", b'{"text": 5}\n', "line 1, has no text"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', "UTF-8"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "surrogate pair"),
        ("a.jsonl", b'{"text": "' + b"a" * 2000 + b'"}\n', "limit"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "gzip"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused_at_the_start(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_DOCUMENT_BYTES", 1999)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        loader(tmp_path / name)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"grain_train_files: no file matches .*\*.jsonl"):
        loader(tmp_path / "*.jsonl")


@pytest.fixture
def word_tokenizer(tmp_path):
    """Settings for a tokenizer whose own template adds BOS, which truncates, and in which `!` is id 0."""
    vocabulary = {"!": 0, "Hi": 1, "<s>": 2, "</s>": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="!"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return {"tokenizer_type": "huggingface", "tokenizer_path": tmp_path}


def test_id_0_and_an_inner_eos_are_ordinary_tokens(word_tokenizer, tmp_path):
    (batch,) = batches(loader(write_documents(tmp_path / "a.jsonl", ["Hi!</s>Hi!"]), **word_tokenizer))
    assert batch.inputs[batch.loss_mask].tolist() == [2, 1, 0, 3, 1, 0]
    assert batch.targets[batch.loss_mask].tolist() == [1, 0, 3, 1, 0, 3]
    assert batch.segments.max() == 1


def test_tokenizer_config_names_the_special_tokens(word_tokenizer, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": null, "eos_token": {"content": "<s>"}}')
    assert Tokenizer(tiny_config(**word_tokenizer)).documents(["Hi"])[0].tolist() == [1, 2]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": null}')
    with pytest.raises(InputError, match="eos_token_id"):
        Tokenizer(tiny_config(**word_tokenizer))


def test_a_tokenizer_beyond_the_vocabulary_is_refused(word_tokenizer):
    with pytest.raises(InputError, match="ids up to 3, beyond vocab_size=3"):
        Tokenizer(tiny_config(vocab_size=3, **word_tokenizer))
    with pytest.raises(InputError, match="Set vocab_size to 258"):
        Tokenizer(tiny_config(vocab_size=256, tokenizer_type="bytes"))
    bare = {"vocab_size": 256, "tokenizer_type": "bytes", "add_bos": False, "add_eos": False}
    with pytest.raises(InputError, match="predicted from the id 257, beyond vocab_size=256"):
        _ = Tokenizer(tiny_config(**bare)).opening
    assert Tokenizer(tiny_config(**bare, eos_token_id=10)).opening == 10
