"""The commands agree on a run's tokenizer, chat template and starting point."""

import json
import math
import shutil

import pytest
import tokenizers

from maxtext import eval as evaluate
from maxtext import export, generate, inspect_data, launch, prepare_data
from maxtext.checkpoint import manifest, record, weights_source
from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.convert.huggingface.tokenizer import files as hf_tokenizer
from maxtext.errors import InputError
from maxtext.resume import tokenization
from maxtext.resume.saved_tokenizer import tokenizer_to_save
from maxtext.tools.preflight.job import check_files
from maxtext.tools.preflight.view import VisibleFiles
from tests.utils.test_helpers import GOLDENS, arguments, records, text_settings, tiny_config, train

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"


def write_tokenizer(folder, shift=0, more=()):
    """Writes a tokenizer in which byte b has the id b + shift, modulo 256. Its own template adds no BOS."""
    spellings = hf_tokenizer.byte_spellings()
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: (n + shift) % 256 for n, x in enumerate(spellings)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>", *more])
    folder.mkdir()
    made.save(str(folder / "tokenizer.json"))
    return {"tokenizer_type": "huggingface", "tokenizer_path": folder}


def prepared(folder, tokenizer):
    settings = text_settings(folder) | tokenizer | {"vocab_size": 264, "prepared_data_dir": folder / "tokens"}
    prepare_data.main([None, *arguments(**settings)])
    return {"dataset_type": "grain", "grain_file_type": "mmap", "grain_train_files": folder / "tokens/train-*.idx"}


def scored(folder, *words, **settings):
    evaluate.main([None, *words, *arguments(report_file=folder / "report.json", **settings)])
    return json.loads((folder / "report.json").read_text())


def configured(*words, **settings):
    return weights_source.configured([None, *words, *arguments(**settings)], run_first=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains a Hugging Face model_name on another tokenizer's shards, and scores it on conversations and a set."""
    folder = tmp_path_factory.mktemp("record")
    write_tokenizer(folder / "source")
    fields = config_json.describe(tiny_config(base_num_decoder_layers=1)).fields | {"pad_token_id": 3}
    (folder / "source/config.json").write_text(json.dumps(fields))
    own = write_tokenizer(folder / "own", shift=1)
    shards = prepared(folder, own)
    chats = [[{"role": "user", "content": "a" * n}, {"role": "assistant", "content": "cat"}] for n in range(1, 5)]
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    (folder / "taught.jsonl").write_text((folder / "chat.jsonl").read_text().replace("aa", "ab"))
    (folder / "chat.jinja").write_text(TEMPLATE)
    mixture = {"web": {"path": str(shards["grain_train_files"]), "grain_file_type": "mmap", "use_sft": False}}
    mixture |= {"chat": {"path": str(folder / "taught.jsonl"), "num_epoch": 99}}
    (folder / "mixture.json").write_text(json.dumps({name: x | {"weight": 1} for name, x in mixture.items()}))
    job = {"model_name": folder / "source", "tokenizer_path": folder / "own", "max_target_length": 32, "add_bos": True}
    job |= {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_eval_files": folder / "chat.jsonl"}
    job |= {"grain_train_mixture_config_path": folder / "mixture.json", "chat_template_path": folder / "chat.jinja"}
    job |= {"use_sft": True, "sft_train_on_completion_only": True, "z_loss_multiplier": 0.01}
    job |= {"eval_sets": f"web={folder / 'text0.jsonl'}", "eval_interval": 1, "per_device_batch_size": 4}
    train(folder, "steps=2", "learning_rate=0.03", "dtype=float32", "enable_tensorboard=false", **job)
    (folder / "own").rename(folder / "moved")
    (folder / "chat.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def on_shards(run, tmp_path):
    """Makes a checkpoint's manifest for a job on the run's shards, as this release or the one before would."""

    def write(released=False, **settings):
        shards = {"dataset_type": "grain", "grain_file_type": "mmap", "grain_train_files": run / "tokens/train-*.idx"}
        config = tiny_config(**shards | settings, base_output_directory=tmp_path, run_name="run")
        fingerprint, files = tokenizer_to_save(config, record.StartingPoint("random"))
        if released:
            files = {name: (run / "source" / name).read_bytes() for name in ("config.json", "tokenizer.json")}
        described = manifest.describe(config, {}, 4, files) | {"tokenizer": fingerprint}
        if released:
            described["format_version"] = 2
            del described["tokenizer"], described["implied_settings"]
        described["sources"] = [{"files": [[str(run / "tokens/train-00000.bin"), 60, ""]]}]
        step = tmp_path / "run/checkpoints/0"
        for name in ("manifest", "origin", "items"):
            (step / name).mkdir(parents=True)
        for name, content in {f"origin/{name}": content for name, content in files.items()}.items():
            (step / name).write_bytes(content)
        (step / manifest.MANIFEST).write_bytes(manifest.sealed(described, {}, {}))
        return config

    return write


def test_eval_gives_what_the_run_logged_though_its_tokenizer_and_template_have_changed(run, tmp_path):
    named = {"grain_eval_files": run / "chat.jsonl", "eval_sets": f"web={run / 'text0.jsonl'}"}
    found = scored(tmp_path, load_parameters_path=run / "run", **named, per_device_batch_size=4, vocab_size=264)
    logged = {name: value for name, value in records(run)[-1].items() if name.startswith("eval/")}
    assert {"eval/avg_loss", "eval/web/bits_per_byte"} <= logged.keys()
    assert {name: found[name] for name in logged} == pytest.approx(logged, rel=1e-5)


def test_the_export_has_the_tokenizer_and_the_template_of_training(run, tmp_path):
    with pytest.raises(InputError, match=r"trained with another tokenizer than .*source"):
        export.main([None, run / "run", tmp_path / "out", "--tokenizer", run / "source"])
    export.main([None, run / "run", tmp_path / "out"])
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (run / "moved/tokenizer.json").read_bytes()
    assert (tmp_path / "out/chat_template.jinja").read_text() == TEMPLATE
    assert json.loads((tmp_path / "out/config.json").read_text())["pad_token_id"] is None


@pytest.mark.parametrize("released", [False, True])
def test_a_run_on_shards_has_their_tokenizer_and_their_bos(released, on_shards, run, tmp_path):
    from maxtext.convert.huggingface.tokenizer.export import exported

    on_shards(released, model_name=run / "source", override_model_config=True, tokenizer_path=run / "moved")
    _, files = exported(record.of_weights(str(tmp_path / "run")), None)
    assert tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode()).encode("ab").ids == [256, 98, 99]
    config, source = configured(load_parameters_path=tmp_path / "run")
    tokenization.check_reading(config, source, generates=True)


@pytest.mark.parametrize("data", [{}, {"dataset_type": "olmo_grain", "olmo_train_files": "unread.npy"}])
def test_a_run_that_reads_no_text_keeps_the_tokenizer_that_it_names(data, run):
    config = tiny_config(model_name=run / "source", override_model_config=True, tokenizer_path=run / "moved", **data)
    _, files = tokenizer_to_save(config, record.StartingPoint("random"))
    assert files["tokenizer.json"] == (run / "moved/tokenizer.json").read_bytes()


def test_a_run_that_named_no_tokenizer_still_knows_that_of_its_shards(on_shards, run, tmp_path):
    on_shards()
    with pytest.raises(InputError, match="trained with another tokenizer"):
        export.main([None, tmp_path / "run", tmp_path / "out", "--tokenizer", run / "source"])
    with pytest.raises(InputError, match="trained with another tokenizer than tokenizer_type=bytes"):
        generate.main([None, f"load_parameters_path={tmp_path / 'run'}", "tokenizer_type=bytes"])


def test_a_stored_run_on_another_tokenizers_shards_resumes_and_is_not_exported_with_it(on_shards, run, tmp_path):
    config = on_shards(released=True, model_name=run / "source", override_model_config=True)
    tokenization.check_training(config, start := record.starting_point(config))
    assert start.kind == "own" and tokenizer_to_save(config, start).fingerprint is None
    with pytest.raises(InputError, match="trained with another tokenizer"):
        export.main([None, tmp_path / "run", tmp_path / "out"])


@pytest.mark.parametrize("named", ["train-*.idx", "train-00000", "train-00000.bin", ""])
def test_shards_are_refused_under_another_tokenizer(named, run, tmp_path):
    shards = {"dataset_type": "grain", "grain_file_type": "mmap", "grain_train_files": run / "tokens" / named}
    with pytest.raises(InputError, match=r"shards of .*train\.json were made with another tokenizer"):
        train(tmp_path, **shards, tokenizer_type="bytes", allow_tokenizer_change=True)
    with pytest.raises(InputError, match="were made with another tokenizer"):
        check_files(tiny_config(**shards, tokenizer_type="bytes"), 1, 1, VisibleFiles())
    with pytest.raises(InputError, match="were made with another tokenizer"):
        inspect_data.main([None, *arguments(**shards, tokenizer_type="bytes")])
    assert not (tmp_path / "run").exists()


def test_shards_of_two_tokenizers_are_neither_mixed_nor_scored(run, tmp_path):
    shards = prepared(tmp_path, {"tokenizer_type": "bytes"})
    both = f"{shards['grain_train_files']},1;{run}/tokens/train-*.idx,1"
    with pytest.raises(InputError, match="were made with another tokenizer than that of"):
        train(tmp_path, **shards | {"grain_train_files": both})
    held_out = {"dataset_type": "grain", "grain_file_type": "mmap", "grain_eval_files": shards["grain_train_files"]}
    for data in (held_out, {"eval_sets": f"web={shards['grain_train_files']}"}):
        with pytest.raises(InputError, match="were made with another tokenizer"):
            scored(tmp_path, load_parameters_path=run / "run", **data)


@pytest.mark.parametrize("key", ["load_parameters_path", "load_full_state_path"])
def test_weights_are_refused_under_a_tokenizer_with_other_ids(key, run, tmp_path):
    def check(**settings):
        config = tiny_config(**text_settings(tmp_path) | settings, **{key: run / "run"})
        tokenization.check_training(config, record.starting_point(config))

    with pytest.raises(InputError, match=r"another tokenizer than tokenizer_type=bytes.*allow_tokenizer_change"):
        check(allow_data_change=True, override_model_config=True)
    with pytest.raises(InputError, match="trained with another tokenizer"):
        check(**write_tokenizer(tmp_path / "shifted", shift=2))
    check(allow_tokenizer_change=True)
    check(**write_tokenizer(tmp_path / "extended", shift=1, more=["<|turn|>"]))


def test_a_published_model_is_not_scored_with_another_tokenizer(run, tmp_path):
    named = {"eval_sets": f"web={run / 'text0.jsonl'}", "tokenizer_path": run / "moved"}
    with pytest.raises(InputError, match="source was trained with another tokenizer"):
        scored(tmp_path, load_parameters_path=run / "source", **named)


@pytest.mark.parametrize("command", [evaluate, generate])
@pytest.mark.parametrize("words", ["run_name=rum", "base_output_directory=elsewhere"])
def test_a_run_that_is_not_there_never_means_the_weights_that_it_began_from(command, words, run, tmp_path):
    job = {"base_output_directory": str(run), "run_name": "run", "load_parameters_path": str(run / "source")}
    (tmp_path / "job.yml").write_text(json.dumps(job))
    with pytest.raises(InputError, match=r"checkpoints has no checkpoint\. Check run_name"):
        command.main([None, tmp_path / "job.yml", words])


def test_one_key_replaces_only_itself(run, tmp_path):
    config, _ = configured(load_parameters_path=run / "run", rope_max_timescale=500, tokenizer_type="huggingface")
    assert (config.rope_max_timescale, config.base_emb_dim, config.dtype) == (500, 32, "float32")
    assert config.max_target_length == 32 and config.add_bos and config.tokenizer_path.endswith("origin")
    assert configured(load_parameters_path=run / "source", vocab_size=264)[0].base_emb_dim == 32
    assert configured(load_parameters_path=run / "run", model_name="qwen3-0.6b")[0].base_emb_dim == 1024
    job = {"tokenizer_path": str(run / "own"), "base_output_directory": str(run), "run_name": "run"}
    (tmp_path / "job.yml").write_text(json.dumps(job))
    assert configured(tmp_path / "job.yml")[0].tokenizer_path == config.tokenizer_path


def test_eval_steps_counts_the_batches_that_the_run_scored(on_shards, tmp_path):
    on_shards(released=True, eval_steps=2, eval_global_batch_size=12)
    assert configured(load_parameters_path=tmp_path / "run", eval_steps=2)[0].eval_global_batch_size == 12


def test_a_job_starts_from_its_own_readable_checkpoint_before_any_that_it_names(tmp_path):
    def start(**settings):
        found = record.starting_point(initialize([None, *arguments(base_output_directory=tmp_path, **settings)]))
        return found.kind, found.path, bool(found.continued)

    step = shutil.copytree(GOLDENS / "format2/dense", tmp_path / "dense") / "checkpoints/2"
    shutil.copytree(step, step.with_name("4"))
    (step.with_name("4") / manifest.MANIFEST).write_text("{}")
    assert start(run_name="dense", load_parameters_path="gone") == ("own", step, True)
    assert start(run_name="new", load_full_state_path=step) == ("load_full_state_path", step, True)
    assert start(run_name="new", load_parameters_path=step) == ("load_parameters_path", step, False)
    assert start(run_name="dense", enable_checkpointing=False) == ("random", None, False)


def test_launch_counts_the_data_from_where_a_branch_starts(tmp_path, monkeypatch, capsys):
    shutil.copytree(GOLDENS / "format2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    job = ["routed.yml", "run_name=branch", "hardware=cpu", "anneal_tokens=1e6", "load_full_state_path=routed"]
    launch.main([None, *job, "--slurm", "--dry-run"])
    warning = next(line for line in capsys.readouterr().err.splitlines() if "will run out" in line)
    assert f"of {3 + math.ceil(1e6 / (4 * 32))} steps" in warning  # The anneal's steps follow the parent's three.
