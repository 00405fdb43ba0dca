"""Qwen3.8-Flash-Next's hash, blocks, settings and tensors. end_to_end/test_qwen4.py trains it."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError
from maxtext.layers.block_sparse_attention.blocks import of_sequences
from maxtext.layers.ngram.hashing import hashed
from maxtext.layers.ngram.keys import ngram_of
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from maxtext.specs.sharded_table import table_axes
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import exported, save
from tests.models.test_families import read
from tests.utils.families import FOLDER, tensors
from tests.utils.test_helpers import program, tiny_config

FAMILY, PRESET = "qwen4_exp_text", "model_name=qwen3.8-flash-next"
EMBEDDING = "model.layers.0.ple.ple_embedding"


@pytest.mark.parametrize(("base", "vocab"), [(20_000_000, 248_320), (2_000_000_000, 2**31 - 1), (2, 5)])
def test_the_hash_is_that_of_exact_integers(base, vocab):
    config = tiny_config(use_ple_layer=True, heads_per_ngram=2, ngram_vocab_size_base=base, vocab_size=vocab)
    ngram, history = ngram_of(config, 1), np.random.default_rng(0).integers(0, vocab, (3, 200), np.int32)
    history[:, 0] = vocab - 1
    first, second, third = history.astype(object) * np.array(ngram.multipliers, object)[:, None]
    hashes = np.stack([first ^ second] * 2 + [first ^ second ^ third] * 2, axis=1)
    found = jax.jit(lambda history: hashed(ngram, list(history)))(history)
    assert found.tolist() == (hashes % np.array(ngram.head_rows, object)).tolist()


def test_each_document_counts_its_blocks_from_its_own_start():
    blocks = jax.device_get(jax.jit(lambda: of_sequences(np.array([[0, 1, 2, 0, 1, 2, 3, 4, 0]]), 2))())
    assert blocks.members[0, :3].tolist() == [[0, 1], [3, 4], [5, 6]]
    assert blocks.block_positions[0, :3].tolist() == [0, 0, 2]
    seen = [list(range(*pair)) for pair in np.concatenate(blocks.visible, axis=2)[0]]
    assert seen == [[], [0], [0], [], [1], [1], [1, 2], [1, 2], []]
    earliest = np.array([[each[:1] or [-1] for each in seen]])
    tokens = [[token for token in row if token >= 0] for row in jax.jit(blocks.tokens_of)(earliest).tolist()[0]]
    assert tokens == [[0], [0, 1], [0, 1, 2], [3], [3, 4], [3, 4, 5], [3, 4], [3, 4, 7], [8]]


def test_the_preset_has_the_published_sizes_and_trains_its_indexer():
    config = initialize([None, PRESET])
    spec, ngram = model_spec(config), ngram_of(config, 1)
    table = ngram.rows * 160
    # The publisher gives 125B, 51B more in the table, and 6B active, which is without the embedding and the head.
    assert (int((counts.parameters(spec) - table) / 1e9), int(table / 1e9)) == (125, 51)
    assert round((counts.active_parameters(spec) - 2 * spec.vocab_size * spec.emb_dim) / 1e9) == 6
    assert ngram.multipliers == (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)
    assert spec.indexer_loss.sparse
    fields = config_json.describe(config).fields
    assert (fields["model_type"], fields["ple_layer_ids"], fields["eos_token_id"]) == (FAMILY, [2], 248_044)


def test_every_axis_splits_a_large_table():
    assert table_axes((2**32 + 128, 160), {"data": 4, "fsdp": 32, "tensor": 8}) == (("data", "fsdp"), ("tensor",))
    with pytest.raises(InputError, match="make_ngram_vocab_size_divisible_by=3"):
        table_axes((2**20, 160), {"data": 3})
    with pytest.raises(InputError, match="lower ngram_vocab_size_base"):
        table_axes((2**32, 160), {"fsdp": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_count": 1}, "hc_count=1"),
        ({"output_gate_type": "relu"}, "gdn_output_gate_activation=relu"),
        ({"indexer_kv_heads": 2}, "index_kv_heads=2"),
        ({"indexer_budget": None}, "need indexer_budget"),
        ({"indexer_budget": 6}, "multiple of index_select_block_size=4"),
        ({"indexer_head_dim": 2}, "index_head_dim=2 must hold"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types=sliding_attention"),
        ({"ple_layer_ids": [2]}, "must name linear_attention layers"),
        ({"ple_embed_dim": 30}, "ple_embed_dim=30 must be a multiple of 4"),
        ({"eos_token_id": None}, "needs an eos_token_id"),
    ],
)
def test_what_is_not_built_or_disagrees_is_named(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(FAMILY, tmp_path, **changes)


def test_the_publishers_form_loads_and_a_table_comes_back_in_its_parts(tmp_path):
    theirs = tensors(FOLDER / FAMILY / "hf")
    table = theirs.pop(f"{EMBEDDING}.ngram_embedding.shard_0.weight")
    theirs |= {f"{EMBEDDING}.ngram_embedding.shard_{n}.weight": table[38 * n :][:38] for n in range(11)}
    fields = json.loads((FOLDER / FAMILY / "hf/config.json").read_text())
    fields |= {"layer_types": ["linear_attention", "full_attention"] * 2, "split_ngram_parts": 11}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen4_exp", "text_config": fields}))
    built = program(initialize([None, f"model_name={tmp_path}"]))

    def load(tensors):
        others = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc_hidden.weight"], table)
        wrapped = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
        save_file(wrapped | others, tmp_path / "model.safetensors")
        return load_params(built, str(tmp_path))

    params = load(theirs)
    np.testing.assert_array_equal(params["layers.ngram_0.table"][0], table)
    ours = exported(save(tmp_path / "run", built.config, params), tmp_path / "out", "--tokenizer", "none")
    np.testing.assert_equal(ours, theirs)
    with pytest.raises(InputError, match=r"layer_multipliers of .* is not"):
        load(theirs | {f"{EMBEDDING}.layer_multipliers": np.array([1, 3, 5])})
