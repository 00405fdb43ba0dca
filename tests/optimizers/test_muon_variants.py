"""Cautious weight decay, NorMuon and MuonH, against NumPy in float64."""

import jax
import numpy as np
import optax
import pytest

from maxtext import optimizers
from maxtext.errors import InputError
from maxtext.specs.groups import Groups
from maxtext.trainers.pre_train.program import Program
from tests.utils.test_helpers import tiny_config

RATE, DECAY, STEPS = 0.05, 0.3, 4
SHAPES = {"layers.mlp.up.kernel": (2, 5, 9), "layers.moe.experts.down_kernel": (1, 3, 7, 4), "head": (6, 4)}
CONSTANT = {"lr_schedule_type": "constant", "warmup_steps": 0, "learning_rate": RATE, "adam_weight_decay": DECAY}
MUON = {"opt_type": "muon", "muon_weight_decay": DECAY}
VARIANTS = {
    "cautious-adamw": {"cautious_weight_decay": True},
    "cautious-muon": MUON | {"cautious_weight_decay": True},
    "normuon": MUON | {"use_normuon": True, "normuon_beta2": 0.9},
    "muonh": {"opt_type": "muon", "use_muonh": True},
    "normuonh": {"opt_type": "muon", "use_muonh": True, "use_normuon": True, "normuon_beta2": 0.9},
}


def decay(weight, direction, cautious):
    return DECAY * weight * (direction * weight >= 0 if cautious else 1)


def adamw(weight, gradients, cautious):
    first = second = 0
    for count, gradient in enumerate(gradients, 1):
        first, second = 0.9 * first + 0.1 * gradient, 0.95 * second + 0.05 * gradient**2
        direction = first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.95**count)) + 1e-8)
        weight = weight - RATE * (direction + decay(weight, direction, cautious))
    return weight


def muon(weight, gradients, settings, rate=RATE):
    """Trains one matrix of [inputs, outputs]."""
    norm, momentum, mean_squares = np.linalg.norm, 0, 0
    for gradient in gradients:
        momentum = 0.95 * momentum + gradient
        left, values, right = np.linalg.svd(gradient + 0.95 * momentum, full_matrices=False)
        values /= norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        direction = left * values @ right
        if settings.get("use_normuon"):
            mean_squares = 0.9 * mean_squares + 0.1 * (direction**2).mean(0)
            evened = direction / np.sqrt(mean_squares)
            direction = evened * norm(direction) / norm(evened)
        if settings.get("use_muonh"):
            moved = weight - rate * direction * norm(weight) / norm(direction)
            weight = moved * norm(weight) / norm(moved)
        else:
            direction *= max(1, weight.shape[1] / weight.shape[0]) ** 0.5
            weight = weight - rate * (direction + decay(weight, direction, settings.get("cautious_weight_decay")))
    return weight


def drawn():
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape) for name, shape in SHAPES.items()}
    return weights, {name: random.normal(size=(STEPS, *shape)) for name, shape in SHAPES.items()}


@jax.default_matmul_precision("highest")
def trained(settings, groups=None):
    weights, gradients = jax.tree.map(np.float32, drawn())
    transformation = optimizers.build(tiny_config(**CONSTANT | settings), (), groups=groups).transformation

    def step(both, gradient):
        updates, state = transformation.update(gradient, both[1], both[0])
        return (optax.apply_updates(both[0], updates), state), None

    return jax.jit(lambda: jax.lax.scan(step, (weights, transformation.init(weights)), gradients)[0][0])()


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_matrix_follows_numpy(variant):
    settings, (weights, gradients) = VARIANTS[variant], drawn()
    for name, found in trained(settings).items():
        for at in np.ndindex(found.shape[:-2]):
            start, own = weights[name][at], gradients[name][:, *at]
            if name == "head" or "opt_type" not in settings:
                expected = adamw(start, own, settings.get("cautious_weight_decay"))
            else:
                expected = muon(start, own, settings)
            np.testing.assert_allclose(found[at], expected, atol=2e-5)


def test_muonh_keeps_the_norm_under_a_groups_rate():
    name, (weights, gradients) = "layers.mlp.up.kernel", drawn()
    found = trained(VARIANTS["muonh"], Groups(rates={name: 3.0}))[name][0]
    expected = muon(weights[name][0], gradients[name][:, 0], VARIANTS["muonh"], 3 * RATE)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_muonh_refuses_a_matrix_that_could_never_move():
    built = Program(tiny_config(**VARIANTS["muonh"]), jax.devices()[:1])
    params = {name: np.ones(x.shape, "f") for name, x in built.weights.items()}
    name = next(name for name in params if name.endswith("kernel"))
    params[name][1] = 0
    with pytest.raises(InputError, match=f"zeros in {name} would stay zero"):
        built.initial_state(params)
