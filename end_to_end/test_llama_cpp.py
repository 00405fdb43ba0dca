"""llama.cpp's own converter takes an export, and llama.cpp then gives our ids and logits for a text.

LLAMA_CPP is a folder with convert_hf_to_gguf.py and llama-debug. TORCH_PYTHON is the Python of an environment with
torch, transformers, gguf and sentencepiece. install_readers.sh makes both. The converter knows only published
tokenizers, so the models take GPT-2's from the hub.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from end_to_end.test_export import random_run, settings
from maxtext import export
from maxtext.convert.huggingface.families import ignored
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.storage import hub
from tests.models.test_transformer import logits

GPT2 = "openai-community/gpt2"
pytestmark = [pytest.mark.needs_torch, pytest.mark.needs_variable("LLAMA_CPP"), pytest.mark.needs_hub(GPT2)]

SQUARE_STATE = {"gdn_key_head_dim": 16, "gdn_value_head_dim": 16}
# What each case of test_export.py changes for llama.cpp, which builds in some of each publisher's choices.
CASES = {
    "llama3.1": {},
    "llama, uneven heads": {"rope_attention_scaling": True},
    "qwen3": {"attention_pattern": "G"},
    "smollm3": {"nope_layer_interval": 4, "base_num_decoder_layers": 4},
    "granite": {},
    "olmo2": {},
    "olmo3": {},
    "gemma3": {"attention_pattern": "LLLLLG", "base_num_decoder_layers": 6, "query_pre_attn_scalar": 8},
    "mixtral": {},
    "qwen3_moe": {"first_num_dense_layers": 0},
    "olmoe": {"clip_qkv": 0, "base_num_kv_heads": 4},
    "afmoe": {},
    "gpt_oss": {},
    "glm4_moe": {},
    "llama4, Scout": {
        "nope_layer_interval": 4,
        "base_num_decoder_layers": 4,
        "num_experts": 16,
        "num_experts_per_tok": 1,
    }
    | {"chunk_attn_window_size": 8192, "temperature_floor_scale": 8192},
    "deepseek_v3": {},
    "kimi_linear": {"kda_num_heads": 4},
    "qwen3_next": SQUARE_STATE | {"first_num_dense_layers": 0},
    "qwen3_5": SQUARE_STATE | {"attention_bias": False, "attention_gate_bias": False},
}
TEXT = "The tide came in over the flats before dawn, and by noon every boat in the harbour was afloat again."
# Imports the converter once for all the folders. One that it refuses fails its own test alone.
CONVERT = """
import sys, traceback
from convert_hf_to_gguf import main
for folder in sys.argv[1:]:
    sys.argv[1:] = [f"{folder}/hf", "--outtype", "f32", "--outfile", f"{folder}/model.gguf"]
    try:
        main()
    except (Exception, SystemExit):
        open(f"{folder}/refusal", "w").write(traceback.format_exc())
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Exports and converts every case, and returns the folder, program and weights of each."""
    gpt2 = tokenizers.Tokenizer.from_file(str(hub.locate(f"hf://{GPT2}", "tokenizer.json")))
    gpt2.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])  # The converter looks for these in GLM's.
    gpt2.save(str(tokenizer := tmp_path_factory.mktemp("gpt2") / "tokenizer.json"))
    text = {"tokenizer_type": "huggingface", "tokenizer_path": tokenizer, "vocab_size": gpt2.get_vocab_size()}
    text |= {"add_bos": False, "eos_token_id": 50_256}
    found = {}
    for name, changes in CASES.items():
        folder = tmp_path_factory.mktemp("llama_cpp")
        found[name] = folder, *random_run(folder / "run", *settings(name, **text, **changes))
        export.main([None, folder / "run", folder / "hf"])
    command = [os.environ["TORCH_PYTHON"], "-c", CONVERT, *(folder for folder, *_ in found.values())]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.environ["LLAMA_CPP"]}
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env=environment)
    return found


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_our_logits(name, converted):
    folder, built, params = converted[name]
    assert not (folder / "refusal").exists(), (folder / "refusal").read_text()
    assert not ignored.by_server(json.loads((folder / "hf/config.json").read_text()))
    command = [Path(os.environ["LLAMA_CPP"], "llama-debug"), "--model", folder / "model.gguf", "--prompt", TEXT]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]
    command += ["--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)

    (ids,) = Tokenizer(built.config).vocabulary.encode([TEXT])
    assert np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32).tolist() == list(ids)
    ours, theirs = logits(built, params, np.array([ids]))[0, -1], np.fromfile(folder / "llamacpp-model.bin", "f4")
    print(f"{name}: largest gap {np.abs(ours - theirs).max():.1e}")
    tolerance = 2e-3 if name == "gemma3" else 1e-4  # llama.cpp's GELU is a float16 table.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
