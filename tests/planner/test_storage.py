"""plan and launch say what a job's checkpoints will take."""

import itertools
import json
import math

import jax
import pytest

from maxtext import launch, plan
from maxtext.checkpoint.arrays import Arrays
from maxtext.planner.storage import storage
from tests.planner.test_plan import planned
from tests.tools.test_launch import WHERE
from tests.utils.test_helpers import program, saved_steps, tiny_config, train

LARGE = ["model_name=llama3.1-70b", "compile_topology=v5p-256", "per_device_batch_size=1", "steps=250000"]
LARGE += ["checkpoint_period=1000"]
EACH = 70_553_706_496 * 12  # Llama 3.1 70B's parameters, each with two moments, in float32.
MOE = {"num_experts": 4, "num_experts_per_tok": 2}
NARROW = {"weight_dtype": "bfloat16"}
STATES = {
    "biases": {"mu_dtype": "bfloat16", "attention_bias": True, "mtp_num_layers": 1},
    "muon": MOE | NARROW | {"opt_type": "muon", "mu_dtype": "float32", "routed_bias": True},
    "schedule-free": NARROW | {"opt_type": "schedule_free_adamw", "enable_diloco": True},
    "lora": NARROW | {"lora_rank": 2, "ema_decay": 0.9},
    "frozen": {"opt_type": "adam_pax", "trainable_parameters_mask": "embedding"},
    "sgd": {"opt_type": "sgd"},
}


@pytest.mark.parametrize("name", STATES)
def test_the_bytes_are_those_of_the_trainers_state(name):
    built = program(config := tiny_config(**STATES[name]))
    arrays = jax.tree.leaves((built.shapes, built.weights if built.optimizer.averages else ()))
    counters = sum(array.size * array.dtype.itemsize for array in arrays) - storage(config, 1).each
    assert 0 < counters <= 24


def stored_bytes(step):
    arrays = Arrays(step)
    return sum(math.prod(x.shape) * x.dtype.numpy_dtype.itemsize for x in map(arrays.open, arrays.names))


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.on_request("Each case compiles a run.", except_for=["replicas"])
@pytest.mark.parametrize(
    "settings",
    [
        {"enable_diloco": True, "ici_diloco_parallelism": 2, "ema_decay": 0.9},
        {"opt_type": "schedule_free_adamw"},
        {"lora_rank": 2},
    ],
    ids=["replicas", "schedule-free", "lora"],
)
def test_against_the_checkpoints_of_a_run(settings, tmp_path, four_devices):
    settings = settings | {"steps": 8, "checkpoint_period": 2, "max_num_checkpoints_to_keep": 2}
    settings |= {"keep_checkpoint_period": 4, "base_num_decoder_layers": 1}
    if "lora_rank" in settings:
        four_devices(train, tmp_path / "base", steps=1, base_num_decoder_layers=1)
        settings["load_parameters_path"] = tmp_path / "base/run"
    four_devices(train, tmp_path, **settings)
    found = storage(tiny_config(**settings), settings.get("ici_diloco_parallelism", 1))
    assert saved_steps(tmp_path) == [0, 4, 6, 7] and (found.saved, found.kept) == (5, 4)
    assert found.each == pytest.approx(stored_bytes(tmp_path / "run/checkpoints/7"), abs=64)


def test_the_count_against_saving_and_pruning_step_by_step():
    base = tiny_config()
    keys = "steps checkpoint_period max_num_checkpoints_to_keep keep_checkpoint_period"
    keys += " save_checkpoint_on_start save_checkpoint_on_completion"
    for case in itertools.product((1, 13, 26), (1, 4, 50), (None, 1, 3), (None, 6), (True, False), (True, False)):
        steps, period, newest, keep, on_start, on_completion = case
        saved, kept = 0, []
        for step in range(steps):
            if (on_completion and step == steps - 1) or (step % period == 0 and (step or on_start)):
                saved, kept = saved + 1, [*kept, step]
                kept = [each for each in kept if not newest or each in kept[-newest:] or (keep and each % keep == 0)]
        found = storage(base.updated(dict(zip(keys.split(), case, strict=True))), 1)
        assert (found.saved, found.kept) == (saved, len(kept)), case


def test_plan_warns_in_the_terminal_the_json_and_the_page(tmp_path, capsys):
    facts = planned(tmp_path, *LARGE)
    assert (facts["checkpoint_bytes"], facts["checkpoints_kept"]) == (EACH, 251)
    assert facts["checkpoint_bytes_kept"] == 251 * EACH
    out, err = capsys.readouterr()
    assert "846.6 GB each, 251 kept of 251 saved: 212.5 TB" in out
    assert f"warning: {facts['checkpoint_warning']}" in err and "Set max_num_checkpoints_to_keep" in err
    plan.main([None, "base.yml", *LARGE, f"report_file={tmp_path}/plan.html"])
    assert facts["checkpoint_warning"] in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    ("setting", "kept", "advice"),
    [
        ("max_num_checkpoints_to_keep=3", 3, None),
        ("max_num_checkpoints_to_keep=3 rewind_on_spikes=true", 6, None),
        ("max_num_checkpoints_to_keep=99", 99, "Lower max_num_checkpoints_to_keep"),
        ("max_num_checkpoints_to_keep=2 keep_checkpoint_period=5000", 52, "Raise keep_checkpoint_period"),
        ("enable_checkpointing=false", 0, None),
    ],
)
def test_the_advice_names_the_key_at_fault(setting, kept, advice, tmp_path):
    facts = planned(tmp_path, *LARGE, *setting.split())
    assert facts["checkpoint_bytes_kept"] == kept * EACH
    assert advice in facts["checkpoint_warning"] if advice else facts["checkpoint_warning"] is None


def test_launch_says_it_beside_its_command(capsys):
    launch.main([None, "base.yml", *LARGE, "base_output_directory=gs://bucket/runs", *WHERE, "--dry-run"])
    out, err = capsys.readouterr()
    assert json.loads(out)[0] == "xpk"
    assert "note: its checkpoints take 846.6 GB each" in err and "warning: the run will keep 212.5 TB" in err
