"""eval_fraction holds out documents by their content: the same ones in any file, source, form and stage."""

import json
import shlex

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from maxtext import eval as eval_command
from maxtext import inspect_data, prepare_data
from maxtext.data import held_out_documents
from maxtext.data.loader import Loader
from maxtext.data.mixing.usage import Meter
from maxtext.data.readers import blocks
from maxtext.errors import InputError
from tests.utils.sources import TEXT, inputs, is_held_out, loader, mixture, read, texts
from tests.utils.test_helpers import TINY, arguments, run_arguments, tiny_config, train, write_documents

DOCUMENTS = [f"text {number}" for number in range(120)]

HELD_OUT = sorted(text for text in DOCUMENTS if is_held_out(text, 0.2))
TRAINED = sorted(set(DOCUMENTS) - set(HELD_OUT))


def scored(size=4, **settings):
    return texts(read(Loader(tiny_config(**TEXT | settings), "eval", size)))


@pytest.fixture
def data(tmp_path):
    return {"grain_train_files": write_documents(tmp_path / "a.jsonl", DOCUMENTS), "eval_fraction": 0.2}


@pytest.mark.parametrize("settings", [{}, {"data_shuffle_seed": 7, "document_streams": 2}, {"packing_window": "fixed"}])
def test_each_document_is_either_trained_on_or_scored(data, settings):
    training = loader(4, **data, **settings)
    reads = list(training.reads({}))
    assert sorted(texts([each[:2] for each in reads])) == TRAINED
    assert sorted(scored(**data, **settings)) == HELD_OUT
    meter = Meter(training.sources, {})
    meter.add(np.concatenate([each.usage for each in reads]))
    assert meter.epochs.tolist() == [1]


def test_hosts_and_restarts_read_the_same_batches(data):
    training = loader(4, **data, document_streams=2)
    whole = read(training, 6)
    assert inputs(read(training, 3, whole[2][1])) == inputs(whole[3:])
    assert inputs(read(training, 6, own=[2, 3])) == [batch[2:] for batch in inputs(whole)]


def test_copies_in_other_formats_and_sources_are_held_out_too(data, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SMALL_BYTES", 0)  # Parquet is then read by row groups.
    (tmp_path / "my [files]/below").mkdir(parents=True)
    for number, text in enumerate(DOCUMENTS):
        (tmp_path / f"my [files]/below/{number}.txt").write_bytes(f"\ufeff{text}\r\n".encode())
    parquet.write_table(pyarrow.table({"text": DOCUMENTS[::-1]}), tmp_path / "b.parquet", row_group_size=7)
    settings = mixture(
        tmp_path,
        lines={"path": data["grain_train_files"], "weight": 1},
        files={"path": tmp_path / "my [files]", "weight": 1, "grain_file_type": "text"},
        table={"path": tmp_path / "b.parquet", "weight": 1, "grain_file_type": "parquet"},
    )
    settings |= {"eval_fraction": 0.2}
    assert sorted(map(str.strip, texts(read(loader(4, **settings))))) == sorted(3 * TRAINED)
    assert sorted(map(str.strip, scored(**settings))) == sorted(3 * HELD_OUT)


def test_a_conversation_is_held_out_in_any_of_its_forms(tmp_path):
    turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": text}] for text in DOCUMENTS]
    records = [{"messages": each} for each in turns] + [{"prompt": "q", "completion": text} for text in DOCUMENTS]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    template = "<s>{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    settings = {"grain_train_files": tmp_path / "chat.jsonl", "use_sft": True, "chat_template": template}
    held_out = [f"q{text}" for text in DOCUMENTS if is_held_out(f"q{text}", 0.2)]
    assert sorted(scored(**settings, eval_fraction=0.2)) == sorted(2 * held_out)
    trained = set(texts(read(loader(4, **settings, eval_fraction=0.2))))
    assert trained == {f"q{text}" for text in DOCUMENTS} - set(held_out)


def test_prepared_shards_hold_out_the_documents_that_their_text_does(data, tmp_path, capsys):
    def prepared(**settings):
        prepare_data.main([None, *arguments(**TINY | TEXT | data | settings, prepared_data_dir=tmp_path / "tokens")])
        return dict(word.split("=") for word in shlex.split(capsys.readouterr().out))

    assert sorted(scored(**prepared(eval_fraction=0), eval_fraction=0.2)) != HELD_OUT
    assert "no .hashes file" in capsys.readouterr().err
    printed = prepared()
    assert sorted(scored(**printed)) == HELD_OUT
    assert sorted(texts(read(loader(4, **printed | {"grain_train_files": tmp_path / "tokens/train-*"})))) == TRAINED
    assert set(scored(**printed | {"eval_fraction": 0.1})) == {text for text in DOCUMENTS if is_held_out(text, 0.1)}


def test_eval_steps_end_the_search_early_and_reach_every_source(tmp_path):
    files = [write_documents(tmp_path / name, [f"{name} {n}" for n in range(2000)]) for name in "ab"]
    config = tiny_config(**TEXT, grain_train_files=f"{files[0]},9;{files[1]},1", eval_fraction=0.2, eval_steps=1)
    data = Loader(config, "eval", 4)
    assert len(data.sources[0]) <= 4 * config.max_target_length * 8 / len("a 10")
    assert {text[0] for text in texts(read(data))} == {"a", "b"}


def test_a_large_corpus_is_searched_in_part_unless_eval_steps_ask_for_more(data, monkeypatch, capsys):
    monkeypatch.setattr(held_out_documents, "SEARCHED_DOCUMENTS", 40)
    monkeypatch.setattr(held_out_documents, "FEWEST_FOUND", 12)
    found = scored(**data)
    assert "among 60 of the 120" in capsys.readouterr().err
    assert set(found) < set(HELD_OUT) and len(found) == pytest.approx(len(HELD_OUT) / 2, abs=5)
    assert scored(2, **data, data_shuffle_seed=7) == found
    assert sorted(scored(**data, eval_steps=1000)) == HELD_OUT


def test_inspect_data_counts_what_is_left(data, tmp_path):
    inspect_data.main([None, *arguments(**TINY | TEXT | data | {"steps": 1000}, report_file=tmp_path / "data.json")])
    (source,) = json.loads((tmp_path / "data.json").read_text())["sources"].values()
    expected = (len(HELD_OUT), sum(len(text) + 1 for text in TRAINED), 1)
    assert (source["held_out_documents"], source["tokens"], source["epochs"]) == expected


def test_a_fraction_that_holds_out_nothing_names_one_that_does(data):
    with pytest.raises(InputError, match="holds out none of the 120 document") as error:
        scored(**data | {"eval_fraction": 1e-9})
    enough = float(str(error.value).partition("Raise it to ")[2].split()[0])
    assert any(is_held_out(text, enough) for text in DOCUMENTS)
    assert not any(is_held_out(text, 0.9 * enough) for text in DOCUMENTS)


def test_what_cannot_be_split_is_refused(data, tmp_path):
    tokens = {"path": "a.npy", "weight": 1, "dataset_type": "olmo_grain"}
    for settings, message in [
        ({"grain_eval_files": "b.jsonl"}, "eval_fraction and grain_eval_files"),
        ({"dataset_type": "olmo_grain", "olmo_train_files": "a.npy"}, "eval_fraction holds out documents"),
        (mixture(tmp_path, ids=tokens) | {"grain_train_files": ""}, "ids has token files"),
        ({"grain_train_files": write_documents(tmp_path / "b", HELD_OUT)}, "leaves none of the"),
        ({"eval_fraction": 1}, "less than 1"),
    ]:
        with pytest.raises(InputError, match=message):
            loader(4, **data | settings)


@pytest.mark.slow
def test_a_run_scores_its_held_out_documents_and_later_jobs_keep_them_out(data, tmp_path, capsys):
    last = train(tmp_path, **TEXT | data, steps=2)[-1]  # It has no eval_interval.
    assert last["eval/total_weights"] == sum(len(text) + 1 for text in HELD_OUT)
    run, report = tmp_path / "run", tmp_path / "scores.json"
    eval_command.main([None, *arguments(load_parameters_path=run, eval_fraction=0.2, report_file=report)])
    assert json.loads(report.read_text())["eval/avg_loss"] == pytest.approx(last["eval/avg_loss"], rel=1e-5)

    def inspect(**settings):
        inspect_data.main([None, *run_arguments(tmp_path, **TEXT | data | {"steps": 4} | settings)])
        return capsys.readouterr().err

    with pytest.raises(InputError, match=r"was trained with eval_fraction=0\.2"):
        train(tmp_path, **TEXT | data | {"eval_fraction": 0.3}, steps=4)
    later = {"run_name": "later", "load_parameters_path": run}
    for settings in (later, {"allow_data_change": True}):
        with pytest.raises(InputError, match=r"Set eval_fraction=0\.2, or train_on_eval_files=true"):
            inspect(**settings, eval_fraction=0)
        inspect(**settings, eval_fraction=0, train_on_eval_files=True)
        assert "may have seen documents" in inspect(**settings, eval_fraction=0.3)
