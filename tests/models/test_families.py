"""A forward pass of each family, and its way back out. end_to_end/test_families.py trains them."""

import json

import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.specs import counts
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import exported, save
from tests.models.test_transformer import logits
from tests.utils.families import FAMILIES, FOLDER, tensors
from tests.utils.test_helpers import program, tiny_config

PLAIN = ["dtype=float32", "attention=dot_product", "sparse_matmul=false", "scan_layers=true"]


# These take the longest to compile.
SLOW = ("deepseek_v32", "deepseek_v4", "gemma4_edge", "glm_moe_dsa", "granitemoehybrid", "nemotron_h", "qwen4_exp_text")


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.slow] if x in SLOW else []) for x in FAMILIES])
def test_a_packed_document_gets_transformers_logits_and_the_weights_come_back(family, tmp_path):
    source, wanted = FOLDER / family / "hf", np.load(FOLDER / family / "logits.npy").reshape(80, -1)
    built = program(initialize([None, f"model_name={source}", *PLAIN]))
    params, tokens = load_params(built, str(source)), np.fromfile(FOLDER / family / "tokens.npy", "<u2")
    batch = assemble([[tokens[-8:], tokens[:81]]], 1, 96, packed=True)
    found = logits(built, params, batch.inputs, batch.positions, batch.segments)
    np.testing.assert_allclose(found[0, 7:87], wanted, atol=1e-4)

    # The publisher and the servers call Kimi Linear's dense layer mlp, although transformers does not save it so.
    dense = ".0.block_sparse_moe." if family == "kimi_linear" else ".0.mlp."
    theirs = {name.replace(dense, ".0.mlp."): tensor for name, tensor in tensors(source).items()}
    constants = sum(tensor.size for name, tensor in theirs.items() if "ple_embedding" in name and tensor.ndim == 1)
    assert counts.parameters(built.spec) == sum(tensor.size for tensor in theirs.values()) - constants
    ours = exported(save(tmp_path / "run", built.config, params), tmp_path / "out", "--tokenizer", "none")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor, strict=True)


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        *[
            ("qwen2.5-1.5b", "Qwen2"),
            ("smollm3-3b", "SmolLM3"),
            ("granite-3.3-8b", "Granite"),
            ("olmoe-1b-7b", "Olmoe"),
        ],
        *[("gemma3-27b", "Gemma3"), ("gemma4-26b", "Gemma4"), ("gemma4-31b", "Gemma4"), ("glm4.5-air", "Glm4Moe")],
        *[("trinity-large", "Afmoe"), ("gpt-oss-20b", "GptOss"), ("llama4-17b-16e", "Llama4")],
        *[("llama4-17b-128e", "Llama4"), ("deepseek3-671b", "DeepseekV3"), ("kimi-k2-1t", "DeepseekV3")],
        *[("qwen3-next-80b-a3b", "Qwen3Next"), ("qwen3.5-9b", "Qwen3_5"), ("qwen3.5-35b-a3b", "Qwen3_5Moe")],
        *[("olmo-hybrid-7b", "OlmoHybrid"), ("kimi-linear-48b-a3b", "KimiLinear")],
        *[("gemma4-e2b", "Gemma4"), ("phi4-14b", "Phi3"), ("ministral3-8b", "Ministral3")],
        *[("minimax-m2.5", "MiniMaxM2"), ("glm4.7-flash", "Glm4MoeLite")],
    ],
)
def test_a_preset_exports_as_its_publishers_class(preset, name):
    assert config_json.describe(initialize([None, f"model_name={preset}"])).fields["architectures"] == [
        f"{name}ForCausalLM"
    ]


def read(family, folder, *without, **changes):
    fields = json.loads((FOLDER / family / "hf/config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({name: fields[name] for name in fields if name not in without}))
    return initialize([None, f"model_name={folder}"])


def test_the_older_forms_of_fields_mean_the_same(tmp_path):
    older = {"rope_theta": 1e4, "rope_local_base_freq": 1e3, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    config = read("gemma3_text", tmp_path, "rope_parameters", "layer_types", **older, sliding_window_pattern=2)
    assert program(config).spec == program(read("gemma3_text", tmp_path)).spec
    config = read("gemma4_text", tmp_path, "per_layer_config", global_head_dim=32, num_global_key_value_heads=1)
    assert program(config).spec == program(read("gemma4_text", tmp_path)).spec
    config = read("llama4_text", tmp_path, "layer_types", "no_rope_layers", "moe_layers", interleave_moe_layer_step=2)
    assert (config.layer_pattern, list(config.routed_layers)) == ("LGLG", [1, 3])
    older = {"full_attn_layers": [2, 4], "kda_layers": [1, 3], "head_dim": 8, "num_heads": 4}
    newer = "layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"
    config = read("kimi_linear", tmp_path, *newer, linear_attn_config=older, first_k_dense_replace=1)
    assert program(config).spec == program(read("kimi_linear", tmp_path)).spec
    assert read("olmo_hybrid", tmp_path, rope_parameters={"rope_theta": None}).rope_type == "nope"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_edge", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input must be at least"),
        ("gemma4_edge", {"num_kv_shared_layers": 5}, "num_kv_shared_layers=5 leaves a G or an L layer no earlier"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type=longrope is not supported"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type=per_head"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"num_hidden_layers": 5}, "layer_types has 4 entries for num_hidden_layers=5"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "use_sliding_window is off"),
        ("llama4_text", {"moe_layers": [0, 3]}, "moe_layers"),
        ("qwen3_next", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("glm4_moe", {"n_group": 3}, "n_routing_groups=3 must divide"),
    ],
)
def test_what_is_not_built_or_disagrees_is_named(family, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(family, tmp_path, **changes)


def test_a_balancing_loss_that_the_file_asks_for_is_added(tmp_path, capsys):
    config = read("olmoe", tmp_path, output_router_logits=True, router_aux_loss_coef=0.02)
    assert (config.load_balance_loss_weight, config.load_balance_form) == (0.02, "huggingface")
    assert "router_aux_loss_coef=0.02" in capsys.readouterr().err


def test_maxtexts_command_lines_mean_what_they_do_there():
    def config(*words):
        return initialize([None, *words])

    assert config("model_name=qwen3-235b-a22b").load_balance_loss_weight == 0.001
    assert config("model_name=llama3.1-8b-Instruct").tokenizer_path == "meta-llama/Llama-3.1-8B-Instruct"
    kinds = {"a/tokenizer.llama2": "sentencepiece", "tokenizer_llama3.tiktoken": "tiktoken"}
    for path, kind in (kinds | {"a/tokenizer.json": "huggingface", "org/name": "huggingface"}).items():
        assert config("model_name=llama2-7b", f"tokenizer_path={path}").tokenizer_type == kind
    keys = "attention_type=mla q_lora_rank=1536 mscale=1.0 rope_interleave=true mla_kv=device mtp_num_layers=1"
    deepseek = config("model_name=deepseek3-671b", *keys.split(), "n_routing_groups=8", "topk_routing_group=4")
    assert deepseek.attention_scale == pytest.approx(0.1352, abs=1e-4)  # 1.3689 squared, over the root of 192.
    assert tiny_config(decoder_block="llama4", nope_layer_interval=2, chunk_attn_window_size=8).layer_pattern == "LG"


def test_the_gate_of_a_per_layer_embedding_takes_swiglu_alpha():
    """x * sigmoid(1 * x) is SiLU."""
    batch, found = assemble([[np.arange(9)]], 1, 8, packed=True), []
    for settings in ({"mlp_activations": "[silu,linear]"}, {"mlp_activations": "[sigmoid,linear]", "swiglu_alpha": 1}):
        built = program(tiny_config(hidden_size_per_layer_input=4, base_num_decoder_layers=1, **settings))
        found.append(logits(built, built.initial_params(), batch.inputs, batch.positions, batch.segments))
    np.testing.assert_allclose(*found, atol=1e-5)
