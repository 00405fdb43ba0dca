"""Each family trains a few steps and is exported. transformers then gives our logits.

TORCH_PYTHON is the Python of an environment with torch, transformers 5.17 and ai2-olmo-core 3.0.0.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.trainers.pre_train.start import load_params
from tests.models.test_transformer import logits
from tests.utils.test_helpers import GOLDENS, TINY, arguments, program, text_settings, train

pytestmark = pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="needs TORCH_PYTHON")

WINDOW = {"sliding_window_size": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
SHORT = {"original_max_position_embeddings": 16}  # So that the scaling shows in 32 positions.
OLMO = {"model_name": "olmo3-7b", "base_num_decoder_layers": 4, **WINDOW, **SHORT}
POOLS = {f"emo_{which}_document_expert_pool": size for which, size in (("min", 2), ("max", 4), ("eval", 4))}
OLMOE3 = {"model_name": "olmoe3-30m", "moe_latent_dim": 16, "eos_token_id": 257, **EXPERTS, **POOLS}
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
    "olmoe3": ("Olmo3Moe", OLMOE3 | {"base_num_decoder_layers": 3, "attention_pattern": "KKG"}),
    "olmoe3 with RoPE": (
        "Olmo3Moe",
        OLMOE3 | {"attention_pattern": "G", "rope_type": "default", "routed_score_func": "sigmoid"},
    ),
}
TOKENS = np.random.default_rng(0).integers(258, size=(2, 32))
TEXT = "A cafe\u0301 in \u4eac\u90fd,\n  open."
KDA = GOLDENS / "replay/olmoe3_hybrid"


def settings(name):
    return arguments(**TINY | {"override_model_config": True, "steps": 4} | CASES[name][1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder for each case, with its run, its export and PyTorch's result."""
    root, jobs = tmp_path_factory.mktemp("export"), []
    for name in CASES:
        (folder := root / name).mkdir()
        train(folder, *settings(name), **text_settings(folder), num_epoch=10)
        export.main([None, folder / "run", folder / "hf", "--shard-size", "40kB"])
        jobs.append({"folder": folder / "hf", "tokens": TOKENS.tolist(), "text": TEXT, "result": folder / "torch"})
    tokens = np.fromfile(KDA / "tokens.npy", "<u2")[:256].reshape(2, -1)
    jobs.append({"folder": KDA / "hf", "tokens": tokens.tolist(), "text": None, "result": root / "kda"})
    (root / "job.json").write_text(json.dumps(jobs, default=str))
    command = [os.environ["TORCH_PYTHON"], Path(__file__).with_name("torch_logits.py"), root / "job.json"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return root


@pytest.mark.parametrize("name", CASES)
def test_transformers_gives_our_logits(name, root):
    theirs, trained = np.load(root / name / "torch.npz"), program(initialize([None, *settings(name)]))
    ours = logits(trained, load_params(trained, str(root / name / "run")), TOKENS)
    print(f"{name}: largest gap {np.abs(ours - theirs['logits']).max():.1e}")
    assert theirs["name"] == f"{CASES[name][0]}ForCausalLM"
    np.testing.assert_allclose(ours, theirs["logits"], rtol=0, atol=1e-4)
    assert theirs["ids"].tolist() == [256, *TEXT.encode()]

    back = program(initialize([None, f"model_name={root / name / 'hf'}", "dtype=float32"]))
    again = logits(back, load_params(back, str(root / name / "hf")), TOKENS)
    np.testing.assert_allclose(again, theirs["logits"], rtol=0, atol=1e-4)


def test_the_stand_ins_for_kdas_kernels(root):
    np.testing.assert_allclose(np.load(root / "kda.npz")["logits"], np.load(KDA / "logits.npy"), atol=2e-5)
