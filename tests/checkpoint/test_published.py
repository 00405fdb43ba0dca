"""Folders in the forms that publishers ship, and exports that keep what came in."""

import base64
import io
import json
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.convert.huggingface.tokenizer.conversion import converted
from maxtext.convert.huggingface.tokenizer.files import Specials
from maxtext.convert.huggingface.weights import reader
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.data.tokenization.vocabularies import open_vocabulary, same_ids
from maxtext.errors import InputError
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import exported, save
from tests.checkpoint.test_hf import load
from tests.utils.families import FOLDER, tensors
from tests.utils.test_helpers import GOLDENS, program, text_settings, tiny_config, train


def folder_of(path, fields, arrays):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(fields))
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path / "model.safetensors")
    return path


def golden(family):
    source = FOLDER / family / "hf"
    return json.loads((source / "config.json").read_text()), tensors(source), load(source)[1]


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name], err_msg=name)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_folder_gives_its_text_model(prefix, tmp_path, capsys):
    fields, arrays, wanted = golden("gemma3_text")
    arrays = {name.replace("model.", prefix, 1): array for name, array in arrays.items()}
    arrays["vision_tower.patch.weight"] = np.ones(3, "f4")
    whole = {"model_type": "gemma3", "text_config": fields, "vision_config": {}}
    assert_equal(load(folder_of(tmp_path, whole, arrays))[1], wanted)
    assert "the vision tower is left out" in capsys.readouterr().err


def test_fused_experts_and_a_layer_for_multi_token_prediction(tmp_path, capsys):
    fields, arrays, wanted = golden("glm4_moe")
    for layer in (1, 2, 3):
        at = f"model.layers.{layer}.mlp.experts."
        gate, up, down = (
            np.stack([arrays.pop(f"{at}{expert}.{role}_proj.weight") for expert in range(8)])
            for role in ("gate", "up", "down")
        )
        arrays |= {f"{at}gate_up_proj": np.concatenate([gate, up], 1), f"{at}down_proj": down}
    arrays["model.layers.4.enorm.weight"] = np.ones(32, "f4")
    assert_equal(load(folder_of(tmp_path, fields | {"num_nextn_predict_layers": 1}, arrays))[1], wanted)
    assert "for multi-token prediction are left out" in capsys.readouterr().err


def test_block_fp8_under_kimi_k2s_model_type(tmp_path):
    fields, arrays, _ = golden("deepseek_v3")
    name, scales = "model.layers.1.self_attn.q_b_proj.weight", np.arange(1, 7, dtype="f4").reshape(3, 2)
    bits = np.full((80, 20), 0x38, "u1")  # 1.0
    bits[79, 19] = 0xC4  # -3.0
    arrays |= {name: bits.view(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}
    fields |= {"model_type": "kimi_k2", "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 16]}}
    wanted = np.kron(scales, np.ones((32, 16)))[:80, :20]
    wanted[79, 19] = -18
    found = load(folder_of(tmp_path, fields, arrays))[1]["layers.attention.query_up.kernel"][1]
    np.testing.assert_array_equal(found, wanted.T)
    part = reader.stored_tensors(str(tmp_path))[name].read((np.array([31, 64]), slice(15, 17)))
    assert part.tolist() == [[1, 2], [5, 6]]
    fields["quantization_config"]["weight_block_size"] = [128, 128]
    with pytest.raises(InputError, match="weight_block_size"):
        load(folder_of(tmp_path, fields, arrays))


def test_mxfp4(tmp_path):
    fields, arrays, _ = golden("gpt_oss")
    blocks, scales = np.zeros((8, 24, 1, 16), "u1"), np.full((8, 24, 1), 127, "u1")
    blocks[5, 3, 0, 1], scales[5, 3] = 0xB7, 125  # Inputs 2 and 3 are 6 and -1.5, over 4. Output 3 is the second up.
    name = "model.layers.2.mlp.experts.gate_up_proj"
    del arrays[name]
    arrays |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    found = load(folder_of(tmp_path, fields | {"quantization_config": {"quant_method": "mxfp4"}}, arrays))[1]
    wanted = np.zeros((8, 32, 12))
    wanted[5, 2:4, 1] = 1.5, -0.375
    np.testing.assert_array_equal(found["layers.moe.experts.up_kernel"][2], wanted)
    assert not found["layers.moe.experts.gate_kernel"][2].any()


def test_a_larger_vocabulary_grows_both_tables():
    _, _, small = golden("granite")
    with pytest.raises(InputError, match="override_model_config"):
        load(FOLDER / "granite/hf", "vocab_size=140")
    _, grown = load(FOLDER / "granite/hf", "vocab_size=140", "override_model_config=true")
    for name in ("embedding", "head"):
        np.testing.assert_array_equal(grown[name][:128], small[name])
        np.testing.assert_allclose(grown[name][128:], np.tile(np.mean(small[name], 0), (12, 1)), atol=1e-6)


def test_a_tied_model_with_a_head_of_its_own_is_refused(tmp_path):
    fields, arrays, wanted = golden("qwen2")
    table = arrays["model.embed_tokens.weight"]
    assert_equal(load(folder_of(tmp_path, fields, arrays | {"lm_head.weight": table.copy()}))[1], wanted)
    with pytest.raises(InputError, match="tie_word_embeddings=true, and an lm_head"):
        load(folder_of(tmp_path, fields, arrays | {"lm_head.weight": table + 1}))


def test_an_export_is_the_model_that_came_in_though_its_folder_is_gone(tmp_path, capsys):
    fields = json.loads((GOLDENS / "replay/llama3/hf/config.json").read_text())
    fields |= {"max_position_embeddings": 4096, "eos_token_id": [256, 257], "pad_token_id": 3, "vocab_size": 264}
    arrays = tensors(GOLDENS / "replay/llama3/hf")
    arrays = {name: np.resize(x, (264, 64)) if len(x) == 256 else x for name, x in arrays.items()}
    source = folder_of(tmp_path / "source", fields, arrays)
    files = tokenizer_files.build(tiny_config(tokenizer_type="bytes"), Specials(256, 257))
    files |= {"generation_config.json": b'{"temperature": 0.6}', "chat_template.jinja": b"{{ messages }}"}
    for name, content in files.items():
        (source / name).write_bytes(content)

    words = [f"model_name={source}", f"load_parameters_path={source}", "enable_tensorboard=false", "steps=1"]
    settings = text_settings(tmp_path) | {"tokenizer_type": "huggingface", "max_target_length": 16}
    train(tmp_path, *words, **settings, per_device_batch_size=1)
    assert "documents end with <|end_of_text|> (257)" in capsys.readouterr().err
    shutil.rmtree(source)
    export.main([None, tmp_path / "run", tmp_path / "out"])
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= fields.items()
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files

    (tmp_path / "run/checkpoints/0/origin/generation_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"origin/generation_config\.json is missing, cut short or changed"):
        export.main([None, tmp_path / "run", tmp_path / "again"])


def test_plain_weights_and_their_config_load_again(tmp_path):
    config = tiny_config(use_attention_gate=True, decoder_block="olmo3", attention_pattern="G", nope_layers="[1]")
    draws = np.random.default_rng(0)
    params = {name: draws.normal(size=x.shape).astype("f4") for name, x in program(config).weights.items()}
    assert_equal(exported(save(tmp_path / "run", config, params), tmp_path / "out", "--plain"), params)
    again = program(initialize([None, tmp_path / "out/maxtext.yml"]))
    assert again.spec.layers == program(config).spec.layers
    assert_equal(load_params(again, str(tmp_path / "out")), params)


def texts(count):
    draws, words = (
        random.Random(0),
        ["the", "cat", "sat", "on", "a", "mat,", "it's", "1234", "café", "京", "<sep>", "aaa"],
    )
    return [
        "".join(draws.choice(words) + draws.choice([" ", " ", "  ", "\n", ""]) for _ in range(9)) for _ in range(count)
    ]


def check_same_ids(config):
    ours = Tokenizer(config)
    specials = Specials(ours.vocabulary.bos, ours.eos, adds_bos=True)
    theirs = tokenizers.Tokenizer.from_str(
        tokenizer_files.build(config, specials, converted(ours))["tokenizer.json"].decode()
    )
    for text in [*texts(60), " lead", "unseen \u03a9\U0001f642"]:
        assert theirs.encode(text).ids == ours.prompt(text), text
    theirs.save(path := f"{config.tokenizer_path}.json")
    reloaded = open_vocabulary(tiny_config(tokenizer_type="huggingface", tokenizer_path=path))
    assert same_ids(ours.vocabulary, reloaded) and not same_ids(
        open_vocabulary(tiny_config(tokenizer_type="bytes")), reloaded
    )
    assert theirs.decode(ours.prompt("the cat sat")) == "the cat sat"
    assert theirs.get_added_tokens_decoder()[ours.eos].special


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "byte_fallback": True, "vocab_size": 320, "normalization_rule_name": "identity"}
        | {"remove_extra_whitespaces": False, "user_defined_symbols": "<sep>"},
        {"model_type": "unigram", "vocab_size": 40},
    ],
)
def test_sentencepiece_exports_with_the_ids_of_training(options, tmp_path):
    library, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    library.SentencePieceTrainer.train(sentence_iterator=iter(texts(300)), model_writer=model, minloglevel=2, **options)
    (tmp_path / "pieces").write_bytes(model.getvalue())
    check_same_ids(tiny_config(tokenizer_type="sentencepiece", tokenizer_path=tmp_path / "pieces", vocab_size=512))


def test_tiktoken_exports_with_the_ids_of_training(tmp_path):
    pytest.importorskip("tiktoken")
    tokens = [bytes([byte]) for byte in range(256)] + [
        b"at",
        b" c",
        b" cat",
        b"th",
        b"the",
        b"aa",
        b"aaa",
        b" on",
        b"12",
    ]
    (tmp_path / "ranks").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(x), n) for n, x in enumerate(tokens)))
    settings = {"tokenizer_type": "tiktoken", "tokenizer_path": tmp_path / "ranks", "tiktoken_style": "llama3"}
    check_same_ids(tiny_config(**settings, vocab_size=512))
