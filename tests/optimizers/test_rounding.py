"""Stochastic rounding of bfloat16 weights, and the optimizers' variants on a mesh."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.checkpoint import restoring
from maxtext.optimizers import rounding
from maxtext.trainers.pre_train.program import Program
from tests.utils.test_helpers import column, maths, program, tiny_config, train

NARROW = {"weight_dtype": "bfloat16", "base_num_decoder_layers": 1, "lr_schedule_type": "constant", "warmup_steps": 0}
SPACING = 2**-7  # Of bfloat16, from 1 to 2.


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_neighbour_has_the_chance_that_keeps_the_mean(share, sign):
    values = np.full((100, 1000), sign * (1.5 + share * SPACING), "f")
    first, second = (np.asarray(rounding.to_bfloat16(values, jnp.uint32(seed)), "f") for seed in (7, 2**31 + 12345))
    assert set(np.unique(first)) == {sign * 1.5, sign * (1.5 + SPACING)}
    raised, again = np.abs(first) > 1.5, np.abs(second) > 1.5
    assert raised.mean() == pytest.approx(share, abs=4 * np.sqrt(share * (1 - share) / values.size))
    for other in (again, np.roll(raised, 1, 0), np.roll(raised, 1, 1)):  # Other steps and elements are independent.
        assert abs(np.corrcoef(raised.ravel(), other.ravel())[0, 1]) < 0.02


def test_what_bfloat16_can_hold_stays():
    values = np.tile(np.array([0, 1, -3.5, 2**-100, np.inf, -np.inf, np.nan], "f"), 500)
    np.testing.assert_array_equal(np.asarray(rounding.to_bfloat16(values, jnp.uint32(1)), "f"), values)


def norm_scales(folder, step, **settings):
    state = restoring.restore(folder / f"run/checkpoints/{step}", program(tiny_config(**settings)).shapes)
    return np.concatenate([np.asarray(x, "f").ravel() for name, x in state.params.items() if name.endswith("scale")])


@pytest.mark.slow
def test_updates_below_the_resolution_count_and_a_resume_gives_the_same_bits(tmp_path):
    # Decay alone takes 0.05% a step from the norms' scales of 1, which is an eighth of the way to the next bfloat16.
    settings = NARROW | {"learning_rate": 1e-7, "adam_weight_decay": 5000, "steps": 41, "checkpoint_period": 20}
    settings |= {"adamw_mask": "[]", "base_emb_dim": 128}
    rows = train(tmp_path, **settings)
    scales = norm_scales(tmp_path, 40, **settings)
    assert scales.mean() == pytest.approx(0.9995**41, abs=0.002)
    shutil.rmtree(tmp_path / "run/checkpoints/40")
    assert maths(train(tmp_path, **settings)) == maths(rows)
    np.testing.assert_array_equal(norm_scales(tmp_path, 40, **settings), scales)


def rounded_on(devices):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:devices], (-1, min(devices, 2))), ("a", "b"))
    values = np.random.default_rng(0).normal(size=(3, 8, 6)).astype("f")
    placed = {"w": jax.device_put(values, jax.NamedSharding(mesh, jax.P(None, "a", "b")))}
    rounded = jax.jit(rounding.rounded_like)(placed, {"w": jnp.zeros((), jnp.bfloat16)}, jax.random.key(3))
    return np.asarray(rounded["w"], "f")


def test_the_bits_are_the_same_on_any_mesh(four_devices):
    np.testing.assert_array_equal(four_devices(rounded_on, 4), rounded_on(1))


def trained(folder, settings):
    return column(train(folder, **settings), "learning/loss")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["use_muonh", "cautious_weight_decay"])
def test_muons_variants_give_the_same_losses_on_a_mesh_and_after_a_resume(variant, tmp_path, four_devices):
    job = {"opt_type": "muon", "use_normuon": True, variant: True, "num_experts": 2, "base_num_decoder_layers": 1}
    job |= {"global_batch_size": 4, "checkpoint_period": 3} | ({} if "muonh" in variant else {"muon_weight_decay": 1})
    expected = trained(tmp_path, job)
    shutil.rmtree(tmp_path / "run/checkpoints/5")
    mesh = {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "per_device_batch_size": 1}
    np.testing.assert_allclose(four_devices(trained, tmp_path, job | mesh), expected, rtol=1e-5)


def global_scales(folder, settings):
    train(folder, **settings)
    state = restoring.restore(folder / "run/checkpoints/39", Program(tiny_config(**settings), jax.devices()).shapes)
    return np.concatenate([np.asarray(x, "f").ravel() for name, x in state.params.items() if name.endswith("scale")])


@pytest.mark.slow
def test_dilocos_global_weights_keep_small_updates_too(tmp_path, four_devices):
    settings = NARROW | {"learning_rate": 1e-7, "adam_weight_decay": 5000, "steps": 40, "base_emb_dim": 128}
    settings |= {"enable_diloco": True, "ici_diloco_parallelism": 4, "diloco_sync_period": 1, "adamw_mask": "[]"}
    settings |= {"diloco_outer_lr": 1, "diloco_outer_momentum": 0, "per_device_batch_size": 1}
    assert four_devices(global_scales, tmp_path, settings).mean() == pytest.approx(0.9995**40, abs=0.002)
