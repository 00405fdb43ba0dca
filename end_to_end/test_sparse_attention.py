"""Sparse attention in a whole model: the indexer's loss against NumPy, what it trains, and the size of the program."""

import re

import jax
import numpy as np
import pytest

from maxtext import export
from maxtext.data.batch import assemble
from maxtext.inspection.flops import matmul_flops
from maxtext.models.weights import bind
from maxtext.specs import sparse
from tests.models.test_transformer import random_params
from tests.reference import sparse_attention as reference
from tests.utils.families import FOLDER, check_prefixes, check_replay, settings, tensors
from tests.utils.test_helpers import column, program, tiny_config, train

SPARSE = {"attention_type": "mla", "q_lora_rank": 12, "kv_lora_rank": 10, "fold_query_scale": False}
SPARSE |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 2, "use_indexer": True}
SPARSE |= {"indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_topk": 8, "indexer_loss_scaling_factor": 0.5}
SHARING = {"base_num_decoder_layers": 3, "use_index_share": True, "index_share_pattern": "FSF"}
STAGES = {
    "gathered": {"indexer_sparse_training": True, "indexer_topk": 3, **SHARING},
    "masked": {"indexer_sparse_training": True, "max_target_length": 288, "indexer_topk": 136},
    "all tokens": {"indexer_sparse_training": True, "indexer_topk": 32},
    "warm-up": {"scan_layers": True, "remat_policy": "full", **SHARING},
    "long warm-up": {"max_target_length": 288},
}


def check_loss(**settings):
    """Compares the losses of packed documents, and a gradient, with NumPy's for each document alone."""
    built = program(tiny_config(**SPARSE | settings))
    config, params, length = built.config, random_params(built), built.config.max_target_length
    # Larger queries and keys make attention and the indexer far from uniform.
    params = {name: x * (6 if re.search("(query|key).*(scale|gain)", name) else 1) for name, x in params.items()}
    random = np.random.default_rng(0)
    documents = [random.integers(264, size=size) for size in (length // 4, 2, 2 * length // 3, length)]
    batch = jax.device_put(assemble([documents[:3], documents[3:]] * 2, 4, length, packed=True))
    fields, totals = built.loss.fields(batch)[0], built.loss.totals(batch)

    def losses(params):
        keys = jax.random.split(jax.random.key(0), 4)
        total, (_, aux) = built.loss(bind(built._trained_model, params), batch, keys, fields, totals)
        own = 0.5 * aux["indexer_loss"].values.sum()
        return own / totals.divisor, (total - own) / totals.divisor

    def in_numpy(params):
        logits, divergences = zip(*(reference.run(config, params, each[:-1]) for each in documents), strict=True)
        targets = np.concatenate([each[1:] for each in documents])
        of_targets = reference.softmax(np.concatenate(logits))[np.arange(len(targets)), targets]
        shares = np.array([0.5, 0.5, 1]) / 3 if config.use_index_share else np.array([0.5, 0.5])
        return 0.5 * shares @ np.concatenate(divergences, 1).mean(1), -np.log(of_targets).mean()

    with jax.default_matmul_precision("highest"):
        found, gradient = jax.jit(jax.value_and_grad(losses, has_aux=True))(params)
    params = jax.tree.map(np.float64, params)
    np.testing.assert_allclose(found, in_numpy(params), rtol=1e-4)
    assert {name for name in gradient if gradient[name].any()} == {n for n in params if ".indexer." in n}
    direction = {name: random.normal(size=x.shape) * (".indexer." in name) for name, x in params.items()}
    after, before = (in_numpy({n: params[n] + step * direction[n] for n in params})[0] for step in (1e-9, -1e-9))
    slope = sum((gradient[name] * direction[name]).sum() for name in params)
    np.testing.assert_allclose(slope, (after - before) / 2e-9, rtol=2e-3)  # A longer step could change a choice.


@pytest.mark.on_request("each takes about 10 seconds", except_for=["gathered", "long warm-up"])
@pytest.mark.parametrize("stage", STAGES)
def test_the_indexers_loss_is_numpys_and_reaches_only_the_indexer(stage):
    check_loss(**STAGES[stage])


@pytest.mark.on_request("each compiles for eight devices")
@pytest.mark.parametrize("stage", ["gathered", "warm-up"])
def test_the_loss_on_a_mesh(stage, eight_devices):
    mesh = {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2}
    eight_devices(check_loss, **STAGES[stage] | mesh, per_device_batch_size=0.5)


@pytest.mark.on_request("it trains three times")
def test_a_warm_up_moves_only_the_indexer_and_an_untrained_indexer_does_not_decay(tmp_path, capsys):
    case = FOLDER / "glm_moe_dsa"

    def moved(name, **more):
        rows = train(tmp_path / name, *settings(case), opt_type="adamw", learning_rate=0.003, **more)
        export.main([None, tmp_path / name / "run", tmp_path / name / "hf"])
        before, after = tensors(case / "hf"), tensors(tmp_path / name / "hf")
        return rows, {name for name in before if not np.array_equal(before[name], after[name])}

    indexer = {name for name in tensors(case / "hf") if ".indexer." in name}
    rows, names = moved("warm", indexer_loss_scaling_factor=1, trainable_parameters_mask="[indexer]")
    assert names == indexer and column(rows, "learning/indexer_loss")[-1] < column(rows, "learning/indexer_loss")[0]
    assert moved("sparse", indexer_loss_scaling_factor=1, indexer_sparse_training=True)[1] > indexer
    assert moved("still")[1].isdisjoint(indexer)
    assert "the indexer is not trained" in "".join(capsys.readouterr())


def replay_gathering(family, folder, **more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sparse.MASKED_UP_TO, "cpu", 1)
        check_replay(FOLDER / family, folder, **more)
        check_prefixes(family, **more)


@pytest.mark.on_request("each takes about a minute")
@pytest.mark.parametrize("axes", [("fsdp", "tensor", "context"), ("pipeline", "tensor_sequence", "context")])
def test_gathering_gives_transformers_results_too(axes, tmp_path, eight_devices):
    mesh = {"ici_fsdp_parallelism": 1} | {f"ici_{axis}_parallelism": 2 for axis in axes}
    mesh |= {"pipeline_parallel_layers": 2} if "pipeline" in axes else {}  # The first layer has no experts.
    eight_devices(replay_gathering, "glm_moe_dsa", tmp_path, **mesh, per_device_batch_size=0.25, scan_layers=True)


@pytest.mark.on_request("each trains for a few steps")
@pytest.mark.parametrize(
    "more",
    [
        {"dtype": "bfloat16", "opt_type": "muon", "mtp_num_layers": 1, "attention_sink": True},
        {"parametrization": "mup", "mup_base_emb_dim": 16, "quantization": "int8", "use_attention_gate": True},
        {"enable_diloco": True, "diloco_sync_period": 2, "rope_type": "nope"},
    ],
    ids=lambda more: next(iter(more)),
)
def test_it_trains_with_other_features(more, tmp_path):
    rows = train(tmp_path, **SPARSE | STAGES["gathered"] | more, dataset_type="synthetic", enable_checkpointing=False)
    assert column(rows, "learning/lm_loss")[-1] < column(rows, "learning/lm_loss")[0]
    assert np.isfinite(column(rows, "learning/indexer_loss")).all() and min(column(rows, "learning/indexer_loss")) > 0


@pytest.mark.parametrize("sparse_stage", [False, True], ids=["warm-up", "sparse"])
def test_no_array_has_the_length_twice_and_the_sparse_stage_saves_flops(sparse_stage):
    length, sizes = 65_536, {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"base_num_query_heads": 16, "indexer_n_heads": 1, "indexer_head_dim": 64, "indexer_topk": 2048}
    sizes |= {"base_num_decoder_layers": 1, "max_target_length": length, "per_device_batch_size": 1}
    built = program(tiny_config(**SPARSE | sizes, indexer_sparse_training=sparse_stage, remat_policy="minimal_flash"))

    def loss(params, tokens):
        outputs = bind(built._trained_model, params)(tokens, keys=jax.random.split(jax.random.key(0), 1))
        return outputs.hidden.sum() + outputs.aux["indexer_loss"].values.sum()

    lowered = jax.jit(jax.grad(loss)).lower(random_params(built), np.zeros((1, length), np.int32))
    shapes = [[*map(int, shape.split("x"))] for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", lowered.as_text()))]
    assert not [shape for shape in shapes if sum(size >= length / 4 for size in shape) > 1]
    if sparse_stage:
        dense = length * length / 2 * 2 * 16 * (4 * 192 + 3 * 128)  # FlashAttention's seven matmuls.
        assert matmul_flops(lowered.compiler_ir(), 1) < dense / 4
