from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.data.batch import assemble
from maxtext.layers.moe.balancing import RouterSums
from maxtext.layers.moe.keys import PoolSpec
from maxtext.layers.stacks import stacks
from maxtext.models import olmoe3
from maxtext.models.context import Context
from maxtext.models.weights import bind
from tests.models.test_transformer import logits, random_params
from tests.reference.experts import mixture
from tests.utils.test_helpers import program, tiny_config

MOE = {"num_experts": 8, "num_experts_per_tok": 2, "base_moe_mlp_dim": 12, "base_num_decoder_layers": 1}


def context(built, tokens, segments=None):
    keys = jax.random.split(jax.random.key(0), len(tokens))
    return Context(built.model.target, jnp.array(tokens), np.ones(tokens.shape, bool), None, segments, keys, {}, {}, 0)


def run_layer(settings, favourite=None, platform=None):
    """The layer's output, sums and gradients on four rows, with its weights and input."""
    config = tiny_config(**MOE | settings)
    built = program(config)
    params, x = random_params(built), np.random.default_rng(2).normal(size=(4, 32, 32)).astype("f4")
    if favourite is not None:
        params["layers.moe.router.bias"][0, favourite] = 9

    def forward(params, x):
        layer = jax.tree.map(lambda weight: weight[0], bind(built.model, params).layers["moe"])
        given = context(built, np.zeros((4, 32), int))
        target = replace(given.target, tuning=replace(given.target.tuning, platform=platform or jax.default_backend()))
        output, losses, *_ = stacks(built.spec)["moe"].forward(layer, x, replace(given, target=target))
        sums = RouterSums.split(losses["routers"].values)
        return jnp.sin(output).sum(), (output, sums)

    with jax.default_matmul_precision("highest"):
        gradients, (output, sums) = jax.device_get(jax.jit(jax.grad(forward, (0, 1), has_aux=True))(params, x))
    weights = {name[11:]: value[0] for name, value in params.items() if name.startswith("layers.moe.")}
    return output, sums, gradients, weights, x


@pytest.mark.parametrize(
    ("settings", "capacity"),
    [
        ({"norm_topk_prob": False}, None),
        (
            {"routed_score_func": "sigmoid", "routed_bias": True, "shared_experts": 2, "routed_scaling_factor": 2.5},
            None,
        ),
        ({"capacity_factor": 0.75, "sparse_matmul": False}, 6),
    ],
)
def test_the_layer_matches_numpy(settings, capacity):
    output, sums, _, weights, x = run_layer(settings)
    for row in range(4):
        wanted, dropped = mixture(tiny_config(**MOE | settings), weights, x[row].astype(np.float64), capacity)
        np.testing.assert_allclose(output[row], wanted, atol=1e-4)
        assert (sums.dropped[row], dropped > 0) == (dropped, bool(capacity))


@pytest.mark.cpu_only
@pytest.mark.parametrize("ways", [2, 4])
def test_expert_parallelism_drops_nothing_when_all_tokens_choose_one_device(ways, four_devices):
    settings = {"routed_bias": True, "per_device_batch_size": 1}
    output, sums, gradients, *_ = four_devices(run_layer, settings | {"ici_expert_parallelism": ways}, [4, 5])
    wanted, _, wanted_gradients, *_ = run_layer(settings | {"sparse_matmul": False}, [4, 5])
    assert sums.counts.sum(0).tolist() == [0, 0, 0, 0, 128, 128, 0, 0]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4), (output, gradients), (wanted, wanted_gradients)
    )


def test_a_gpus_form_of_the_gated_units_has_the_gradients_of_the_reference():
    found, wanted = run_layer({}, platform="gpu"), run_layer({"sparse_matmul": False})
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4), found[:3], wanted[:3])


def test_random_routing_ignores_the_router():
    _, sums, *_ = run_layer({"routed_bias": True, "use_random_routing": True}, [4, 5])
    assert sums.counts.sum(0).min() > 15


@pytest.mark.parametrize(
    ("opens", "segments", "experts"),
    [
        (False, None, [0, 0, 0, 2, 2]),
        (True, None, [1, 1, 0, 0, 0]),
        (False, np.array([[1, 2, 2, 2, 3]]), [1, 0, 0, 0, 2]),
    ],
)
def test_a_pool_is_what_its_document_prefers(opens, segments, experts):
    scores = np.array([[[0, 2, 0], [0, 1, 0], [9, 0, 0], [0, 0, 1], [0, 0, 2]]], np.float32)
    rows = context(program(tiny_config()), np.array([[5, 5, 7, 5, 5]]), segments)
    pool = olmoe3.in_pool(scores, PoolSpec(1, 1, 1, eos=7, eos_opens=opens), rows.keys, rows)
    np.testing.assert_array_equal(pool[0], np.eye(3, dtype=bool)[experts])


def test_pool_sizes_are_drawn_for_each_document_in_training_and_fixed_in_evaluation():
    rows = context(program(tiny_config()), np.tile([5, 7], (4, 300)))
    scores = np.random.default_rng(0).integers(3, size=(4, 600, 8)).astype(np.float32)  # With many ties.
    sizes = jax.jit(lambda: olmoe3.in_pool(scores, PoolSpec(2, 5, 7, 7, False), rows.keys, rows).sum(-1))
    drawn = np.asarray(sizes())
    np.testing.assert_array_equal(drawn[:, ::2], drawn[:, 1::2])
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, [0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.04)
    with olmoe3.emo_eval_pools():
        assert (sizes() == 7).all()


def test_packed_documents_stay_apart_through_kda_pools_and_scalable_softmax():
    pools = {"emo_min_document_expert_pool": 3, "emo_max_document_expert_pool": 3, "base_num_decoder_layers": 2}
    built = program(tiny_config(**MOE | pools, decoder_block="olmoe3", attention_pattern="KG", kda_chunk_size=8))
    first, second = (np.random.default_rng(size).integers(264, size=size) for size in (12, 18))
    batch = assemble([[first, second], [second]], 2, 32, packed=True)
    together, alone = logits(
        built, random_params(built), batch.inputs, batch.positions, batch.segments, batch.padding_mask
    )
    np.testing.assert_allclose(together[11:28], alone[:17], atol=2e-5)
