"""Multi-token prediction and QK-clip, on latent attention."""

import json

import jax
import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.layers.attention.qk_clip import MaxLogits
from maxtext.layers.statistics import StepTotals
from maxtext.models.weights import bind
from maxtext.specs import counts
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import exported, save
from tests.checkpoint.test_published import assert_equal
from tests.models.test_transformer import random_params
from tests.reference import deepseek as reference
from tests.utils.families import FOLDER
from tests.utils.test_helpers import program, tiny_config, train

LATENT = {"attention_type": "mla", "q_lora_rank": 12, "kv_lora_rank": 10, "fold_query_scale": False}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5, "attention": "dot_product"}
DOCUMENTS = [np.random.default_rng(size).integers(264, size=size) for size in (14, 2, 3, 12)]


def objective(built, params):
    """Returns the summed loss of one micro-batch, with its sums and statistics by name."""
    batch = jax.device_put(assemble([DOCUMENTS[:3], DOCUMENTS[3:]], 2, 32, packed=True))
    fields, totals = built.loss.fields(batch)[0], built.loss.totals(batch)
    run = jax.jit(lambda params: built.loss(bind(built._trained_model, params), batch, None, fields, totals))
    with jax.default_matmul_precision("highest"):
        total, (sums, aux) = run(params)
    return total, sums | {name: each.values for name, each in aux.items()}


@pytest.mark.parametrize(("depth", "normed", "tiles"), [(1, True, 1), (2, False, 4)])
def test_the_loss_is_numpys_over_each_document_alone(depth, normed, tiles):
    keys = {"mtp_num_layers": depth, "mtp_norm_main_hidden_state": normed, "mtp_loss_scaling_factor": 0.3}
    built = program(tiny_config(**LATENT | keys, num_vocab_tiling=tiles, scan_layers=not normed))
    params = random_params(built)
    total, sums = objective(built, params)
    runs = [reference.run(built.config, params, document) for document in DOCUMENTS]
    main, ahead = (np.concatenate([run[which] for run in runs]) for which in (0, 1))
    assert (len(main), len(ahead)) == (27, 23 if depth == 1 else 43)
    assert sums["cross_entropy"] == pytest.approx(main.sum(), rel=1e-5)
    assert sums["mtp_loss"].sum() == pytest.approx(ahead.mean(), rel=1e-5)
    assert total / 27 == pytest.approx(main.mean() + 0.3 * ahead.mean(), rel=1e-5)


def test_a_layer_costs_its_own_weights_and_the_output_matrix_again():
    plain, deeper, ahead = (
        program(tiny_config(**keys)).spec for keys in ({}, {"base_num_decoder_layers": 3}, {"mtp_num_layers": 1})
    )
    assert counts.parameters(ahead) - counts.parameters(deeper) == 2 * 32 * 32 + 3 * 32
    assert counts.flops_per_token(ahead, 32).total - counts.flops_per_token(deeper, 32).total == 6 * 32 * (64 + 264)
    assert plain.layers == ahead.layers


@pytest.mark.slow
def test_a_run_logs_it_apart_and_clips(tmp_path):
    keys = {"mtp_num_layers": 1, "use_qk_clip": True, "qk_clip_threshold": 0.5, "learning_rate": 0, "steps": 2}
    first, second = train(tmp_path, **LATENT | keys, base_num_decoder_layers=1, enable_checkpointing=False)
    assert first["learning/mtp_loss"] == pytest.approx(0.1 * first["learning/mtp_loss_unscaled"])
    assert first["learning/loss"] == pytest.approx(first["learning/lm_loss"] + first["learning/mtp_loss"])
    assert first["learning/max_logits"] > 2
    assert second["learning/max_logits"] == pytest.approx(0.5, rel=0.3)  # The second layer's inputs have changed.


@pytest.mark.parametrize("keys", [LATENT, {"attention_bias": True}, {"base_num_kv_heads": 4, "attention_bias": True}])
def test_clipping_brings_only_the_heads_above_the_threshold_to_it(keys):
    built = program(tiny_config(**keys, use_qk_clip=True, base_num_decoder_layers=1))
    params = random_params(built)
    before = np.asarray(objective(built, params)[1]["max_logits"]).max(1)
    if keys is LATENT:
        by_numpy = np.max([reference.run(built.config, params, document)[2] for document in DOCUMENTS], 0)
        np.testing.assert_allclose(before, by_numpy, rtol=1e-4)
    threshold = float(np.median(before))
    step = StepTotals(built.config.updated({"qk_clip_threshold": threshold}), built.spec, built.layout, None, None)
    clipped = params | MaxLogits().new_weights(before[:, None], (0,), step, params, params, skipped=0)
    after = objective(built, clipped)[1]["max_logits"].max(1)
    np.testing.assert_allclose(after, np.minimum(before, threshold), rtol=1e-4)
    if keys is LATENT:  # The keys take the square root, and the values nothing.
        ratio = (clipped["layers.attention.key_value_up.kernel"] / params["layers.attention.key_value_up.kernel"])[0, 0]
        wanted = [[min(threshold / top, 1) ** 0.5] * 6 + [1] * 5 for top in before[0]]
        np.testing.assert_allclose(ratio.reshape(4, 11), wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "tensor", "field"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight", "num_nextn_predict_layers"),
        ("qwen3_next", "mtp.fc.weight", "mtp_num_hidden_layers"),
    ],
)
def test_the_layer_goes_out_to_a_folder_and_comes_back_or_is_named(family, tensor, field, tmp_path, capsys):
    source = FOLDER / family / "hf"
    plain, built = (program(initialize([None, f"model_name={source}", f"mtp_num_layers={n}"])) for n in (0, 1))
    params = random_params(built)
    run = save(tmp_path / "run", built.config, params)
    written = exported(run, tmp_path / "out", "--tokenizer", "none")
    np.testing.assert_array_equal(written[tensor], params["layers.mtp.projection.kernel"][0].T)
    assert json.loads((tmp_path / "out/config.json").read_text())[field] == 1
    assert_equal(load_params(built, str(tmp_path / "out")), params)
    assert "left out" not in capsys.readouterr().err

    main = {name: params[name][: shape.shape[0]] for name, shape in plain.weights.items()}
    for place in (tmp_path / "out", run):
        assert_equal(load_params(plain, str(place)), main)
        assert "for multi-token prediction" in capsys.readouterr().err


def test_weights_without_the_layer_get_a_new_one(tmp_path, capsys):
    plain, built = (program(tiny_config(mtp_num_layers=depth, tokenizer_type="bytes")) for depth in (0, 1))
    params = random_params(plain)
    found, new = load_params(built, str(save(tmp_path / "run", plain.config, params))), built.initial_params()
    assert "start from random weights" in capsys.readouterr().err
    assert_equal(
        found,
        {name: np.concatenate([params.get(name, x[:0]), x[len(params.get(name, ())) :]]) for name, x in new.items()},
    )
    assert len(exported(save(tmp_path / "deeper", built.config, found), tmp_path / "out")) == 3 + 2 * 9
    assert "LlamaForCausalLM has no place for 1 of mtp_num_layers=1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_qk_clip": True, "use_qk_norm": True}, "which use_qk_norm undoes"),
        ({"use_qk_clip": True, "attention_pattern": "K"}, "needs attention layers"),
        ({"use_qk_clip": True, "opt_type": "schedule_free_adamw"}, "use_qk_clip=true changes weights"),
        ({"mtp_num_layers": 1, "mtp_eval_target_module": 1}, "mtp_eval_target_module=1"),
        (LATENT | {"use_qk_norm": True}, "cannot have use_qk_norm"),
        (LATENT | {"rope_interleave": False}, "rope_interleave"),
        ({"attention_pattern": "K", "delta_type": "gdn", "gdn_num_key_heads": 3}, "gdn_num_key_heads=3 must divide"),
    ],
)
def test_what_cannot_go_together_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        tiny_config(**keys)
