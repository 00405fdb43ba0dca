import json
import subprocess
import sys

import pydantic
import pytest

from maxtext.configs import compat, files
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError
from tests.utils.test_helpers import GOLDENS, command, get_test_config_path


def load(*words):
    return initialize([None, *map(str, words)])


def test_base_yml_lists_exactly_the_implemented_keys():
    assert set(files.read_yaml(files.CONFIGS / "base.yml")) == set(Config.model_fields)
    assert not set(compat.table()) & set(Config.model_fields)


@pytest.mark.parametrize("name", ["base.yml", "src/maxtext/configs/base.yml", get_test_config_path()])
def test_base_yml_resolves_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(name, "steps=3").steps == 3


def test_the_config_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        load().steps = 1


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("learning_rate=1e-3", 0.001),
        ("packing=no", False),
        ("log_config=True", True),
        ("steps=4.0", 4),
        ("steps=10_000", 10000),
        ("steps=1e4", 10000),
        ("run_name=007", "007"),
        ("run_name=a=b.yml", "a=b.yml"),
        ('load_parameters_path=""', ""),
        ("load_parameters_path=None", ""),
        ("remat_policy=None", "none"),
        ("dtype=Float32", "float32"),
        ("max_num_checkpoints_to_keep=NONE", None),
        ("prompt=none: '${x}' # [", "none: '${x}' # ["),
        ("adamw_mask=['.*norm', bias]", (".*norm", "bias")),
        ("train_data_columns=body", ("body",)),
        ("run_name=lr${learning_rate}", "lr3.0e-5"),
    ],
)
def test_values_are_read_as_meant(argument, value):
    assert getattr(load(argument), argument.partition("=")[0]) == value


def test_layers_apply_in_order(tmp_path, monkeypatch):
    (tmp_path / "parent.yml").write_text("steps: 1\nadam_b1: 0.1\nadam_b2: 0.1\nadam_eps: 1e-7\n")
    text = "base_config: parent.yml\n\nsteps: 2\nadam_b1: 0.2\nconventions: olmo_core\nlr_schedule_first_step: 0\n"
    (tmp_path / "child.yml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    monkeypatch.setenv("M_ADAM_B2", "0.4")
    config = load(tmp_path / "child.yml", "steps=9", "steps=3")
    assert (config.steps, config.adam_b1, config.adam_b2, config.adam_eps) == (3, 0.2, 0.4, 1e-7)
    assert (config.lr_schedule_form, config.lr_schedule_first_step, config.vocab_size) == ("olmo_core", 0, 32000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("learning_rte=0.1", "Did you mean learning_rate"),
        ("steps 3", "steps=3"),
        ("--steps=3", "Write steps=3"),
        ("steps=ten", "steps=ten .*integer"),
        ("steps=0", "steps=0"),
        ("learning_rate=nan", "learning_rate=nan"),
        ("missing.yml", "missing.yml does not exist"),
        ("steps=1 base.yml", "before the settings"),
        ("model_name=llama3.1-8B", "Did you mean llama3.1-8b"),
        ("model_name=llama3-8b base_emb_dim=64", "base_emb_dim=64.*4096.*override_model_config"),
        ("remat_policy=minmal", "Did you mean minimal"),
        ("base_num_query_heads=4 base_num_kv_heads=3", r"base_num_kv_heads=3 .*\[1, 2, 4\]"),
        ("head_dim=7", "head_dim=7"),
        ("decoder_block=gemma2", "sliding_window_size"),
        ("decoder_block=gpt3", "decoder_block=gpt3 is not supported"),
        ("opt_type=adam", "Did you mean adamw"),
        ("ici_data_parallelism=-1", "ici_data_parallelism and ici_fsdp_parallelism"),
        ("num_vocab_tiling=3", "must divide max_target_length"),
        ("dataset_type=grain", "grain_train_files"),
        ("dataset_type=olmo_grain olmo_train_files=a eval_interval=5", "olmo_eval_files"),
        ("lr_schedule_type=wsd warmup_steps_fraction=0.6 wsd_decay_steps_fraction=0.6", "overlap"),
        ("run_name=../x", "run_name"),
        ("run_name=${nme}", "not a key"),
        ("run_name=${run_name}", "itself"),
        ("dropout_rate=0.1", "dropout_rate=0.1 .*not supported"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(words, message):
    with pytest.raises(InputError, match=message) as error:
        load(*words.split())
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"steps: 1\nsteps: 2\n", "line 2.*steps is given twice"),
        (b"steps=1\n", "key: value"),
        (b"steps: [1\n", "not valid YAML"),
        (b"base_config: run.yml\n", "loop"),
        (b"stpes: 1\n", r"stpes \(in .*run.yml\)"),
        ("steps: 1".encode("utf-16"), "UTF-8"),
        (b"steps: " + b"[" * 5000, "nested"),
        (b"a: &a [1]\nb: [*a, *a]\n", "alias"),
        (b"#" * 2**21, "limit"),
    ],
    ids=range(9),
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "run.yml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "run.yml")


def test_variables_are_checked(monkeypatch):
    monkeypatch.setenv("M_STEPS", "2")
    with pytest.raises(InputError, match="command line and by M_STEPS"):
        load("steps=3")
    monkeypatch.setenv("M_ADAM_B22", "0.9")
    with pytest.raises(InputError, match=r"M_ADAM_B22.*Did you mean adam_b2"):
        load()


def test_a_preset_clashes_with_a_file_too_unless_overridden(tmp_path):
    (tmp_path / "run.yml").write_text("model_name: llama3-8b\nbase_emb_dim: 64\nvocab_size: 128_256\n")
    with pytest.raises(InputError, match="base_emb_dim=64") as error:
        load(tmp_path / "run.yml")
    assert "vocab_size" not in str(error.value)
    assert load(tmp_path / "run.yml", "override_model_config=true").emb_dim == 64


def test_a_preset_beside_the_config_file_is_found(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "mine.yml").write_text("base_config: models/qwen3-0.6b.yml\nbase_mlp_dim: 96\n")
    (tmp_path / "run.yml").write_text("model_name: mine\n")
    config = load(tmp_path / "run.yml")
    assert (config.mlp_dim, config.emb_dim) == (96, 1024)


def test_keys_without_effect_get_one_notice(capsys):
    load("use_iota_embed=true", "gcs_metrics=true", "wsd_decay_style=cosine", "dropout_rate=0", "steps=5")
    (line,) = capsys.readouterr().err.splitlines()
    assert all(key in line for key in ("use_iota_embed", "gcs_metrics", "wsd_decay_style"))


@pytest.mark.parametrize(
    ("used", "cause"),
    [
        ("attention_pattern=LG sliding_window_size=8", "attention_type=local_sliding"),
        ("attention_pattern=LG chunk_attn_window_size=8", "attention_type=chunk"),
        ("use_qk_norm=true", "attention_pattern=K"),
        ("attention_sink=true", "attention_pattern=K"),
        ("attn_logits_soft_cap=30", "attention_pattern=K"),
        ("use_attention_gate=true", "attention_pattern=K"),
        ("rope_max_timescale=500", "rope_type=nope"),
        ("rope_max_timescale=500", "global_rope_max_timescale=900"),
        ("global_rope_max_timescale=500", "rope_type=nope"),
        ("local_rope_scaling=false rope_type=yarn attention_pattern=L sliding_window_size=8", "attention_pattern=G"),
        ("rope_factor=4 rope_type=llama3.1", "rope_use_scale=false"),
    ],
)
def test_a_key_of_attention_gets_a_notice_only_where_it_is_idle(used, cause, capsys):
    load(*used.split())
    assert not capsys.readouterr().err
    load(*used.split(), cause)
    assert f" {used.partition('=')[0]} (needs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "ici_fsdp_parallelism=128 mtp_num_layers=1 mtp_loss_scaling_factor=0.1",
        "ici_expert_parallelism=-1 ici_fsdp_parallelism=1 capacity_factor=1.0 remat_policy=custom mla_q=offload "
        "decoder_layer_input=offload use_iota_embed=true reuse_example_batch=1 sa_block_q=2048",
        "model_name=deepseek3-671b-2dfsdp use_2d_fsdp_sharding=true use_random_routing=true use_tokamax_splash=true",
    ],
)
def test_maxtexts_deepseek_command_lines_load(words):
    common = "model_name=deepseek3-671b tokenizer_type=huggingface tokenizer_path=deepseek-ai/DeepSeek-V3 "
    common += "attention=flash weight_dtype=bfloat16 megablox=False sparse_matmul=False dataset_type=synthetic"
    config = initialize([None, *{word.partition("=")[0]: word for word in f"{common} {words}".split()}.values()])
    assert (config.attention_type, config.num_experts, config.num_decoder_layers) == ("mla", 256, 61)


def test_a_token_is_not_repeated_in_the_message():
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        load("hf_access_token=secret")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type=dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "base_emb_dim=wide"),
    ],
)
def test_a_hugging_face_config_that_we_cannot_follow_is_refused(change, message, tmp_path):
    fields = json.loads((GOLDENS / "replay/llama3/hf/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | change))
    with pytest.raises(InputError, match=message):
        load(f"model_name={tmp_path}")


def test_a_config_error_comes_before_jax_loads_and_without_a_traceback():
    command_line = [sys.executable, "-X", "importtime", "-m", "maxtext.train", "base.yml", "adamw_mask=[bias]"]
    result = subprocess.run(command_line, capture_output=True, text=True)
    assert result.returncode == 2
    assert "'bias' matches no weight" in result.stderr
    assert "Traceback" not in result.stderr
    assert " jax" not in result.stderr


@pytest.mark.parametrize(
    "words",
    ["maxtext", "maxtext train_compile", "maxtext.train", "maxtext.trainers.pre_train.train", "maxtext.generate"],
)
def test_help_has_an_example(words):
    result = command(*words.split(), "--help")
    assert result.returncode == 0
    assert "Example" in result.stdout


def test_a_change_to_a_config_is_validated():
    config = initialize([None, "steps=5"])
    changed = config.updated({"log_period": 7})
    assert changed.log_period == 7 and changed.model_fields_set == config.model_fields_set | {"log_period"}
    assert "balancing_recipe" not in changed.model_fields_set
    with pytest.raises(InputError, match=r"Unknown key step\. Did you mean steps\?"):
        config.updated({"step": 1})
    with pytest.raises(InputError, match="steps=0: it should be greater than or equal to 1"):
        config.updated({"steps": 0})
