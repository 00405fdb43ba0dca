"""DeepSeek V4's settings, its hash table and the files that it ships in. end_to_end/test_deepseek_v4.py trains it."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError
from maxtext.layers.router.spec import BalancedChoices
from maxtext.specs import counts
from maxtext.specs.conversion import architecture
from maxtext.specs.model import model_spec
from tests.checkpoint.test_export import exported, save
from tests.checkpoint.test_hf import load
from tests.checkpoint.test_published import assert_equal, folder_of, golden
from tests.models.test_families import read

CODES = {"float32": "F32", "int64": "I64", "int8": "I8", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
TABLE = "model.layers.0.ffn.gate.tid2eid"


def preset(name, *words):
    return initialize([None, f"model_name={name}", "override_model_config=true", *words])


def test_the_published_form_of_the_config_means_the_preset(tmp_path):
    config = preset("deepseek4-284b")
    fields = config_json.describe(config).fields
    assert fields["architectures"] == ["DeepseekV4ForCausalLM"]
    newer = "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"
    fields = {name: value for name, value in fields.items() if name not in newer}
    fields["compress_ratios"] += [0]  # The layer for multi-token prediction.
    fields["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert architecture(model_spec(preset(tmp_path))) == architecture(model_spec(config))


@pytest.mark.parametrize(("name", "billions"), [("deepseek4-284b", 13), ("deepseek4-1600b", 49)])
def test_the_active_parameters_are_the_stated_ones(name, billions):
    assert counts.active_parameters(model_spec(preset(name))) // 10**9 == billions


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("compress_ratios=[4,8,16]", "compress_ratios has 8 and 16"),
        ("o_groups=3", "o_groups=3 must divide"),
        ("o_lora_rank=0", "needs o_lora_rank"),
        ("indexer_head_dim=16", "must not exceed indexer_head_dim=16"),
        ("use_indexer=false", "needs use_indexer=true"),
        ("use_qk_clip=true", "cannot have use_qk_clip"),
        ("parametrization=mup", "cannot have parametrization=mup"),
        ("attention_type=global", "compress_ratios needs attention_type=compressed"),
        ("first_num_dense_layers=3", "first_num_hash_layers=3 covers only layers without experts"),
    ],
)
def test_settings_that_cannot_work_are_named(setting, message):
    with pytest.raises(InputError, match=message):
        preset("deepseek4-tiny", setting)


@pytest.mark.parametrize(
    "changes",
    [
        {"mlp_bias": True},
        {"hc_mult": 1},
        {"output_router_logits": True},
        {"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]},
        {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 4}},
    ],
)
def test_fields_that_are_not_built_are_named(changes, tmp_path):
    with pytest.raises(InputError, match=next(iter(changes))):
        read("deepseek_v4", tmp_path, **changes)


def test_a_new_hash_table_shares_out_the_experts_among_neighbouring_ids():
    table = np.asarray(jax.jit(BalancedChoices(experts=12).draw, static_argnums=1)(jax.random.key(0), (2, 42, 3)))
    assert table.shape == (2, 42, 3)
    assert (np.sort(table[:, :40].reshape(20, 12)) == np.arange(12)).all()
    assert (table[0] != table[1]).any()


def test_the_hash_table_is_exported_exactly_in_any_type(tmp_path):
    fields, arrays, _ = golden("deepseek_v4")
    built, params = load(folder_of(tmp_path / "in", fields, arrays))
    name, ids = "layers.hash_moe.router.expert_ids", 257 + 2 * arrays[TABLE]  # bfloat16 has no odd number this large.
    run = save(tmp_path / "run", built.config, params | {name: ids[None].astype("f4") - 1e-4})
    for key, words in ((TABLE, []), (name, ["--plain"])):
        found = exported(run, tmp_path / key, "--tokenizer", "none", "--dtype", "bfloat16", *words)[key]
        np.testing.assert_array_equal(found.squeeze(), ids, strict=True)

    with pytest.raises(InputError, match=r"tid2eid of .* has ids from 1 to 8"):
        load(folder_of(tmp_path / "bad", fields, arrays | {TABLE: arrays[TABLE] + 1}))


def save_any_types(path, arrays):
    """Writes a safetensors file by hand, as the library takes no 8-bit floats from NumPy."""
    header, content = {}, b""
    for name, array in arrays.items():
        span = len(content), len(content) + array.nbytes
        header[name] = {"dtype": CODES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        content += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)


def test_deepseeks_own_names_and_quantized_tensors(tmp_path, capsys):
    fields, arrays, wanted = golden("deepseek_v4")
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    for pattern, theirs in renames.items():
        arrays = {re.sub(pattern, theirs, name): array for name, array in arrays.items()}
    arrays["mtp.0.e_proj.weight"], wanted = np.ones((32, 32), "f4"), jax.tree.map(np.array, wanted)

    # The low four bits come first: 0x72 holds 1 and 6, and 0xB9 holds -0.5 and -1.5.
    scales = 2.0 ** np.arange(-6, 6)[:, None]
    arrays["layers.1.ffn.experts.3.w1.weight"] = np.tile(np.array([0x72, 0xB9], np.uint8).view(np.int8), (12, 8))
    arrays["layers.1.ffn.experts.3.w1.scale"] = scales.astype(ml_dtypes.float8_e8m0fnu)
    wanted["layers.moe.experts.gate_kernel"][0, 3] = (np.tile([1, 6, -0.5, -1.5], (12, 8)) * scales).T
    values, scales = arrays["layers.0.attn.wkv.weight"].astype(ml_dtypes.float8_e4m3fn), np.array([[1, 2], [0.25, 8]])
    arrays["layers.0.attn.wkv.weight"] = values
    arrays["layers.0.attn.wkv.scale"] = scales.astype(ml_dtypes.float8_e8m0fnu)
    wanted["layers.sliding_attention.key_value.kernel"][0] = (
        values.astype("f4") * np.kron(scales, np.ones((16, 16)))
    ).T

    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    fields |= {"quantization_config": quantization, "expert_dtype": "fp4", "num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    save_any_types(tmp_path / "model.safetensors", arrays)
    assert_equal(load(tmp_path)[1], wanted)
    assert "for multi-token prediction are left out" in capsys.readouterr().err
