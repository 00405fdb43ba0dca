"""Held-out data stays out of training, and is the same whatever the training batch."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from maxtext.checkpoint import auto_keys, manifest, migrations
from maxtext.configs.data_settings import perplexity_files
from maxtext.data.loader import Loader
from maxtext.data.readers import megatron
from maxtext.errors import InputError
from maxtext.evaluation.evaluator import Evaluator
from maxtext.evaluation.named import open_sets_and_tasks
from tests.utils.test_helpers import program, text_settings, tiny_config, write_documents

TEXT = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes"}


def trained_on(**settings):
    return [[Path(file.name).name for file in x.files] for x in Loader(tiny_config(**settings), "train", 1).sources]


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in "ab":
        write_documents(f"data/{name}.jsonl", [name * 9])
    os.symlink("data/b.jsonl", "soft.jsonl")
    os.link("data/b.jsonl", "hard.jsonl")


@pytest.mark.parametrize("spelling", ["data/b.jsonl", "./data/../data/[b]*", "soft.jsonl", "hard.jsonl"])
@pytest.mark.parametrize("key", ["grain_eval_files", "eval_sets", "eval_tasks"])
def test_a_held_out_file_is_left_out_by_any_name(texts, key, spelling, capsys):
    held_out = {key: spelling if key == "grain_eval_files" else f"web={spelling}"}
    assert trained_on(**TEXT, **held_out, grain_train_files="data/*") == [["a.jsonl"]]
    assert "left out of training" in capsys.readouterr().err


def test_a_source_of_held_out_files_alone_is_refused_unless_that_is_asked_for(texts):
    sources = {"all": {"path": "data/*", "weight": 1}, "b": {"path": "data/b.jsonl", "weight": 1}}
    Path("mixture.json").write_text(json.dumps(sources))
    settings = TEXT | {"grain_train_mixture_config_path": "mixture.json", "grain_eval_files": "soft.jsonl"}
    with pytest.raises(InputError, match="has only data that is held out"):
        trained_on(**settings)
    assert trained_on(**settings, train_on_eval_files=True) == [["a.jsonl", "b.jsonl"], ["b.jsonl"]]


def test_megatron_and_hugging_face_files_are_left_out(texts):
    for name in "ab":
        megatron.write(Path(f"data/{name}.idx"), Path(f"data/{name}.bin"), [np.arange(9)], 264)
    ids = {"dataset_type": "grain", "grain_file_type": "mmap", "grain_train_files": "data"}
    assert trained_on(**ids, grain_eval_files="data/a") == [["b.bin"]]
    hf = {"dataset_type": "hf", "hf_path": "json", "hf_train_files": "data/*.jsonl", "tokenizer_type": "bytes"}
    assert trained_on(**hf, hf_eval_files="soft.jsonl") == [["a.jsonl"]]


@pytest.mark.parametrize("splits", ["train train", "train train[:9]", "train[:90%] train[80%:]", "a+b b[-5:]"])
@pytest.mark.parametrize("files", ["", "en/*.parquet"])
def test_a_split_that_is_trained_on_is_refused(splits, files):
    settings = dict(zip(("train_split", "hf_eval_split"), splits.split(), strict=True), hf_train_files=files)
    with pytest.raises(InputError, match="is not held out"):
        trained_on(dataset_type="hf", hf_path="absent", tokenizer_type="bytes", eval_interval=1, **settings)


@pytest.mark.parametrize("held_out", [{"olmo_eval_files": "a.npy"}, {"olmo_ppl_eval_files": "web=a.npy"}])
def test_a_token_file_is_left_out_with_its_mask(texts, held_out):
    for name, count in (("a", 32), ("b", 64)):
        np.save(name, np.arange(count, dtype=np.uint16))
        np.save(f"data/{name}", np.ones(count, bool))
    files = {"olmo_train_files": "*.npy", "olmo_label_mask_files": "data/*.npy"}
    assert trained_on(dataset_type="olmo_grain", **files, **held_out) == [["b.npy"]]


def test_a_set_of_text_is_tokenized_although_other_held_out_data_has_ids(texts):
    Path("web.txt").write_text("abc")
    settings = TEXT | {"grain_train_files": "data/*", "tokenize_eval_data": False, "eval_sets": "web=web.txt"}
    (request,) = open_sets_and_tasks(tiny_config(**settings))["web"].requests
    assert request.continuation.tolist() == [*b"abc", 257]


def test_a_perplexity_set_is_found_under_any_name_that_it_can_have():
    found = perplexity_files("my web = a.npy, data/year=2024/*,")
    assert found == [("my web", "a.npy"), ("", "data/year=2024/*")]


def scored(**settings):
    """The held-out sequences, in order."""
    batches = Evaluator(program(tiny_config(**settings))).evaluations["held-out data"].batches()
    return [row.tolist() for batch in batches for row in batch.targets[batch.padding_mask.any(1)]]


@pytest.mark.parametrize("synthetic", [False, True])
def test_eval_steps_scores_the_same_sequences_with_any_batch(tmp_path, synthetic):
    files = text_settings(tmp_path) | {"grain_eval_files": text_settings(tmp_path, 400, 1)["grain_train_files"]}
    settings = ({} if synthetic else files) | {"eval_interval": 1, "eval_steps": 2}
    wanted = scored(**settings)
    assert len(wanted) == 128
    assert scored(**settings, per_device_batch_size=3, global_batch_size=6) == wanted
    assert scored(**settings, per_device_batch_size=200) == wanted
    assert scored(**settings, eval_per_device_batch_size=5, eval_global_batch_size=64) == wanted
    assert len(scored(**settings, eval_per_device_batch_size=5)) == 10  # As in MaxText.


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"gradient_accumulation_steps": 3}, 8), ({"global_batch_size": 24}, 24), ({"eval_per_device_batch_size": 3}, 6)],
)
def test_a_run_that_began_without_these_keys_goes_on_as_it_began(tmp_path, settings, rows):
    config = tiny_config(eval_interval=1, eval_steps=2, run_name="run", base_output_directory=tmp_path, **settings)
    on_two_devices = config.model_copy(update={"gradient_accumulation_steps": 3})
    keys = "eval_global_batch_size", "train_on_eval_files", "skip_steps_without_targets"
    own = auto_keys.resolve(
        config,
        manifest.Checkpoint(
            config.checkpoint_dir / "0", on_two_devices, {}, 24, implied_settings=migrations.FORMAT_2_DATA_RULES
        ),
    )
    assert [own[key] for key in keys] == [rows, True, False]
    branch = auto_keys.resolve(
        config,
        manifest.Checkpoint(
            tmp_path / "parent/0", on_two_devices, {}, 24, implied_settings=migrations.FORMAT_2_DATA_RULES
        ),
    )
    assert [branch[key] for key in keys[1:]] == [False, True]


def test_held_out_data_with_no_target_is_refused_when_it_is_opened(tmp_path):
    held_out = {"grain_eval_files": write_documents(tmp_path / "short.jsonl", ["a", "b"]), "eval_interval": 1}
    with pytest.raises(InputError, match="grain_eval_files has no token to predict"):
        Evaluator(program(tiny_config(**text_settings(tmp_path), **held_out, add_bos=False, add_eos=False)))
