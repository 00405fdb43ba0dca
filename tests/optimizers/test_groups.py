"""Tests per-group learning rates, frozen weights and the moving average."""

import jax
import numpy as np
import pytest

from maxtext import Job, optimizers
from maxtext.checkpoint import restoring
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.optimizers import ema
from maxtext.specs.groups import Groups, groups_of
from maxtext.specs.model import model_spec
from tests.utils.test_helpers import TINY, tiny_config, train

RANDOM = np.random.default_rng(0)
NAMES = ("a.kernel", "b.scale", "c.kernel")
PARAMS, *GRADIENTS = ({name: RANDOM.normal(size=(4, 6)).astype("f4") for name in NAMES} for _ in range(5))
CONSTANT = {"lr_schedule_type": "constant", "warmup_steps": 0}


def trajectory(groups=None, **settings):
    optimizer = optimizers.build(tiny_config(**CONSTANT | {"muon_weight_decay": 0.1} | settings), (), None, groups)
    params, state, update = PARAMS, optimizer.transformation.init(PARAMS), jax.jit(optimizer.transformation.update)
    for gradients in GRADIENTS:
        updates, state = update(gradients, state, params)
        params = jax.tree.map(np.add, params, updates)
    return optimizer.eval_params(state, params), state


@pytest.mark.parametrize("kind", ["adamw", "adam_pax", "sgd", "muon", "schedule_free_adamw"])
def test_a_group_trains_as_it_would_alone_at_its_rate(kind):
    groups = Groups(frozen=frozenset({"c.kernel"}), rates={"a.kernel": 3}, decays={"a.kernel": 2})
    found, state = trajectory(groups, opt_type=kind)
    faster, _ = trajectory(opt_type=kind, learning_rate=0.03, adam_weight_decay=0.2, muon_weight_decay=0.2)
    np.testing.assert_allclose(found["a.kernel"], faster["a.kernel"], atol=2e-6)
    np.testing.assert_allclose(found["b.scale"], trajectory(opt_type=kind)[0]["b.scale"], atol=2e-6)
    assert (found["c.kernel"] == PARAMS["c.kernel"]).all()
    assert not [name for name in restoring.by_name(state) if "c.kernel" in name]


def test_muon_has_a_rate_of_its_own():
    found, _ = trajectory(opt_type="muon", muon_learning_rate=0.05)
    for name, rate in (("a.kernel", 0.05), ("b.scale", 0.01)):
        np.testing.assert_allclose(found[name], trajectory(opt_type="muon", learning_rate=rate)[0][name], atol=2e-6)


def groups(**settings):
    config = tiny_config(**settings)
    return groups_of(config, model_spec(config))


def test_patterns_are_matched_against_maxtexts_paths():
    found = groups(learning_rate_multipliers='{"mlp": 2, "mlp/wo": 0.25, embedder: 4}')
    assert found.rates == {f"layers.mlp.{x}.kernel": 2 for x in ("gate", "up")} | {
        "layers.mlp.down.kernel": 0.5,
        "embedding": 4,
    }
    frozen = groups(num_experts=4, trainable_parameters_mask="['^(?!.*moe_block/w).*']").frozen
    assert frozen == {f"layers.moe.experts.{x}_kernel" for x in ("gate", "up", "down")}


@pytest.mark.parametrize("pattern", ["^(?!token_embedder)", "^params/(?!token)", "^params.(?!token)", "^[^t]"])
def test_all_three_keys_match_alike(pattern):
    listed = f"['{pattern}']"
    found = groups(adamw_mask=listed, trainable_parameters_mask=listed, learning_rate_multipliers=f"{{'{pattern}': 2}}")
    assert found.frozen == {"embedding"}
    assert found.undecayed == set(found.rates) == groups(adamw_mask="decoder").undecayed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate_multipliers": "{nothing: 2}"}, "learning_rate_multipliers: 'nothing' matches no weight.*wi_0"),
        ({"learning_rate_multipliers": "{mlp: -1}"}, "learning_rate_multipliers"),
        ({"learning_rate_multipliers": "mlp=2"}, "Write it as"),
        ({"trainable_parameters_mask": "['(']"}, "not a regular expression"),
        ({"trainable_parameters_mask": "mlp", "enable_diloco": True}, "enable_diloco"),
        ({"trainable_parameters_mask": "mlp", "use_qk_clip": True}, "use_qk_clip"),
        ({"ema_decay": 0.9, "opt_type": "schedule_free_adamw"}, "average of its own"),
        ({"ema_decay": 1}, "ema_decay"),
    ],
)
def test_bad_groups(settings, message):
    with pytest.raises(InputError, match=message):
        groups(**settings)


def stored(folder, step, prefix):
    path = folder / "run" / "checkpoints" / str(step)
    shapes = {
        x.removeprefix(prefix): shape for x, shape in restoring.stored_shapes(path).items() if x.startswith(prefix)
    }
    return jax.device_get(restoring.restore(path, {x: jax.ShapeDtypeStruct(shapes[x], "f4") for x in shapes}, prefix))


@pytest.mark.parametrize("decays", [[0.999] * 200, [0.5] * 5 + [0.9] * 5])
def test_the_first_weights_have_no_share_in_the_average(decays):
    weights = np.linspace(1, 2, len(decays), dtype="f4")
    state = ema.Averaged((), {"w": np.float32(100)}, {"product": np.float32(1)})
    for weight, decay in zip(weights, decays, strict=True):
        state = ema.moved(state, {"w": weight}, decay)
    shares = [(1 - decay) * np.prod(decays[step + 1 :]) for step, decay in enumerate(decays)]
    wanted = np.average(weights, weights=shares)
    assert state.ema_history["w"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_a_run_freezes_averages_and_resumes(tmp_path, capsys):
    job = CONSTANT | {"trainable_parameters_mask": "[mlp]", "checkpoint_period": 1, "clip_frozen_gradients": False}
    with Job(**TINY | job, base_output_directory=tmp_path, run_name="unused", enable_checkpointing=False) as untrained:
        first = jax.device_get(untrained.weights)
    train(tmp_path, **job, steps=1, ema_decay=0.75)
    train(tmp_path, **job, steps=3, ema_decay=0.75)
    steps = [stored(tmp_path, step, "params.") for step in range(3)]
    average = jax.tree.map(lambda *weights: np.average(weights, 0, [0.75**2, 0.75, 1]), *steps)
    last, found = stored(tmp_path, 2, "params."), stored(tmp_path, 2, "eval_params.")
    for name in first:
        np.testing.assert_allclose(found[name], average[name], atol=1e-6)
        assert (last[name] == first[name]).all() == (".mlp." not in name)
    assert all(".mlp." in name or "count" in name for name in stored(tmp_path, 2, "opt_state."))

    train(tmp_path, **job, steps=4)
    train(tmp_path, **job, steps=6, ema_decay=0.75)
    assert "covers the steps from 4 on" in capsys.readouterr().err
    before, after = (stored(tmp_path, step, "params.")["layers.mlp.up.kernel"] for step in (4, 5))
    found = stored(tmp_path, 5, "eval_params.")["layers.mlp.up.kernel"]
    np.testing.assert_allclose(found, (0.75 * before + after) / 1.75, atol=1e-6)
    with pytest.raises(InputError, match="trainable_parameters_mask"):
        train(tmp_path, steps=7)


def test_conventions_say_whether_frozen_gradients_are_clipped():
    assert [initialize([None, f"conventions={x}"]).clip_frozen_gradients for x in ("maxtext", "olmo_core")] == [1, 0]
