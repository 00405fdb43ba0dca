"""train_tokenizer: what it learns from, what it writes, and what it refuses."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from maxtext import export, generate, inspect_data, train_tokenizer
from maxtext.errors import InputError
from tests.utils.sources import is_held_out, mixture
from tests.utils.test_helpers import arguments, run_arguments, train, write_documents

ODD_TEXT = "  Tabs\tand\r\nlines, cafe\u0301 or café, 日本語 🙂 \x00 1234567 "
CHAT = '["<|im_start|>", "<|im_end|>"]'
JOB = {"dataset_type": "grain", "grain_file_type": "text", "grain_train_files": "files", "tokenizer_path": "new.json"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("files").mkdir()
    for number, part in enumerate((json.__doc__ + os.__doc__).split("\n\n")):
        Path(f"files/{number}.txt").write_text(part + ".")


def made(**settings):
    settings = JOB | {"vocab_size": 300} | settings
    train_tokenizer.main([None, *arguments(**settings)])
    return Tokenizer.from_file(settings["tokenizer_path"])


def test_the_tokenizer_has_the_size_and_the_tokens_asked_for_and_loses_nothing():
    settings = {"tokenizer_special_tokens": CHAT, "tokenizer_added_tokens": "<think>"}
    tokenizer = made(**settings)
    assert sorted(tokenizer.get_vocab().values()) == [*range(300)]
    assert tokenizer.encode("<|end_of_text|><|im_start|><|im_end|><think>").ids == [295, 296, 297, 298, 299]
    assert tokenizer.decode(tokenizer.encode(ODD_TEXT + "<think><|im_end|>").ids) == ODD_TEXT + "<think>"
    made(**settings, tokenizer_path="again.json", data_shuffle_seed=5)
    assert Path("again.json").read_bytes() == Path("new.json").read_bytes()


@pytest.mark.parametrize(("unit", "weights", "merged"), [("tokens", (3, 1), "aa"), ("documents", (2, 1), "bb")])
def test_the_sample_is_bounded_and_follows_the_weights(unit, weights, merged, tmp_path, capsys):
    write_documents("a", ["aa"] * 5)
    Path("b").write_text((json.dumps({"prompt": "bb\nbb\nbb", "completion": "bb"}) + "\n") * 5000)
    sources = mixture(
        tmp_path, a={"path": "a", "weight": weights[0]}, b={"path": "b", "weight": weights[1], "use_sft": True}
    )
    settings = {"grain_file_type": "jsonl", "grain_train_files": "", "mixture_unit": unit, "vocab_size": 259}
    assert made(**settings | sources, tokenizer_sample_bytes="3k").id_to_token(256) == merged
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    sizes = [int(row[1].replace(",", "")) for row in rows]
    assert sizes == pytest.approx([2250, 750] if unit == "tokens" else [800, 2200], abs=11)
    assert [row[3] for row in rows] == (["2.00", "1.00"] if merged == "aa" else ["1.00", f"{11 / 7:.2f}"])


def test_held_out_text_is_not_learned_and_a_small_corpus_is_reported(capsys):
    words = [first + second for first in "abcdef" for second in "uvwxyz"]
    write_documents("a.jsonl", words)
    write_documents("b.jsonl", ["qq"])
    settings = {"grain_file_type": "jsonl", "grain_train_files": "*.jsonl", "eval_sets": "b=b.jsonl"}
    learned = {token for token in made(**settings, eval_fraction=0.3).get_vocab() if len(token) == 2}
    assert learned == {word for word in words if not is_held_out(word, 0.3)}
    assert f"only {258 + len(learned)} of vocab_size=300" in capsys.readouterr().err


def test_added_tokens_follow_the_old_ids_and_the_tokenizers_settings_come_along():
    old = made(tokenizer_path="old/tokenizer.json")
    Path("old/tokenizer_config.json").write_text('{"eos_token": "<|end_of_text|>", "added_tokens_decoder": {}}')
    settings = {"base_tokenizer_path": "old", "tokenizer_special_tokens": CHAT}
    with pytest.raises(InputError, match="Set vocab_size to 302 or more"):
        made(**settings)
    with pytest.raises(InputError, match="in a new folder"):
        made(**settings, vocab_size=302)
    new = made(**settings, vocab_size=302, tokenizer_path="chat/tokenizer.json")
    assert new.get_vocab() == old.get_vocab() | {"<|im_start|>": 300, "<|im_end|>": 301}
    assert new.encode(ODD_TEXT).ids == old.encode(ODD_TEXT).ids
    stored = json.loads(Path("chat/tokenizer_config.json").read_text())
    assert (stored["eos_token"], stored["added_tokens_decoder"]["301"]["content"]) == ("<|end_of_text|>", "<|im_end|>")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_path": "files/0.txt", "tokenizer_type": "huggingface"}, "exists"),
        ({"tokenizer_path": "files", "tokenizer_type": "huggingface"}, "must be a new file"),
        ({"tokenizer_path": "files/below/new.json"}, "would train on it"),
        ({"tokenizer_path": ""}, "needs the name of a new file"),
        ({"tokenizer_type": "bytes"}, "Set tokenizer_type=huggingface"),
        ({"vocab_size": 257}, "Set it to 258 or more"),
        ({"dataset_type": "synthetic"}, "needs text"),
        ({"grain_file_type": "mmap"}, "has token ids"),
        ({"grain_train_files": "files/0.txt", "eval_fraction": 0.999999}, "leaves none"),
        ({"eos_token_id": 2}, "eos_token_id=auto"),
        ({"tokenizer_special_tokens": "<a>,<b>"}, "is not one token"),
        ({"tokenizer_special_tokens": "[</s>, <eos>]"}, "both usual names of EOS"),
        ({"tokenizer_special_tokens": "a"}, "an ordinary token already"),
        ({"tokenizer_added_tokens": "café"}, "would be decoded as"),
        ({"base_tokenizer_path": "absent.json"}, "base_tokenizer_path=absent.json has no"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(settings, message):
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(InputError, match=message):
        made(**settings)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.needs_torch
def test_the_config_trains_with_it_and_with_added_tokens_and_transformers_reads_the_export(tmp_path):
    made()
    job = JOB | {"vocab_size": 303, "steps": 1}
    train(tmp_path, **job)
    generate.main([None, *run_arguments(tmp_path, **job, prompt="JSON", max_new_tokens=2)])
    added = {"tokenizer_special_tokens": CHAT, "tokenizer_added_tokens": "JSON", "tokenizer_path": "chat.json"}
    later = job | added | {"run_name": "later", "metrics_file": "", "load_parameters_path": tmp_path / "run"}
    with pytest.raises(InputError, match="run train_tokenizer with that tokenizer as base_tokenizer_path"):
        inspect_data.main([None, *run_arguments(tmp_path, **later | {"tokenizer_path": "new.json"})])
    made(
        **added | {"tokenizer_special_tokens": "[<a>, <b>, <c>, <d>]", "tokenizer_path": "large.json"},
        base_tokenizer_path="new.json",
        vocab_size=310,
    )
    with pytest.raises(InputError, match="resize_token_embeddings"):
        settings = {"vocab_size": 310, "tokenizer_path": "large.json", "tokenizer_special_tokens": "none"}
        inspect_data.main([None, *run_arguments(tmp_path, **later | settings)])
    tokenizer = made(**added, base_tokenizer_path="new.json", vocab_size=303)
    train(tmp_path, **later)
    export.main([None, "later", "exported"])

    text = f"<|im_start|>{ODD_TEXT}JSON<|im_end|>"
    program = (
        "import json, sys, transformers; tokenizer = transformers.AutoTokenizer.from_pretrained('exported');"
        "ids = tokenizer(json.load(sys.stdin)).input_ids;"
        "print(json.dumps([ids, tokenizer.decode(ids[1:]), tokenizer.eos_token_id]))"
    )
    output = subprocess.check_output([os.environ["TORCH_PYTHON"], "-c", program], input=json.dumps(text), text=True)
    assert json.loads(output) == [tokenizer.encode(text).ids, text, 299]
