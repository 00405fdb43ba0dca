"""Trains DeepSeek V4's parts from scratch, and checks what the goldens of test_families.py leave out."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.layers.compressed_attention.keys import SPARSE
from maxtext.layers.stacks import stacks
from maxtext.models.context import context_of
from maxtext.models.weights import bind
from maxtext.trainers.pre_train.start import load_params
from tests.models.test_transformer import logits, random_params
from tests.reference.compressed_attention import indexer_losses
from tests.utils.families import FOLDER
from tests.utils.test_helpers import column, program, text_settings, tiny_config, train

V4 = {"decoder_block": "deepseek4", "base_num_kv_heads": 1, "compress_ratios": "[8,4]", "sliding_window_size": 6}
V4 |= {"q_lora_rank": 16, "qk_rope_head_dim": 4, "o_groups": 2, "o_lora_rank": 8, "mhc_expansion_rate": 2}
V4 |= {"indexer_n_heads": 8, "indexer_head_dim": 6, "indexer_topk": 3, "indexer_loss_scaling_factor": 1}
V4 |= {"indexer_sparse_training": True, "num_experts": 4, "num_experts_per_tok": 2, "first_num_hash_layers": 1}
V4 |= {"shared_experts": 1, "balancing_recipe": "deepseek_v3"}


@pytest.mark.parametrize(
    "settings", [{"indexer_topk": 2}, {"indexer_topk": 5}, {"indexer_sparse_training": False}], ids=str
)
def test_the_indexers_loss_matches_numpy_and_trains_only_the_indexer(settings):
    """With two of 20 entries the queries gather them, and with five they mask the others."""
    config = tiny_config(**V4 | settings, max_target_length=80)
    built, random = program(config), np.random.default_rng(0)
    params, x = random_params(built), random.normal(size=(1, 80, 32)).astype("f4")
    batch = assemble([[np.zeros(size + 1, int) for size in (23, 2, 50)]], 1, 80, packed=True)

    def loss(params, x):
        given = jax.tree.map(jax.numpy.array, (batch.inputs, batch.positions, batch.segments))
        context = replace(context_of(built.spec, built.model.target, *given), keys=jax.random.key(0)[None])
        weights = jax.tree.map(lambda weight: weight[0], bind(built.model, params).layers[SPARSE])
        values = stacks(built.spec)[SPARSE].forward(weights, x, context).losses["indexer_loss"].values[0]
        return values.sum(), values

    (gradients, of_input), found = jax.device_get(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x))
    weights = {name.removeprefix(f"layers.{SPARSE}."): value[0] for name, value in params.items()}
    wanted = np.concatenate([indexer_losses(config, weights, part) for part in np.split(x[0, :75], [23, 25])])
    np.testing.assert_allclose(found[:75], wanted, atol=1e-5)
    assert {name for name in gradients if gradients[name].any()} == {name for name in params if ".indexer." in name}
    assert not of_input.any()


def check_packed(**more):
    case = FOLDER / "deepseek_v4"
    words = [f"model_name={case / 'hf'}", "dtype=float32", "max_target_length=160", "per_device_batch_size=1"]
    built = program(initialize([None, *words], **more))
    params, tokens = load_params(built, str(case / "hf")), np.fromfile(case / "tokens.npy", "<u2")
    rows = [(19, 3, 75, 34, 1, 16), (80, 33, 47)]
    batch = assemble([[tokens[: size + 1] for size in sizes] for sizes in rows], 2, 160, packed=True)
    found, wanted = (
        logits(built, params, batch.inputs, batch.positions, batch.segments),
        np.load(case / "logits.npy")[0],
    )
    for row, sizes in zip(found, rows, strict=True):
        np.testing.assert_allclose(row[: sum(sizes)], np.concatenate([wanted[:size] for size in sizes]), atol=1e-4)


@pytest.mark.on_request("tests/models/test_families.py packs two documents on one device")
def test_many_packed_documents_get_transformers_logits_across_devices(eight_devices):
    eight_devices(check_packed, ici_fsdp_parallelism=2, ici_context_parallelism=4)


def test_a_table_that_repeats_an_expert_gives_it_both_weights():
    built = program(tiny_config(**V4 | {"shared_experts": 0}))
    params, x = random_params(built), np.random.default_rng(0).normal(size=(1, 32, 32)).astype("f4")
    params["layers.hash_moe.router.expert_ids"][:] = 3

    def forward(params):
        weights = jax.tree.map(lambda weight: weight[0], bind(built.model, params).layers["hash_moe"])
        context = context_of(built.spec, built.model.target, np.zeros((1, 32), int))
        return stacks(built.spec)["hash_moe"].forward(weights, x, context).value

    gate, up, down = (params[f"layers.hash_moe.experts.{name}_kernel"][0, 3] for name in ("gate", "up", "down"))
    wanted = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    np.testing.assert_allclose(jax.jit(forward)(params), wanted, atol=1e-4)


PAIRS = {
    "bfloat16": {"dtype": "bfloat16", "scan_layers": True, "remat_policy": "full"},
    "mtp-muon-ema": {"mtp_num_layers": 1, "opt_type": "muon", "ema_decay": 0.9, "weight_dtype": "bfloat16"},
    "int8-only-hashing": {"quantization": "int8", "dtype": "bfloat16", "first_num_hash_layers": 2},
}


@pytest.mark.on_request("each takes about 20 seconds", except_for=["bfloat16"])
@pytest.mark.parametrize("pair", PAIRS)
def test_it_learns_from_scratch_and_keeps_its_hash_table(pair, tmp_path):
    settings = V4 | PAIRS[pair] | text_settings(tmp_path, 400) | {"steps": 30, "checkpoint_period": 30}
    rows = train(tmp_path, **settings)
    assert rows[-1]["learning/lm_loss"] < 0.5 * rows[0]["learning/lm_loss"]
    assert rows[0]["learning/indexer_loss"] > 0
    table = load_params(program(tiny_config(**settings)), str(tmp_path / "run"))["layers.hash_moe.router.expert_ids"]
    np.testing.assert_allclose(np.sort(np.reshape(table, (-1, 4))) - np.arange(4), 0, atol=1e-4)


@pytest.mark.on_request("it takes about 20 seconds")
def test_the_warm_up_lowers_the_indexers_loss_and_nothing_else(tmp_path):
    settings = {"indexer_sparse_training": False, "trainable_parameters_mask": "[indexer]", "balancing_recipe": "none"}
    rows = train(tmp_path, **V4 | settings, steps=30, reuse_example_batch=1)
    assert rows[-1]["learning/indexer_loss"] < 0.5 * rows[0]["learning/indexer_loss"]
    assert len(set(column(rows, "learning/lm_loss"))) == 1


LAYOUTS = {
    "tokens": {"ici_fsdp_parallelism": 1, "ici_context_parallelism": 2, "ici_tensor_parallelism": 2},
    "warm-up": {"ici_fsdp_parallelism": 1, "ici_context_parallelism": 2, "ici_tensor_sequence_parallelism": 2},
}


@pytest.mark.on_request("each takes about 45 seconds")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mesh_trains_the_indexer_on_packed_text_as_one_device_does(layout, tmp_path, four_devices):
    settings = V4 | text_settings(tmp_path) | {"steps": 3, "indexer_sparse_training": layout != "warm-up"}
    settings |= {"indexer_topk": 2, "max_target_length": 80, "opt_type": "sgd"}
    wanted = train(tmp_path / "one", **settings)
    found = four_devices(train, tmp_path / "mesh", **settings | LAYOUTS[layout], per_device_batch_size=1)
    for name in ("lm_loss", "indexer_loss", "raw_grad_norm"):
        np.testing.assert_allclose(column(found, f"learning/{name}"), column(wanted, f"learning/{name}"), rtol=1e-4)


@pytest.mark.on_request("it takes about 30 seconds")
def test_it_learns_under_diloco(tmp_path, four_devices):
    replicas = {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 3, "per_device_batch_size": 1}
    rows = four_devices(train, tmp_path, **V4 | replicas | text_settings(tmp_path, 400), steps=24)
    assert rows[-1]["learning/lm_loss"] < 0.7 * rows[0]["learning/lm_loss"]


@pytest.mark.on_request("it takes about 15 seconds")
def test_hyper_connections_train_a_dense_model_under_mup(tmp_path):
    settings = {"mhc_expansion_rate": 3, "parametrization": "mup", "mup_base_emb_dim": 16, "steps": 30}
    rows = train(tmp_path, **settings | text_settings(tmp_path, 400))
    assert rows[-1]["learning/loss"] < 0.7 * rows[0]["learning/loss"]
