import json
import re
import shutil
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from maxtext.configs.pyconfig import initialize_pydantic
from maxtext.errors import InputError
from maxtext.inspection.collectives import collectives
from maxtext.inspection.hlo import Module
from maxtext.specs.layout import layout
from maxtext.trainers.diloco import diloco
from maxtext.trainers.pre_train import overlap
from tests.utils.test_helpers import arguments, column, maths, program, text_settings, tiny_config, train

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "load_balance_loss_weight": 0.01, "ici_expert_parallelism": 2}
REPLICAS = {"enable_diloco": True, "dcn_diloco_parallelism": 2, "diloco_sync_period": 2, "per_device_batch_size": 1}


def configured(**settings):
    return initialize_pydantic(["", "base.yml", *arguments(**{"dcn_diloco_parallelism": 2} | settings)])


def hand_checked_case(entry):
    kinds = (AxisType.Explicit if entry == "explicit" else AxisType.Auto,) * 2
    mesh = Mesh(np.array(jax.devices()[:2]).reshape(1, 2), ("data", "diloco"), axis_types=kinds)
    config = configured(ici_diloco_parallelism=1, diloco_outer_momentum=0.9, diloco_outer_lr=1.0, diloco_sync_period=3)
    initial = {"kernel_init": lambda *_: jnp.array([[2.0], [1.0]]), "bias_init": lambda *_: jnp.ones(1)}
    graph, params = nnx.split(nnx.Linear(2, 1, rngs=nnx.Rngs(0), **initial))

    def inner_step(state, batch, key):
        error = jax.value_and_grad(lambda params: jnp.mean((state.apply_fn(params, batch[0]) - batch[1]) ** 2))
        loss, gradients = error(state.params)
        return state.apply_gradients(grads=gradients), loss

    warnings.simplefilter("ignore", DeprecationWarning)
    with mesh if entry == "with" else jax.set_mesh(mesh):
        first = TrainState.create(apply_fn=lambda p, x: nnx.merge(graph, p)(x), params=params, tx=optax.sgd(0.1))
        state, _ = diloco.build_diloco_state(config, lambda: first)
        step = diloco.build_diloco_train_step(config, inner_step)
        batch = jnp.array([[[0.0, 1], [1, 0]], [[1, 0], [0, 1]]]), jnp.array([[[1.0], [2]], [[2], [3]]])
        batch, seen = jax.device_put(batch, NamedSharding(mesh, P(None, "diloco"))), []
        for _ in range(4):
            state, loss = step(state, batch, jax.random.key(0))
            seen.append(jax.device_get((state.step, loss, *jax.tree.leaves((state.params, state.inner_state.params)))))
        with pytest.raises(InputError, match="dcn_diloco_parallelism is 2"):
            step(state, jnp.zeros((3, 2)), jax.random.key(0))
    return seen


@pytest.mark.parametrize("entry", ["with", "set_mesh", "explicit"])
def test_the_hand_checked_case(entry, four_devices):
    steps, losses, biases, kernels, inner_biases, inner_kernels = zip(
        *four_devices(hand_checked_case, entry), strict=True
    )
    assert steps == (1, 2, 3, 4)
    np.testing.assert_allclose(losses, [1.0, 0.65, 0.4481, 0.574244], atol=1e-6)
    np.testing.assert_allclose(np.ravel(kernels), [2, 1] * 2 + [1.5345, 1.0494] * 2, atol=1e-4)
    np.testing.assert_allclose(np.ravel(biases), [1, 1, 0.5839, 0.5839], atol=1e-4)
    assert (inner_kernels[2] == kernels[2]).all() and (inner_biases[2] == biases[2]).all()


def drifting(settings, first, gradients):
    """Runs replicas whose gradients are given."""
    config = configured(enable_diloco=True, diloco_outer_lr=0.7, diloco_outer_momentum=0.5, **settings)
    with jax.set_mesh(Mesh(np.array(jax.devices()).reshape(2, 2), ("diloco", "fsdp"))):
        first = TrainState.create(apply_fn=None, params=jax.device_put(first, P(None, "fsdp")), tx=optax.sgd(1.0))
        state, _ = diloco.build_diloco_state(config, lambda: first)
        step = diloco.build_diloco_train_step(
            config, lambda state, batch, key: (state.apply_gradients(grads=batch), ())
        )
        for batch in gradients:
            state, _ = step(state, batch, jax.random.key(0))
        text = jax.jit(step).lower(state, batch, jax.random.key(0)).compile().as_text()
    sent = sum(each.bytes for each in collectives(Module(text), {"diloco": 2, "fsdp": 2}, "") if "diloco" in each.axes)
    return (
        jax.device_get((state.params, state.inner_state.params)),
        sent,
        state.outer_momentum["head"].sharding.shard_shape((1, 256)),
    )


@pytest.mark.parametrize(
    ("fragments", "sequential", "delay", "alpha", "dtype"),
    [
        (3, False, 0, 0, "float32"),
        (3, True, 3, 0.25, "float32"),
        (1, False, 0, 0, "bfloat16"),
        (1, False, 0, 0, "int8"),
    ],
)
def test_fragments_and_rounding_against_numpy(fragments, sequential, delay, alpha, dtype, four_devices):
    random = np.random.default_rng(fragments)
    shared, gradients = random.normal(size=(6, 256)).astype("f"), random.normal(size=(13, 2, 6, 256)).astype("f")
    settings = {"diloco_sync_period": 6, "diloco_communication_dtype": dtype}
    if fragments > 1:
        settings |= {"enable_streaming_diloco": True, "num_diloco_fragments": 3, "use_sequential_layers": sequential}
        settings |= {"num_communication_overlapping_steps": delay, "communication_overlapping_alpha": alpha}

    def named(array):
        return {"head": array[..., :1, :].copy(), "layers": array[..., 1:, :].copy()}

    found, sent, part = four_devices(drifting, settings, named(shared), [named(each) for each in gradients])
    rows = [range(6)] if fragments == 1 else [[0], [1, 2, 3], [4, 5]] if sequential else [[0], [1, 3, 5], [2, 4]]
    local, momentum, interval = np.stack([shared, shared]), np.zeros_like(shared), 6 // fragments
    for step, gradient in enumerate(gradients, start=1):
        local -= gradient
        for row in rows[step // interval % fragments] if step % interval == 0 else ():
            outer = (shared[row] - local[:, row]).mean(0)
            momentum[row] = 0.5 * momentum[row] + outer
            shared[row] -= 0.7 * (outer + 0.5 * momentum[row])
        then = step - delay
        for row in rows[then // interval % fragments] if then > 0 and then % interval == 0 else ():
            local[:, row] = alpha * local[:, row] + (1 - alpha) * shared[row]
    tolerance = {"float32": 1e-5, "bfloat16": 0.06, "int8": 0.15}[dtype]  # The weights move by about 4.
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=tolerance), found, (named(shared), named(local)))
    assert part == (1, 64)
    if fragments == 1:
        assert sent == pytest.approx(2 * 6 * 128 * jnp.dtype(dtype).itemsize, rel=0.1)


def traffic(settings):
    built = program(tiny_config(**settings))
    traced = built.trace_train_step()
    text = built.compile(traced.lower()).as_text()
    conditionals = len(re.findall(r" conditional\(.*diloco_sync", text))
    health = sum(4 * each.size for each in jax.tree.leaves(traced.out_info[1]["health"]))  # Two numbers a tensor.
    return collectives(Module(text), built.layout.sizes, ""), conditionals, health


@pytest.mark.slow
def test_only_metrics_cross_replicas_outside_a_sync(four_devices):
    settings = REPLICAS | MOE | {"gradient_accumulation_steps": 2, "scan_layers": True, "base_emb_dim": 64}
    settings |= {"enable_streaming_diloco": True, "num_diloco_fragments": 3, "diloco_sync_period": 6}
    found, conditionals, health = four_devices(traffic, settings)
    assert conditionals == 2
    metrics = sum(each.bytes for each in found if each.axes.startswith("diloco") and "sync" not in each.axes)
    assert 0 < metrics - health < 200 and health < 250
    assert sum(each.bytes for each in found if each.axes == "diloco, in a sync") > 10**5


@pytest.mark.slow
def test_replicas_that_see_the_same_sequences_train_as_one_device_does(tmp_path, four_devices):
    """With an outer rate of 1 and no momentum, a sync of equal replicas changes nothing."""
    data = text_settings(tmp_path) | {"grain_train_files": tmp_path / "same.jsonl", "packing": False}
    data["grain_train_files"].write_text((json.dumps({"text": "the cat sat on a mat"}) + "\n") * 18)
    settings = data | MOE | {"opt_type": "muon", "steps": 5, "base_num_decoder_layers": 1}
    alone = train(tmp_path / "alone", **settings | {"ici_expert_parallelism": 1})
    rows = four_devices(train, tmp_path / "two", **settings | REPLICAS, diloco_outer_lr=1, diloco_outer_momentum=0)
    for name in (
        "learning/loss",
        "learning/total_weights",
        "learning/moe_lb_loss",
    ):  # One replica's last rows are empty.
        np.testing.assert_allclose(column(rows, name), column(alone, name), rtol=1e-4, err_msg=name)


@pytest.mark.slow
def test_a_run_resumes_in_the_middle_of_a_period(tmp_path, four_devices):
    settings = REPLICAS | {
        "opt_type": "schedule_free_adamw",
        "checkpoint_period": 2,
        "eval_interval": 5,
        "eval_steps": 1,
    }
    settings |= {"enable_streaming_diloco": True, "num_diloco_fragments": 2, "diloco_sync_period": 4}
    settings |= {"num_communication_overlapping_steps": 1, "base_num_decoder_layers": 1}
    rows = four_devices(train, tmp_path, **settings)
    for step in (4, 5):
        shutil.rmtree(tmp_path / f"run/checkpoints/{step}")
    assert maths(four_devices(train, tmp_path, **settings)) == maths(rows)


def test_every_pending_merge_has_a_step_variant():
    for period, fragments in ((3, 3), (6, 3), (8, 2)):
        for delay in range(1, period):
            streaming = {
                "enable_streaming_diloco": True,
                "num_diloco_fragments": fragments,
                "diloco_sync_period": period,
            }
            config = tiny_config(**REPLICAS | streaming, num_communication_overlapping_steps=delay)
            variants = overlap.step_variants(mock.Mock(config=config))
            for step in range(5 * period):
                pending_merge = overlap.fragment_synced_after(config, step - 1)
                assert overlap.transfers_in_step(config, step, pending_merge) in variants


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_device_batch_size": 0.75}, r"per_device_batch_size=0.75.*diloco"),
        ({"diloco_sync_period": 0}, "diloco_sync_period=0"),
        ({"enable_streaming_diloco": True, "num_diloco_fragments": 4}, "num_diloco_fragments=4 must be from 2 to 3"),
        ({"enable_streaming_diloco": True}, "num_diloco_fragments"),
        ({"enable_diloco": False}, "need enable_diloco=true"),
        ({"opt_type": "schedule_free_adamw", "adam_b1": 0}, "adam_b1=0"),
        ({"opt_type": "muon", "muon_per_head_qkv": True}, "muon_per_head_qkv"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        layout(tiny_config(**REPLICAS | settings), devices=4, slices=2)


def shape_with_both_sizes_left_open():
    config = configured(
        ici_diloco_parallelism=-1, dcn_diloco_parallelism=-1, ici_fsdp_parallelism=1, dcn_data_parallelism=1
    )
    first = TrainState.create(apply_fn=None, params={"weight": jnp.ones(3)}, tx=optax.sgd(0.1))
    with jax.set_mesh(Mesh(np.array(jax.devices()[:2]), ("diloco",))):
        state, _ = diloco.build_diloco_state(config, lambda: first)
    return state.inner_state.params["weight"].shape


def test_the_mesh_decides_the_replicas_when_both_sizes_are_left_open(four_devices):
    assert four_devices(shape_with_both_sizes_left_open) == (2, 3)
