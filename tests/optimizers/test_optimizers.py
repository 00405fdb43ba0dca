import json
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from maxtext import optimizers
from maxtext.checkpoint import restoring
from maxtext.configs import plugin_keys
from maxtext.errors import InputError
from maxtext.optimizers.muon import orthogonalised
from maxtext.trainers.pre_train.start import load_params
from tests.utils.test_helpers import GOLDENS, column, maths, program, tiny_config, train

GOLDEN = json.loads((GOLDENS / "optimizers.json").read_text())
KINDS = {
    "adamw": {},
    "schedule_free": {"opt_type": "schedule_free_adamw"},
    "schedule_free_r": {"opt_type": "schedule_free_adamw"},
    "schedule_free_algoperf": {"opt_type": "schedule_free_adamw", "schedule_free_variant": "algoperf"},
    "skip_step_adamw": {"skip_step_on_spikes": True},
    "muon": {"opt_type": "muon", "muon_consistent_rms": 0.2, "muon_weight_decay": 0.1},
}
KEYS = {
    "lr": "learning_rate",
    "eps": "adam_eps",
    "weight_decay": "adam_weight_decay",
    "warmup_steps": "warmup_steps",
    "r": "schedule_free_r",
    "momentum": "muon_beta",
    "rolling_interval_length": "skip_step_interval",
    "sigma_factor": "skip_step_scaling_factor",
}


def build(**settings):
    return optimizers.build(tiny_config(**{"lr_schedule_type": "constant", "warmup_steps": 0} | settings), ())


def regression_loss(params):
    outputs = jnp.matmul(jnp.tanh(jnp.array(GOLDEN["x"]) @ params["w1.kernel"]), params["w2.kernel"])
    return jnp.mean((outputs - jnp.array(GOLDEN["y"])) ** 2)


@pytest.mark.parametrize(
    ("case", "other"), [*((case, {}) for case in GOLDEN["cases"]), ("adamw", {"opt_type": "adam_pax"})]
)
@jax.default_matmul_precision("highest")
def test_pytorchs_trajectories(case, other):
    golden = GOLDEN["cases"][case]
    given = golden["settings"]
    settings = {KEYS[name]: value for name, value in given.items() if name in KEYS}
    optimizer = build(
        **settings, **dict(zip(("adam_b1", "adam_b2"), given.get("betas", ()), strict=False)), **KINDS[case], **other
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, factor):
        loss, gradients = jax.value_and_grad(lambda params: factor * regression_loss(params))(params)
        watched = {"loss": loss, "norm": optax.tree.norm(gradients)} if "skipped" in golden else {}
        updates, state = optimizer.transformation.update(gradients, state, params, **watched)
        return optax.apply_updates(params, updates), state, loss

    params = {f"{name}.kernel": jnp.array(GOLDEN[name]) for name in ("w1", "w2")}
    state, losses = optimizer.transformation.init(params), []
    for number in range(40):
        params, state, loss = step(params, state, 50.0 if number in given.get("loss_times_50_at_steps", ()) else 1.0)
        losses.append(loss)
        assert "skipped" not in golden or state.history.skipped == golden["skipped"][number]
    tolerance = 1e-3 if case == "muon" else 3e-6  # PyTorch orthogonalises in bfloat16.
    np.testing.assert_allclose(losses, golden["loss"], rtol=tolerance)
    for ours, theirs in zip(optimizer.eval_params(state, params).values(), golden["eval_weights"], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5 * tolerance)


def run(optimizer, gradients, losses=None):
    """Returns the training weight after each step, from 1, and the last weight to evaluate."""
    params = {"w": jnp.ones(())}
    state, seen = optimizer.transformation.init(params), []
    for number, gradient in enumerate(gradients):
        watched = {"loss": jnp.float32(losses[number]), "norm": jnp.ones(())} if losses else {}
        updates, state = optimizer.transformation.update({"w": jnp.float32(gradient)}, state, params, **watched)
        params = optax.apply_updates(params, updates)
        seen.append(float(params["w"]))
    return seen, float(optimizer.eval_params(state, params)["w"])


def test_schedule_free_by_hand():
    optimizer = build(opt_type="schedule_free_adamw", learning_rate=0.3, warmup_steps=3, adam_weight_decay=0)
    assert run(optimizer, [0, 0]) == ([1, 1], 1)
    # A constant gradient moves z by the rates 0.1, 0.2, 0.3, to 0.9, 0.7, 0.4. Their weights are 1, 4, 9.
    x = (0.9 + 4 * 0.7 + 9 * 0.4) / 14
    seen, average = run(optimizer, [2, 2, 2])
    assert (seen[-1], average) == pytest.approx((0.9 * x + 0.1 * 0.4, x), rel=1e-5)


def test_schedule_free_finds_the_minimum_with_bfloat16_weights_and_steps_below_their_resolution():
    optimizer = build(opt_type="schedule_free_adamw", learning_rate=0.01, adam_weight_decay=0)

    def step(_, both):
        params, state = both
        updates, state = optimizer.transformation.update({"w": params["w"].astype("float32") - 1.5}, state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones((), jnp.bfloat16)}
    params, state = jax.lax.fori_loop(0, 3000, step, (params, optimizer.transformation.init(params)))
    assert float(optimizer.eval_params(state, params)["w"]) == pytest.approx(1.5, abs=0.01)


def test_the_schedule_moves_on_in_a_skipped_step():
    optimizer = build(opt_type="sgd", learning_rate=1, warmup_steps=10, skip_step_on_spikes=True, skip_step_interval=4)
    seen, _ = run(optimizer, [1] * 5, losses=[1.0, 1.1, 0.9, 9.0, 1.0])
    assert seen == pytest.approx([1, 0.9, 0.7, 0.7, 0.3])


def test_muon_takes_each_matrix_of_a_stack_alone_and_leaves_the_rest_to_adamw():
    random = np.random.default_rng(0)
    shapes = {"layers.moe.experts.up_kernel": (2, 3, 4, 9), "layers.moe.router.kernel": (2, 4, 3), "head": (5, 4)}
    gradients = {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    transformation = build(opt_type="muon", learning_rate=1, adam_weight_decay=0, muon_include_routers=False)[0]
    with jax.default_matmul_precision("highest"):
        updates, _ = transformation.update(gradients, transformation.init(gradients), gradients)
        np.testing.assert_array_equal(orthogonalised(jnp.zeros((2, 3))), 0)
    left, values, right = np.linalg.svd(gradients["layers.moe.experts.up_kernel"].astype(float), full_matrices=False)
    values /= np.linalg.norm(values, axis=-1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(
        updates["layers.moe.experts.up_kernel"], -1.5 * left * values[..., None, :] @ right, atol=1e-4
    )
    for name in ("head", "layers.moe.router.kernel"):
        np.testing.assert_allclose(updates[name], -np.sign(gradients[name]), atol=1e-4)


def state_facts(settings):
    built = program(tiny_config(**settings))
    before, after = built.shapes, built.trace_train_step().out_info[0]
    unlike = [
        jax.tree_util.keystr(path)
        for path, array in jax.tree.leaves_with_path(before.opt_state)
        if array.ndim and array.sharding != before.params[path[-1].key].sharding
    ]
    return unlike, [leaf.dtype for leaf in jax.tree.leaves(before)] == [leaf.dtype for leaf in jax.tree.leaves(after)]


@pytest.mark.parametrize("name", plugin_keys.optimizer_files())
def test_every_optimizers_state_is_sharded_like_the_weights_and_keeps_its_types(name, four_devices):
    settings = {"opt_type": name, "weight_dtype": "bfloat16", "gradient_accumulation_steps": 2}
    assert four_devices(state_facts, settings | {"base_num_decoder_layers": 1}) == ([], True)


@pytest.mark.parametrize(
    "name", [name for name in plugin_keys.optimizer_files() if "adam" not in name or "free" in name]
)
def test_descent_and_exact_resume(name, tmp_path):
    settings = {"opt_type": name, "base_num_decoder_layers": 1, "checkpoint_period": 3, "skip_step_on_spikes": True}
    rows = train(tmp_path, **settings)
    assert rows[-1]["learning/loss"] < rows[0]["learning/loss"]
    assert column(rows, "optim/step_skipped") == [0] * 6
    shutil.rmtree(tmp_path / "run/checkpoints/5")
    assert maths(train(tmp_path, **settings)) == maths(rows)


def test_loaded_weights_are_the_average_and_skipping_can_be_turned_on_later(tmp_path):
    settings = {"opt_type": "schedule_free_adamw", "base_num_decoder_layers": 1, "num_experts": 4, "routed_bias": True}
    settings |= {"routed_bias_update_rate": 0.01, "warmup_steps": 0}
    train(tmp_path, **settings, steps=3)
    built = program(tiny_config(**settings))

    state, loaded = (
        restoring.restore(tmp_path / "run/checkpoints/2", built.shapes),
        load_params(built, f"{tmp_path}/run"),
    )
    np.testing.assert_allclose(0.9 * loaded["head"] + 0.1 * state.opt_state.z["head"], state.params["head"], atol=1e-6)
    assert not np.allclose(loaded["head"], state.params["head"], atol=1e-4)
    np.testing.assert_array_equal(loaded["layers.moe.router.bias"], state.params["layers.moe.router.bias"])

    watching = program(tiny_config(**settings, skip_step_on_spikes=True))
    resumed = restoring.restore(tmp_path / "run/checkpoints/2", watching.shapes).opt_state
    assert (resumed.wrapped.steps, resumed.history.steps) == (3, 0)
    with pytest.raises(InputError, match="adam_b1"):
        train(tmp_path, **settings, adam_b1=0.8)


def test_an_optimizer_with_keys_of_its_own_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "sign.py").write_text(
        "import optax, pydantic\nfrom maxtext.optimizers import Optimizer\n"
        "class Options(pydantic.BaseModel):\n    sign_size: float = 1.0\n"
        "def build(config, schedule, decayed, options):\n"
        "    return Optimizer(optax.chain(optax.sign_sgd(schedule), optax.scale(options.sign_size)))\n"
    )
    monkeypatch.setattr(plugin_keys, "optimizer_files", lambda: {"sign": tmp_path / "sign.py"})
    monkeypatch.setattr(optimizers, "__path__", [*optimizers.__path__, str(tmp_path)])
    assert run(build(opt_type="sign", learning_rate=0.1, sign_size=2), [7])[0] == pytest.approx([0.8])
    with pytest.raises(InputError, match="Did you mean sign_size"):
        build(opt_type="sign", sign_sise=2)
    with pytest.raises(InputError, match=r"sign_size: .*number"):
        build(opt_type="sign", sign_size="big")
