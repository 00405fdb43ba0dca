"""Qwen3.8-Flash-Next's parts in training: packed documents, the indexer's loss, the sharded table, other features."""

import jax
import numpy as np
import pytest

from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.kernels.sharded_table import look_up
from maxtext.layers.stacks import stacks
from maxtext.models.context import context_of
from maxtext.models.scan import nth
from maxtext.models.weights import bind, initial_values
from maxtext.trainers.pre_train import kernel_check
from maxtext.trainers.pre_train.start import load_params
from tests.models.test_transformer import logits
from tests.reference import sparse_attention as reference
from tests.utils.families import FOLDER
from tests.utils.test_helpers import TINY, arguments, column, program, text_settings, tiny_config, train

SMALL = {
    "decoder_block": "qwen3_8_flash_next",
    "attention_pattern": "KG",
    "hc_count": 2,
    "hc_lowrank": 8,
    "index_select_budget": 6,
    "index_select_block_size": 3,
    "index_head_dim": 8,
    "indexer_loss_scaling_factor": 1,
    "indexer_sparse_training": True,
    "gdn_num_key_heads": 2,
    "gdn_num_value_heads": 4,
    "gdn_key_head_dim": 8,
    "gdn_value_head_dim": 8,
    "use_ple_layer": True,
    "ple_layer_id": 0,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def test_each_packed_document_gets_the_logits_that_it_gets_alone():
    source = FOLDER / "qwen4_exp_text/hf"
    built = program(initialize([None, f"model_name={source}", "dtype=float32", "scan_layers=true"]))
    random = np.random.default_rng(0)
    documents = [random.integers(0, 128, size + 1) for size in (27, 2, 33, 30)]
    batch = assemble([documents, *([each] for each in documents)], 5, 96, packed=True)
    found = logits(built, load_params(built, str(source)), batch.inputs, batch.positions, batch.segments)
    alone = np.concatenate([row[: len(each) - 1] for row, each in zip(found[1:], documents, strict=True)])
    np.testing.assert_allclose(found[0, : len(alone)], alone, atol=1e-5)


def divergences(weights, x, sparse):
    """Returns the indexer's loss at each token of one document, for SMALL's attention without RoPE."""

    def heads(name):
        projected = (x @ weights[f"{name}.kernel"]).reshape(len(x), -1, 8)
        if name == "indexer.key":
            projected = projected[: len(x) // 3 * 3].reshape(-1, 3, 8).mean(1)
        return projected / np.sqrt((projected**2).mean(-1, keepdims=True) + 1e-5)

    query, key, own_query, own_key = map(heads, ("query", "key", "indexer.query", "indexer.key"))
    found = np.zeros(len(x))
    for token in range(2, len(x)):
        scores = reference.index_scores(own_query[token], own_key, np.full(4, 8**-0.5))
        visible = range((token + 1) // 3)
        blocks = reference.best(scores, visible, 2 if sparse else len(visible))
        seen = [3 * block + n for block in blocks for n in range(3)] + [*range(3 * len(visible), token + 1)]
        attention = reference.attend(query[token] * 8**-0.5, key, key, seen)[1][:, : 3 * len(blocks)]
        found[token] = reference.divergence(attention.reshape(4, -1, 3).sum(2), scores[blocks])
    return found


@pytest.mark.parametrize("sparse", [False, True], ids=["warm-up", "sparse"])
def test_the_indexers_loss_matches_numpy_and_reaches_only_the_indexer(sparse):
    built = program(tiny_config(**SMALL | {"rope_type": "nope", "indexer_sparse_training": sparse}))
    stack, x = "block_sparse_attention", np.random.default_rng(0).normal(size=(1, 32, 32)).astype(np.float32)
    positions, segments = np.r_[:13, :19][None], np.repeat([1, 2], [13, 19])[None]
    params = jax.jit(lambda: initial_values(built.model, 0))()

    def total(params, x):
        context = context_of(built.spec, built.target, segments, positions, segments, keys=np.zeros(1))
        output = stacks(built.spec)[stack].forward(nth(bind(built.model, params).layers[stack], 0), x, context)
        return (values := output.losses["indexer_loss"].values).sum(), values

    (gradients, of_input), found = jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)
    own = {name.removeprefix(f"layers.{stack}."): np.float64(each[0]) for name, each in params.items()}
    wanted = np.concatenate([divergences(own, document, sparse) for document in (x[0, :13], x[0, 13:])])
    np.testing.assert_allclose(found[0], wanted, atol=1e-5)
    assert {name for name in params if np.any(gradients[name])} == {name for name in params if "indexer" in name}
    assert not np.any(of_input)


def check_lookup(table_rows, **mesh):
    rules, random = program(tiny_config(**mesh)).target.rules, np.random.default_rng(0)
    table, factors = (random.normal(size=shape).astype(np.float32) for shape in ((table_rows, 8), (8, 16, 2, 8)))
    # The second head asks only the last device, which takes several rounds.
    offsets, rows = (0, table_rows - 50), random.integers(0, [table_rows, 50], (8, 16, 2), np.int32)

    def total(table):
        return ((found := look_up(table, offsets, rows, np.float32, rules)) * factors).sum(), found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(table)
    np.testing.assert_array_equal(found, table[rows + offsets])
    np.add.at(wanted := np.zeros_like(table), rows + offsets, factors)
    np.testing.assert_allclose(gradient, wanted, atol=1e-5)


@pytest.mark.parametrize("table_rows", [400, 404], ids=["by rows", "by columns too"])
def test_a_sharded_table_gives_its_rows_and_their_gradient(table_rows, eight_devices):
    eight_devices(check_lookup, table_rows, ici_data_parallelism=2, ici_fsdp_parallelism=2, ici_context_parallelism=2)


@pytest.mark.on_request("each trains a model")
@pytest.mark.parametrize(
    "more",
    [
        {
            "dtype": "bfloat16",
            "opt_type": "muon",
            "mtp_num_layers": 1,
            "parametrization": "mup",
            "mup_base_emb_dim": 16,
        },
        {"dtype": "bfloat16", "quantization": "int8", "logits_via_embedding": True, "indexer_sparse_training": False},
    ],
    ids=["muon, mtp and mup", "int8, tied and warm-up"],
)
def test_it_learns_from_scratch_and_exports(more, tmp_path):
    rows = train(tmp_path, **SMALL | text_settings(tmp_path, 300) | more, steps=30)
    assert rows[-1]["learning/lm_loss"] < rows[0]["learning/lm_loss"] - 1
    assert min(column(rows, "learning/indexer_loss")) > 0
    export.main([None, tmp_path / "run", tmp_path / "hf", "--tokenizer", "none"])
    ours = program(initialize([None, *arguments(**TINY | SMALL | more | {"dtype": "float32", "quantization": ""})]))
    theirs = program(initialize([None, f"model_name={tmp_path / 'hf'}", "dtype=float32"]))
    tokens = np.arange(64).reshape(2, 32)
    found = logits(theirs, load_params(theirs, str(tmp_path / "hf")), tokens)
    np.testing.assert_allclose(found, logits(ours, load_params(ours, str(tmp_path / "run")), tokens), atol=1e-4)


@pytest.mark.on_request("it trains a model")
def test_the_warm_up_lowers_the_indexers_loss_and_changes_nothing_else(tmp_path):
    only = {"indexer_sparse_training": False, "trainable_parameters_mask": "[indexer]", "reuse_example_batch": True}
    rows = train(tmp_path, **SMALL | only, steps=30)
    assert rows[-1]["learning/indexer_loss"] < 0.5 * rows[0]["learning/indexer_loss"]
    assert len(set(column(rows, "learning/lm_loss"))) == 1


def check_trials(**settings):
    outcomes = list(kernel_check.outcomes(program(tiny_config(**SMALL | settings))))
    assert all(each.passed for each in outcomes), outcomes
    assert {"n-gram lookup", "attention on chosen blocks of 512 tokens, gathered"} <= {each.name for each in outcomes}


@pytest.mark.on_request("it compiles for four devices")
def test_the_kernels_pass_their_trials(four_devices):
    four_devices(check_trials, max_target_length=128, ici_tensor_parallelism=2)


@pytest.mark.on_request("it trains twice")
def test_data_replicas_share_the_table_and_train_as_one_device_does(tmp_path, four_devices):
    settings = SMALL | text_settings(tmp_path) | {"steps": 3}
    mesh = {"ici_data_parallelism": 2, "ici_fsdp_transpose_parallelism": 2, "rows_per_pass": 1}
    found = four_devices(train, tmp_path / "four", **settings | mesh, per_device_batch_size=2)
    wanted = train(tmp_path / "one", **settings, per_device_batch_size=8)
    for name in ("learning/lm_loss", "learning/indexer_loss", "learning/raw_grad_norm"):
        np.testing.assert_allclose(column(found, name), column(wanted, name), rtol=1e-3)


@pytest.mark.on_request("it compiles for four devices")
def test_it_learns_under_diloco(tmp_path, four_devices):
    mesh = {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 2, "per_device_batch_size": 1}
    rows = four_devices(train, tmp_path, **SMALL | text_settings(tmp_path) | mesh | {"attention_pattern": "G"})
    assert rows[-1]["learning/lm_loss"] < rows[0]["learning/lm_loss"] - 0.5
