"""load_optimizer_state, and the cures that the refusals of a checkpoint name."""

import re
import shutil

import numpy as np
import pytest

from maxtext import average, export
from maxtext.checkpoint import restoring, suitability
from maxtext.checkpoint.arrays import Arrays
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.trainers.pre_train import start
from tests.utils.test_helpers import GOLDENS, arguments, column, maths, program, text_settings, tiny_config, train

# The run in tests/goldens/format1 has these sizes, and a checkpoint after three steps of AdamW.
SMALL = {"base_emb_dim": 8, "base_mlp_dim": 8, "head_dim": 2}
PARENT = GOLDENS / "format1/run/checkpoints/2"
STAGE = SMALL | {"load_parameters_path": PARENT, "load_optimizer_state": True}
ONE_LAYER = SMALL | {"base_num_decoder_layers": 1, "steps": 2, "warmup_steps": 0, "lr_schedule_type": "constant"}


def stored(path):
    arrays = Arrays(path)
    return {name: arrays.read(arrays.open(name))[0] for name in arrays.names}


def first_state(config):
    state = start.restore(program(config), {}, None).state
    return {name: np.asarray(array) for name, array in restoring.by_name(state).items()}


def assert_taken(found, parent, *parts):
    """Checks that the arrays with one of these parts in their names are the parent's, and that some are not 0."""
    for part in parts:
        names = [name for name in found if part in name]
        assert any(parent[name].any() for name in names), part
        for name in names:
            np.testing.assert_array_equal(found[name], parent[name], name)


def test_a_stage_goes_on_as_numpys_adamw_would_and_resumes_by_itself(tmp_path):
    parent = shutil.copytree(PARENT, tmp_path / "parent/2")
    settings = STAGE | text_settings(tmp_path) | {"load_parameters_path": parent, "override_model_config": True}
    settings |= {"rope_max_timescale": 500, "max_target_length": 48, "checkpoint_period": 1, "steps": 3}
    settings |= {"learning_rate": 0.02, "warmup_steps": 4, "lr_schedule_first_step": 1, "lr_schedule_type": "constant"}
    settings |= {"adam_b1": 0.9, "adam_b2": 0.95, "adam_eps": 1e-8, "adam_weight_decay": 0.1}
    rows = train(tmp_path / "stage", **settings)
    assert column(rows, "step") == [0, 1, 2] and rows[0]["perf/total_tokens"] == 4 * 48

    # With no state, the first moment after one step is a tenth of the gradient.
    train(tmp_path / "bare", **settings | {"load_optimizer_state": False})
    before, bare, after = map(stored, (parent, *(tmp_path / x / "run/checkpoints/0" for x in ("bare", "stage"))))
    for name in (name.removeprefix("params.") for name in before if name.startswith("params.")):
        gradient, weight = bare[f"opt_state.0.mu.{name}"].astype(float) / 0.1, before[f"params.{name}"].astype(float)
        mu = 0.9 * before[f"opt_state.0.mu.{name}"] + 0.1 * gradient
        nu = 0.95 * before[f"opt_state.0.nu.{name}"] + 0.05 * gradient**2
        update = -0.02 / 4 * (mu / (1 - 0.9**4) / (np.sqrt(nu / (1 - 0.95**4)) + 1e-8) + 0.1 * weight)
        np.testing.assert_allclose(after[f"params.{name}"] - weight, update, rtol=1e-4, atol=3e-7)

    for gone in (parent, tmp_path / "stage/run/checkpoints/1", tmp_path / "stage/run/checkpoints/2"):
        shutil.rmtree(gone)
    assert maths(train(tmp_path / "stage", **settings)) == maths(rows)


@pytest.mark.parametrize("run", ["dense", pytest.param("routed", marks=pytest.mark.slow)])
def test_a_stage_takes_the_moments_of_format_2_and_starts_the_histories_anew(run, tmp_path):
    """The dense run has a moving average, and the routed one has Muon."""
    path = GOLDENS / "format2" / run / "checkpoints/2"
    settings = {"base_output_directory": tmp_path, "load_parameters_path": path, "load_optimizer_state": True}
    settings |= {"skip_step_on_spikes": True, "ema_decay": 0.5}
    found = first_state(initialize([None, GOLDENS / f"format2/{run}.yml", *arguments(**settings)]))
    parent = stored(path)
    assert_taken(found, parent, "params.", ".mu.", ".nu.", *([".trace."] if run == "routed" else []))
    counts = sorted(int(count) for name, count in found.items() if name.endswith((".count", "step", ".steps")))
    assert counts == [0, 0, 0, *([0] if run == "routed" else []), 3]  # Only Adam's goes on.
    np.testing.assert_array_equal(found["opt_state.ema_history.embedding"], parent["params.embedding"])
    assert found["opt_state.ema_discount_history.product"] == 1


def test_moments_follow_a_weight_that_is_rescaled_and_those_of_frozen_weights_are_dropped(tmp_path):
    """Without fold_query_scale, the queries' matrix is sqrt(head_dim) times as large."""
    changes = {"fold_query_scale": False, "trainable_parameters_mask": "query", "base_output_directory": tmp_path}
    found, parent = first_state(tiny_config(**STAGE | changes)), stored(PARENT)
    for array, factor in (("params", 2**0.5), ("opt_state.0.mu", 2**-0.5), ("opt_state.0.nu", 0.5)):
        name = f"{array}.layers.attention.query.kernel"
        np.testing.assert_allclose(found[name], factor * parent[name], rtol=1e-6)
    assert "opt_state.0.mu.embedding" not in found


@pytest.mark.slow
def test_schedule_free_adamw_keeps_its_second_moment_and_starts_from_its_average(tmp_path):
    settings = ONE_LAYER | {"opt_type": "schedule_free_adamw", "skip_step_on_spikes": True}
    train(tmp_path, **settings)
    stage = {"load_parameters_path": tmp_path / "run", "load_optimizer_state": True, "enable_checkpointing": False}
    found, parent = first_state(tiny_config(**settings | stage)), stored(tmp_path / "run/checkpoints/1")
    assert_taken(found, parent, ".nu.")
    anew = [found[f"opt_state.{name}"] for name in ("clock.count", "total_weight", "history.steps")]
    assert (found["opt_state.steps"], anew) == (2, [0, 0, 0])
    for name in ("params.embedding", "opt_state.z.embedding"):
        np.testing.assert_array_equal(found[name], parent["eval_params.embedding"])


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.on_request("it compiles for two meshes, and resuming on another mesh reads the arrays in the same way")
def test_a_stage_has_the_same_losses_on_another_mesh(tmp_path, four_devices):
    settings = STAGE | text_settings(tmp_path) | {"steps": 3, "warmup_steps": 0}
    mesh = {"ici_data_parallelism": 2, "per_device_batch_size": 1, "scan_layers": True}
    mesh |= {"shard_optimizer_over_data": True, "optimizer_memory_host_offload": True}
    sharded, alone = four_devices(train, tmp_path / "four", **settings | mesh), train(tmp_path / "one", **settings)
    np.testing.assert_allclose(column(sharded, "learning/loss"), column(alone, "learning/loss"), rtol=1e-5)


def diloco_stage(settings):
    return first_state(tiny_config(**settings))


@pytest.mark.cpu_only
@pytest.mark.slow
def test_diloco_keeps_the_outer_momentum_and_each_replicas_moments(tmp_path, four_devices):
    settings = ONE_LAYER | {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 2, "steps": 3}
    four_devices(train, tmp_path, **settings)
    settings |= {"load_parameters_path": tmp_path / "run", "load_optimizer_state": True, "enable_checkpointing": False}
    found, parent = four_devices(diloco_stage, settings), stored(tmp_path / "run/checkpoints/2")
    assert_taken(found, parent, "outer_momentum.", ".mu.", ".nu.", "0.count")
    np.testing.assert_array_equal(found["inner_state.params.embedding"], [parent["params.embedding"]] * 2)
    assert not any(found[name].any() for name in ("step", "inner_state.step", "inner_state.opt_state.2.count"))
    more = four_devices(diloco_stage, settings | {"ici_diloco_parallelism": -1, "ici_fsdp_parallelism": 1})
    name = "inner_state.opt_state.0.nu.embedding"
    np.testing.assert_array_equal(more[name], parent[name][[0, 1, 0, 1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"load_parameters_path": ""}, "needs load_parameters_path"),
        ({"load_parameters_path": "", "load_full_state_path": PARENT}, "takes the optimizer state already"),
        ({"load_parameters_path": GOLDENS / "replay/gemma2/hf"}, "holds only weights.*load_optimizer_state=false"),
        ({"opt_type": "muon"}, r'opt_type="adamw" \(here "muon"\).*load_optimizer_state=false'),
        ({"opt_type": "sgd"}, "no state to take"),
        ({"opt_type": "schedule_free_adamw", "schedule_free_r": 1}, "schedule_free_r=0"),
        ({"mtp_num_layers": 1}, "mtp_num_layers=0"),
        ({"enable_diloco": True}, "enable_diloco=false"),
        ({"rope_max_timescale": 500}, "add override_model_config=true"),
        ({"base_mlp_dim": 16}, r"base_mlp_dim=8 \(here 16\)\. Use those values, as its weights have other shapes"),
        ({"head_dim": 4, "override_model_config": True}, r"head_dim=2 \(here 4\)\. Use those values, as its"),
    ],
)
def test_a_state_that_cannot_be_taken_is_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **STAGE | change)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_maxtexts_checkpoint_a_frozen_weight_and_an_average_have_no_state_to_take(tmp_path):
    other = shutil.copytree(PARENT, tmp_path / "other/2", ignore=shutil.ignore_patterns("manifest"))
    with pytest.raises(InputError, match=r"load_optimizer_state=false\. If MaxText wrote it, load_full_state_path"):
        suitability.for_optimizer_state(tiny_config(**STAGE | {"load_parameters_path": other}))
    train(tmp_path, **SMALL, load_parameters_path=PARENT, steps=2, trainable_parameters_mask="embedding")
    with pytest.raises(InputError, match=r'trainable_parameters_mask=\["embedding"\] \(here \[\]\)'):
        suitability.for_optimizer_state(tiny_config(**STAGE | {"load_parameters_path": tmp_path / "run"}))
    average.main([None, tmp_path / "mean", tmp_path / "run", "--last", "2"])
    with pytest.raises(InputError, match=r"made from other weights.*load_optimizer_state=false"):
        suitability.for_optimizer_state(tiny_config(**STAGE | {"load_parameters_path": tmp_path / "mean"}))


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ({"rope_max_timescale": 500}, ["load_optimizer_state", "override_model_config"]),
        ({"mu_dtype": "bfloat16"}, ["load_optimizer_state"]),
        ({"opt_type": "muon"}, []),
    ],
)
def test_the_cure_for_a_refused_branch_works(change, keys, tmp_path):
    settings = SMALL | change | {"base_output_directory": tmp_path}
    with pytest.raises(InputError, match="in place of load_full_state_path") as refusal:
        suitability.for_resume(PARENT, tiny_config(**settings, load_full_state_path=PARENT))
    cure = dict(re.findall(r"(\w+)=(\S+)", str(refusal.value).partition("Use those values")[2]))
    assert list(cure) == ["load_parameters_path", *keys]
    assert_taken(first_state(tiny_config(**settings | cure)), stored(PARENT), "params.", *([".nu."] if keys else []))


def test_the_cure_for_a_larger_vocabulary_works(tmp_path):
    settings = SMALL | {"vocab_size": 272, "override_model_config": True, "base_output_directory": tmp_path}
    with pytest.raises(InputError, match=r"maxtext export \S+ OUT --plain` and give load_parameters_path=OUT"):
        suitability.for_weights(PARENT, tiny_config(**settings))
    export.main([None, PARENT, tmp_path / "plain", "--plain"])
    table = first_state(tiny_config(**settings, load_parameters_path=tmp_path / "plain"))["params.embedding"]
    assert len(table) == 272
    np.testing.assert_array_equal(table[:264], stored(PARENT)["params.embedding"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_mlp_dim": 16}, "or remove load_full_state_path, as its weights have other shapes"),
        ({"steps": 3}, "Raise steps.*load_optimizer_state=true in place of load_full_state_path"),
        ({"load_full_state_path": GOLDENS / "replay/gemma2/hf"}, "Give it as load_parameters_path instead"),
        ({"load_full_state_path": "", "load_parameters_path": PARENT, "anneal_tokens": 9}, "as load_full_state_path"),
    ],
)
def test_other_refusals_of_a_branch_name_their_cure(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **SMALL | {"load_full_state_path": PARENT} | change)
