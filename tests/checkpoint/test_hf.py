import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.trainers.pre_train.start import load_params
from tests.models.test_transformer import logits
from tests.utils.test_helpers import GOLDENS, program, tiny_config

LLAMA = GOLDENS / "replay/llama3/hf"


def load(folder, *words):
    built = program(initialize([None, f"model_name={folder}", "dtype=float32", *words]))
    return built, load_params(built, str(folder))


@pytest.fixture
def tensors(tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    return load_file(LLAMA / "model.safetensors")


@pytest.mark.parametrize("case", ["llama3", "gemma2"])
def test_weights_convert_to_maxtexts_parametrisation(case):
    folder = GOLDENS / "replay" / case
    words = "fold_query_scale=true scale_embedding=false norm_gain_offset=0 normalize_embedding_logits=true"
    built, params = load(folder / "hf", "override_model_config=true", *words.split())
    tokens = np.fromfile(folder / "tokens.npy", "<u2")[:128].reshape(2, 64)
    np.testing.assert_allclose(logits(built, params, tokens), np.load(folder / "logits.npy"), atol=1e-4)


def test_shards_in_bfloat16(tensors, tmp_path):
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    shards = {name: f"part{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    wanted = tensors["model.layers.1.mlp.down_proj.weight"].astype(np.float32).T
    np.testing.assert_array_equal(load(tmp_path)[1]["layers.mlp.down.kernel"][1], wanted)

    (tmp_path / "part1.safetensors").write_bytes((tmp_path / "part1.safetensors").read_bytes()[:-10])
    with pytest.raises(InputError, match=r"part1\.safetensors is not a whole"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", np.ones(3, "f4"), r"model.norm.weight .*\(3,\).*\(64,\)"),
        ("lm_head.bias", np.ones(3, "f4"), "this model lacks: lm_head.bias"),
    ],
)
def test_tensors_must_match(name, tensor, message, tensors, tmp_path):
    changed = {key: value for key, value in (tensors | {name: tensor}).items() if value is not None}
    save_file(changed, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_weights_are_not_loaded_into_another_architecture_of_the_same_shapes():
    config = tiny_config(base_emb_dim=64, base_mlp_dim=128, head_dim=16, vocab_size=256)
    with pytest.raises(InputError, match=r"rope_max_timescale=500000.*Set model_name="):
        load_params(program(config), str(LLAMA))
