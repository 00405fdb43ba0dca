"""transformers gives our logits for an export of each family, and what it then saves loads here.

TORCH_PYTHON is the Python of an environment with torch, transformers and ai2-olmo-core. install_readers.sh makes one.
TOKENIZERS is a folder with Mistral's tokenizer.mistral-v1 and GPT-2's gpt2.tiktoken.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import save
from tests.models.test_transformer import logits
from tests.utils.test_helpers import GOLDENS, TINY, arguments, program, text_settings, train

pytestmark = pytest.mark.needs_torch

WINDOW = {"sliding_window_size": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
SHORT = {"original_max_position_embeddings": 16}  # So that the scaling shows in 32 positions.
OLMO = {"model_name": "olmo3-7b", "base_num_decoder_layers": 4, **WINDOW, **SHORT}
POOLS = {f"emo_{which}_document_expert_pool": size for which, size in (("min", 2), ("max", 4), ("eval", 4))}
OLMOE3 = {"model_name": "olmoe3-30m", "moe_latent_dim": 16, "eos_token_id": 257, **EXPERTS, **POOLS}
BIASED = {"first_num_dense_layers": 1, "routed_bias_update_rate": 0.01, **EXPERTS}
GEMMA4 = {"attention_pattern": "LG", "global_head_dim": 16, "global_num_kv_heads": 1, **WINDOW}
LLAMA4 = {"nope_layer_interval": 2, "chunk_attn_window_size": 8, "temperature_floor_scale": 4, **EXPERTS}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10, **BIASED}
DEEPSEEK = {"model_name": "deepseek3-671b", "q_lora_rank": 20, "mla_norm_epsilon": 1e-6, **LATENT, **SHORT}
INDEXER = {"indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_topk": 5}  # With few heads, scores tie at 0.
GDN = {"gdn_num_key_heads": 2, "gdn_num_value_heads": 6, "gdn_key_head_dim": 4, "gdn_value_head_dim": 10}
GDN |= {"attention_pattern": "KG"}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 12, "mamba_state_dim": 6, "mamba_num_groups": 2, "mamba_conv_taps": 3}
MAMBA |= {"mamba_projection_bias": True, "mamba_min_step": 0.6, "mamba_chunk_size": 8, "attention_pattern": "MG"}
CASES = {
    "llama3.1": ("Llama", {"model_name": "llama3.1-8b", **SHORT}),
    "llama, tied, schedule-free": ("Llama", {"logits_via_embedding": True, "opt_type": "schedule_free_adamw"}),
    "llama, uneven heads": ("Mistral", {"base_num_query_heads": 6, "rope_type": "yarn", **SHORT}),
    "mistral": ("Mistral", {"model_name": "mistral-7b", "attention_pattern": "L", **WINDOW}),
    "qwen3": ("Qwen3", {"model_name": "qwen3-0.6b", "attention_pattern": "GL", **WINDOW}),
    "qwen3_moe": ("Qwen3Moe", {"model_name": "qwen3-30b-a3b", "first_num_dense_layers": 1, **EXPERTS}),
    "mixtral": ("Mixtral", {"model_name": "mixtral-8x7b", **EXPERTS}),
    "gemma2": ("Gemma2", {"model_name": "gemma2-27b", "attn_logits_soft_cap": 2, **WINDOW}),
    "olmo2": ("Olmo2", {"model_name": "olmo3-7b-pt", "attention_pattern": "G"}),
    "olmo3": ("Olmo3", OLMO | {"rope_max_timescale": 1000}),
    "olmo3, YaRN on all": ("Olmo3", OLMO | {"local_rope_scaling": True, "local_rope_max_timescale": 100}),
    "llama with biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2", {"model_name": "qwen2.5-1.5b"}),
    "smollm3": ("SmolLM3", {"model_name": "smollm3-3b", "nope_layer_interval": 2}),
    "granite": ("Granite", {"model_name": "granite-3.3-8b"}),
    "olmoe": ("Olmoe", {"model_name": "olmoe-1b-7b", "clip_qkv": 0.5, **EXPERTS}),
    "gemma3": ("Gemma3", {"model_name": "gemma3-27b", "attention_pattern": "LG", **WINDOW}),
    "gemma4": ("Gemma4", GEMMA4 | {"model_name": "gemma4-31b"}),
    "gemma4, routed": ("Gemma4", GEMMA4 | {"model_name": "gemma4-26b", **EXPERTS}),
    "gemma4, small": (
        "Gemma4",
        GEMMA4
        | {"model_name": "gemma4-e2b", "base_num_decoder_layers": 4, "num_kv_shared_layers": 2, "attention_bias": True}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 272, "share_kv_projections": True},
    ),
    "phi3": ("Phi3", {"model_name": "phi4-14b", "partial_rotary_factor": 0.5, "attention_pattern": "L", **WINDOW}),
    "ministral3": ("Ministral3", {"model_name": "ministral3-8b", "query_position_period": 16, **SHORT}),
    "minimax_m2": ("MiniMaxM2", {"model_name": "minimax-m2.5", "routed_bias_update_rate": 0.01, **EXPERTS}),
    "glm4_moe_lite": ("Glm4MoeLite", {"model_name": "glm4.7-flash", "q_lora_rank": 20, **LATENT}),
    "glm4_moe": ("Glm4Moe", {"model_name": "glm4.5-air", "n_routing_groups": 2, "topk_routing_group": 1, **BIASED}),
    "afmoe": ("Afmoe", {"model_name": "trinity-large", "base_num_decoder_layers": 4, **BIASED, **WINDOW}),
    "gpt_oss": ("GptOss", {"model_name": "gpt-oss-20b", **EXPERTS, **WINDOW, **SHORT}),
    "llama4, Scout": ("Llama4", LLAMA4 | {"model_name": "llama4-17b-16e", **SHORT}),
    "llama4, Maverick": ("Llama4", LLAMA4 | {"model_name": "llama4-17b-128e"}),
    "deepseek_v3": ("DeepseekV3", DEEPSEEK | {"n_routing_groups": 2, "topk_routing_group": 1}),
    "deepseek_v3, other switches": (
        "DeepseekV3",
        DEEPSEEK
        | {"q_lora_rank": 0, "rope_pair_layout": "halves", "attention_bias": True, "fold_query_scale": True}
        | {"mscale": 0.7, "rope_attention_scaling": True},
    ),
    "deepseek_v32": ("DeepseekV32", DEEPSEEK | INDEXER | {"model_name": "deepseek3.2-671b"}),
    "glm_moe_dsa": (
        "GlmMoeDsa",
        LATENT | INDEXER | {"model_name": "glm5.2-744b", "q_lora_rank": 20, "index_share_pattern": "FS"},
    ),
    "deepseek_v4": (
        "DeepseekV4",
        {"model_name": "deepseek4-tiny", "base_num_kv_heads": 1, "qk_rope_head_dim": 4, "compress_ratios": "[4,8]"}
        | {"o_groups": 2, "first_num_hash_layers": 1, "mhc_expansion_rate": 2, **INDEXER, **EXPERTS, **WINDOW},
    ),
    "qwen4_exp_text": (
        "Qwen4Exp",
        {"model_name": "qwen3.8-flash-next", "hc_count": 2, "hc_lowrank": 6, "index_select_budget": 8}
        | {"index_n_heads": 16, "index_head_dim": 8, "ple_layer_id": 0, "ple_embed_dim": 16, "ple_eos_token_id": 257}
        | {"heads_per_ngram": 2, "ngram_vocab_size_base": 53, "split_ngram_parts": 2, **GDN, **EXPERTS},
    ),
    "kimi_linear": (
        "KimiLinear",
        {"model_name": "kimi-linear-48b-a3b", "attention_pattern": "KG", "kda_num_heads": 2, **LATENT}
        | {"kda_key_dim": 8, "kda_value_dim": 8},
    ),
    "qwen3_next": ("Qwen3Next", GDN | {"model_name": "qwen3-next-80b-a3b", "first_num_dense_layers": 1, **EXPERTS}),
    "qwen3_5": ("Qwen3_5", GDN | {"model_name": "qwen3.5-9b", "attention_bias": True, "attention_gate_bias": True}),
    "qwen3_5_moe": ("Qwen3_5Moe", GDN | {"model_name": "qwen3.5-35b-a3b", "mtp_num_layers": 1, **EXPERTS}),
    "olmo_hybrid": ("OlmoHybrid", GDN | {"model_name": "olmo-hybrid-7b"}),
    "olmo_hybrid with RoPE": ("OlmoHybrid", GDN | {"model_name": "olmo-hybrid-7b", "rope_type": "default"}),
    "nemotron_h": (
        "NemotronH",
        MAMBA
        | {"model_name": "nemotron3-nano-30b-a3b", "base_num_decoder_layers": 4, "base_shared_mlp_dim": 24, **EXPERTS}
        | {"attention_pattern": "M-G-", "feed_forward_pattern": "-E-D", "mlp_bias": True, "moe_latent_bias": True}
        | {"moe_latent_dim": 8, "n_routing_groups": 2, "topk_routing_group": 1},
    ),
    "granitemoehybrid, dense with RoPE": (
        "GraniteMoeHybrid",
        MAMBA
        | {"model_name": "granite-4.0-h-small", "num_experts": 1, "num_experts_per_tok": 1, "rope_type": "default"}
        | {"balancing_recipe": "none", "attention_bias": True, "mamba_conv_bias": False, "mamba_max_step": 0.8},
    ),
    "olmoe3": ("Olmo3Moe", OLMOE3 | {"base_num_decoder_layers": 3, "attention_pattern": "KKG"}),
    "olmoe3 with RoPE": (
        "Olmo3Moe",
        OLMOE3 | {"attention_pattern": "G", "rope_type": "default", "routed_score_func": "sigmoid"},
    ),
}
TRAINED = ("llama, tied, schedule-free", "mistral", "olmo2")  # The others have random weights, which costs less.
TOKENS = np.random.default_rng(0).integers(258, size=(2, 32))
TEXT = "A cafe\u0301 in \u4eac\u90fd,\n  open."
KDA = GOLDENS / "replay/olmoe3_hybrid"
FILES = Path(os.environ.get("TOKENIZERS", ".")).absolute()
TOKENIZERS = {"sentencepiece": FILES / "tokenizer.mistral-v1", "tiktoken": FILES / "gpt2.tiktoken"}
LONG_TEXT = TEXT + (Path(__file__).parents[1] / "README.md").read_text()


def tokenizing(name):
    return {"tokenizer_type": name, "tokenizer_path": TOKENIZERS[name], "vocab_size": 50_304}


def settings(name, **more):
    return arguments(**TINY | {"override_model_config": True, "steps": 4} | CASES[name][1] | more)


def random_run(folder, *words):
    """Saves a checkpoint in which no weight keeps its initial value, and returns its program and weights."""
    built, random = program(initialize([None, *words])), np.random.default_rng(0)
    params = {
        name: random.normal(name.endswith(("scale", "gain", "factor")), 0.2, shape.shape).astype("f4")
        for name, shape in built.weights.items()
    }
    for name in params:
        if name.endswith("expert_ids"):  # A table of hash routing holds the numbers of experts.
            params[name] = random.integers(built.spec.moe.experts, size=params[name].shape).astype("f4")
    save(folder, built.config, params)
    return built, params


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def models(root):
    """Returns each case's program and weights. Its folder in `root` has its run, its export and PyTorch's results."""
    models, jobs = {}, []
    for name in CASES:
        (folder := root / name).mkdir()
        if name in TRAINED:
            train(folder, *settings(name), **text_settings(folder), num_epoch=10)
            built = program(initialize([None, *settings(name)]))
            models[name] = built, load_params(built, str(folder / "run"))
        else:
            models[name] = random_run(folder / "run", *settings(name, tokenizer_type="bytes"))
        export.main([None, folder / "run", folder / "hf", "--shard-size", "40kB"])
        jobs.append({"folder": folder / "hf", "tokens": TOKENS.tolist(), "text": TEXT, "result": folder})
    tokens = np.fromfile(KDA / "tokens.npy", "<u2")[:256].reshape(2, -1)
    jobs.append({"folder": KDA / "hf", "tokens": tokens.tolist(), "text": None, "result": root / "kda"})
    for name, path in TOKENIZERS.items():
        if path.exists():
            (folder := root / name).mkdir()
            train(folder, **text_settings(folder) | tokenizing(name), num_epoch=10, steps=1)
            export.main([None, folder / "run", folder / "hf"])
            jobs.append({"folder": folder / "hf", "tokens": [[1]], "text": LONG_TEXT, "result": folder})
    (root / "job.json").write_text(json.dumps(jobs, default=str))
    command = [os.environ["TORCH_PYTHON"], Path(__file__).with_name("torch_logits.py"), root / "job.json"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return models


@pytest.mark.parametrize("name", CASES)
def test_transformers_gives_our_logits(name, root, models):
    theirs, ours = np.load(root / name / "torch.npz"), logits(*models[name], TOKENS)
    print(f"{name}: largest gap {np.abs(ours - theirs['logits']).max():.1e}")
    assert theirs["name"] == f"{CASES[name][0]}ForCausalLM"
    np.testing.assert_allclose(ours, theirs["logits"], rtol=0, atol=1e-4)
    assert theirs["ids"].tolist() == [256, *TEXT.encode()]


@pytest.mark.parametrize("form", ["hf", "saved", "saved_as_held"])
@pytest.mark.parametrize("name", CASES)
def test_the_export_and_what_transformers_saves_of_it_load_as_the_same_weights(name, form, root, models):
    """Loading also checks that the folder's config.json describes the same architecture."""
    built, params = models[name]
    if built.spec.mtp_depth and form != "hf":  # transformers drops those layers.
        built = program(initialize([None, *settings(name, mtp_num_layers=0)]))
        params = load_params(built, str(root / name / "run"))
    loaded = load_params(built, str(root / name / form))
    for weight in params:
        np.testing.assert_allclose(loaded[weight], params[weight], rtol=0, atol=1e-6, err_msg=weight)


@pytest.mark.needs_variable("TOKENIZERS")
@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_converted_tokenizer_gives_the_ids_of_training(name, root, models):
    ours = Tokenizer(initialize([None, *arguments(**text_settings(root) | tokenizing(name))]))
    (ids,) = ours.vocabulary.encode([LONG_TEXT])
    assert np.load(root / name / "torch.npz")["ids"].tolist() == [*ours.prefix, *ids]


def test_the_stand_ins_for_kdas_kernels(root, models):
    np.testing.assert_allclose(np.load(root / "kda/torch.npz")["logits"], np.load(KDA / "logits.npy"), atol=2e-5)
