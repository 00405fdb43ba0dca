"""PyTorch's own folders go in, through MaxText's parametrisation, and must come out as they were."""

import errno
import json
import os

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

from maxtext import export
from maxtext.checkpoint import manifest
from maxtext.checkpoint.store import Store
from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.convert.huggingface.weights import writer
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, RunError
from maxtext.trainers.pre_train.start import load_params
from tests.utils.test_helpers import GOLDENS, arguments, program, tiny_config

FOLDED = {"fold_query_scale": True, "scale_embedding": False, "norm_gain_offset": 0, "normalize_embedding_logits": True}
OLMO3_YARN = {"decoder_block": "olmo3", "use_qk_norm": True, "rope_type": "yarn", "attention_pattern": "LG"}
OLMO3_YARN |= {"sliding_window_size": 4}
# Fields that change no logit.
IGNORED = {"max_position_embeddings", "pad_token_id", "eos_token_id", "use_cache"}


def save(folder, config, params, averaged=None, data=None):
    store = Store(folder / "checkpoints", config, manifest.describe(config, data or {}, 1))
    store.save(0, {"params": params}, {}, averaged)
    store.close()
    return folder


def imported(case, **settings):
    source = GOLDENS / "replay" / case / "hf"
    config = initialize([None, *arguments(model_name=source, override_model_config=True, **settings)])
    return config, load_params(program(config), str(source))


def exported(run, out, *options):
    export.main([None, run, out, *options])
    files = json.loads((out / writer.INDEX).read_text())["weight_map"]
    contents = {file: load_file(out / file) for file in set(files.values())}
    return {name: contents[file][name] for name, file in files.items()}


@pytest.fixture(scope="module")
def tiny():
    config = tiny_config(tokenizer_type="bytes")
    return config, {name: np.ones(shape.shape, "f4") for name, shape in program(config).weights.items()}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    config, params = tiny
    averaged = {name: 1e5 * weight for name, weight in params.items()}
    return save(tmp_path_factory.mktemp("run"), config, params, averaged)


@pytest.mark.parametrize("case", ["llama3", "qwen3", "gemma2", "olmo3", "qwen3_moe", "mixtral", "olmoe3_hybrid"])
def test_each_family_comes_out_as_pytorch_wrote_it(case, tmp_path):
    source, out = GOLDENS / "replay" / case / "hf", tmp_path / "out"
    config, params = imported(case, **({} if case == "olmoe3_hybrid" else FOLDED))
    got = exported(save(tmp_path / "run", config, params), out, "--shard-size", "100kB")
    wanted = load_file(source / "model.safetensors")
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(got[name], tensor, atol=1e-6, strict=True)
    assert all(sum(x.nbytes for x in load_file(file).values()) <= 100_000 for file in out.glob("*.safetensors"))

    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, source))
    shared = ours.keys() & theirs.keys() - IGNORED
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    back = load_params(program(config), str(out))
    for name, weight in params.items():
        np.testing.assert_allclose(back[name], weight, atol=1e-6)


def from_four_devices(folder):
    """Each weight is then several chunks, and a small shard takes them one by one."""
    config, params = imported("mixtral", ici_expert_parallelism=2)
    return exported(save(folder / "run", config, params), folder / "out", "shard_size=20kB", "dtype=bfloat16")


def test_a_checkpoint_in_chunks_to_bfloat16(four_devices, tmp_path):
    got = four_devices(from_four_devices, tmp_path)
    for name, tensor in load_file(GOLDENS / "replay/mixtral/hf/model.safetensors").items():
        np.testing.assert_array_equal(got[name], tensor.astype(ml_dtypes.bfloat16), strict=True)


def test_the_averaged_weights_are_exported_with_a_tokenizer_of_bytes(run, tmp_path):
    assert (exported(run, tmp_path)["lm_head.weight"] == 1e5).all()
    text = "".join(map(chr, range(300))) + " \u4e16\U0001f642  x\n"
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode(text).ids == [256, *text.encode()]
    assert tokenizer.decode([256, *text.encode(), 257]) == text
    assert json.loads((tmp_path / "config.json").read_text())["eos_token_id"] == 257


def test_a_hugging_face_tokenizer_is_copied_and_can_move(run, tiny, tmp_path):
    exported(run, tmp_path / "first")
    config = tiny_config(tokenizer_type="huggingface", tokenizer_path=tmp_path / "gone")
    used = Tokenizer(config.model_copy(update={"tokenizer_path": str(tmp_path / "first")})).fingerprint
    second = save(tmp_path / "run", config, tiny[1], data={"the tokenizer": used})
    with pytest.raises(InputError, match=r"gone has no tokenizer\.json.*--tokenizer PATH"):
        exported(second, tmp_path / "out")
    exported(second, tmp_path / "out", "--tokenizer", tmp_path / "first")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()


@pytest.mark.parametrize(("kind", "name"), [("sentencepiece", "tokenizer.model"), ("tiktoken", "tokenizer.tiktoken")])
def test_a_folder_with_only_another_kind_of_tokenizer_has_that(kind, name, tmp_path):
    (tmp_path / name).write_bytes(b"pieces")
    (tmp_path / "config.json").write_text(json.dumps(config_json.describe(tiny_config()).fields))
    again = initialize([None, f"model_name={tmp_path}"])
    assert (again.tokenizer_type, again.tokenizer_path) == (kind, str(tmp_path / name))


@pytest.mark.parametrize(
    ("preset", "name"),
    [("mistral-7b", "Mistral"), ("gemma2-27b", "Gemma2"), ("olmo3-7b", "Olmo3"), ("olmo35-tiny", "Olmo3Moe")],
)
def test_a_preset_has_its_publishers_class(preset, name):
    fields = config_json.describe(initialize([None, f"model_name={preset}"])).fields
    assert fields["architectures"] == [f"{name}ForCausalLM"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mlp_activations": "[relu]"}, r"LlamaForCausalLM, cannot have mlp_activations=\[relu\]\."),
        ({"attention_pattern": "LG", "sliding_window_size": 4}, "cannot have attention_pattern=LG"),
        ({"rope_type": "nope"}, "cannot have rope_type=nope"),
        ({"use_attention_gate": True}, "cannot have use_attention_gate=true. --plain"),
        (OLMO3_YARN | {"rope_truncate": False}, "Olmo3ForCausalLM, cannot have rope_truncate=false"),
        ({"final_logits_soft_cap": 3}, "cannot have final_logits_soft_cap=3"),
        ({"num_experts": 4, "routed_bias": True}, "MixtralForCausalLM, cannot have routed_bias=true"),
        ({"decoder_block": "olmoe3", "num_experts": 4, "routed_scaling_factor": 2.5}, "routed_scaling_factor=2.5"),
    ],
)
def test_what_no_class_computes_is_refused_by_key(settings, message):
    with pytest.raises(InputError, match=message):
        config_json.describe(tiny_config(**settings))


def test_nothing_is_overwritten_or_left_half_written(run, tmp_path, monkeypatch):
    (tmp_path / "mine").write_text("kept")
    for out in (tmp_path, tmp_path / "mine"):
        with pytest.raises(InputError, match="not an empty folder"):
            exported(run, out)
    with pytest.raises(InputError, match="beyond the range of float16"):
        exported(run, tmp_path / "out", "--dtype", "float16")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        exported(run, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("fails_at", [None, "config.json"])
def test_a_mount_that_renames_no_folder_gets_the_config_last(fails_at, run, tmp_path, monkeypatch):
    rename, moved = os.rename, []

    def as_gcsfuse(old, new):
        if os.path.isdir(old):
            raise OSError(errno.EMFILE, "Too many open files")
        if os.path.basename(new) == fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        moved.append(os.path.basename(new))
        rename(old, new)

    monkeypatch.setattr(os, "rename", as_gcsfuse)
    if fails_at:
        with pytest.raises(RunError, match="No space left"):
            exported(run, tmp_path / "out")
        assert moved and not list(tmp_path.glob("*/*"))
    else:
        assert (exported(run, tmp_path / "out")["model.norm.weight"] == 1e5).all()
        assert moved[-1] == "config.json" and os.listdir(tmp_path) == ["out"]


def test_bad_arguments_are_named(run, tmp_path):
    with pytest.raises(InputError, match="holds no checkpoint"):
        exported(tmp_path, tmp_path / "out")
    with pytest.raises(InputError, match="--shard-size 0GB"):
        exported(run, tmp_path / "out", "--shard-size", "0GB")
