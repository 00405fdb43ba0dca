"""What servers need of an export, and the forms that transformers saves. end_to_end/exports.sh runs those readers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError
from maxtext.trainers.pre_train.start import load_params
from tests.utils.families import FOLDER, tensors
from tests.utils.test_helpers import program

# Kimi Linear has 27 layers. Every fourth has latent attention, and so does the last.
FULL = [4, 8, 12, 16, 20, 24, 27]
KDA = {"full_attn_layers": FULL, "kda_layers": [number for number in range(1, 28) if number not in FULL]}
KDA |= {"head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4}
PUBLISHED = {
    "deepseek3-671b": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    "kimi-k2-1t": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "attention_bias": False},
    "kimi-linear-48b-a3b": {"linear_attn_config": KDA, "first_k_dense_replace": 1, "mla_use_nope": True},
    "gemma4-31b": {"global_head_dim": 512, "num_global_key_value_heads": 4, "num_kv_shared_layers": 0},
    "gemma3-27b": {"sliding_window_pattern": 6, "rope_local_base_freq": 10_000},
    "trinity-large": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "qwen3-next-80b-a3b": {"full_attention_interval": 4, "decoder_sparse_step": 1},
    "llama3.1-8b": {"attention_bias": False, "mlp_bias": False, "attention_dropout": 0},
}


def described(preset, *words):
    return config_json.describe(initialize([None, f"model_name={preset}", "override_model_config=true", *words])).fields


def golden(family):
    folder = FOLDER / family / "hf"
    return json.loads((folder / "config.json").read_text()), tensors(folder)


def loaded(folder, fields, arrays):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(arrays, folder / "model.safetensors")
    built = program(initialize([None, f"model_name={folder}"]))
    return load_params(built, str(folder))


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_is_exported_with_its_publishers_fields(preset, capsys):
    fields = described(preset)
    assert {name: fields[name] for name in PUBLISHED[preset]} == PUBLISHED[preset]
    assert "would compute another model" not in capsys.readouterr().err


def test_fields_of_rope_are_where_llama_cpp_reads_them():
    assert described("qwen3.5-9b")["rope_parameters"]["mrope_section"] == [11, 11, 10]
    assert described("llama3.1-8b", "original_max_position_embeddings=512")["original_max_position_embeddings"] == 512


@pytest.mark.parametrize(
    ("preset", "change", "server", "field"),
    [
        ("deepseek3-671b", "rope_pair_layout=halves", "vLLM", "rope_interleave"),
        ("olmo3-7b", "attention_pattern=LG", "llama.cpp", "layer_types"),
        ("qwen3-30b-a3b", "norm_topk_prob=false", "llama.cpp", "norm_topk_prob"),
    ],
)
def test_a_field_that_a_server_ignores_is_named(preset, change, server, field, capsys):
    described(preset, change)
    assert f"{server} would compute another model from this export, as it ignores {field} " in capsys.readouterr().err


def test_a_source_that_lacks_what_servers_need_gains_it():
    source = {name: value for name, value in golden("deepseek_v3")[0].items() if name != "scoring_func"}
    config = initialize([None, f"model_name={FOLDER / 'deepseek_v3/hf'}", "max_target_length=16"])
    fields = config_json.describe_like_source(config, source).fields
    assert (fields["scoring_func"], fields["transformers_version"]) == ("sigmoid", source["transformers_version"])


@pytest.mark.parametrize("form", ["chunks", "whole"])
def test_olmo_hybrids_convolutions_load_however_they_were_cut(form, tmp_path):
    fields, arrays = golden("olmo_hybrid")
    keys = fields["linear_num_key_heads"] * fields["linear_key_head_dim"]
    joined = []
    for first in sorted(name for name in arrays if name.endswith("q_conv1d.weight")):
        names = [first.replace("q_conv1d", f"{role}_conv1d") for role in "qkv"]
        joined.append(np.concatenate([arrays.pop(name) for name in names]))
        parts = dict(zip(names, np.split(joined[-1], [keys + 3, 2 * keys + 6]), strict=True))
        arrays |= parts if form == "chunks" else {first.replace("q_conv1d", "conv1d"): joined[-1]}
    params = loaded(tmp_path / "source", fields, arrays)
    for role, wanted in zip(("query", "key", "value"), np.split(np.stack(joined), [keys, 2 * keys], 1), strict=True):
        np.testing.assert_array_equal(params[f"layers.gated_delta.{role}_conv"], wanted)


def test_another_quantization_is_refused_only_when_weights_are_read(tmp_path):
    fields = golden("deepseek_v3")[0] | {"quantization_config": {"quant_method": "compressed-tensors"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": fields}))
    built = program(initialize([None, f"model_name={tmp_path}"]))
    with pytest.raises(InputError, match="quantization_config has compressed-tensors"):
        load_params(built, str(tmp_path))
