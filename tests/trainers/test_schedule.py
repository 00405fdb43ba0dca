"""Annealing from a checkpoint, and what a run says of its rate."""

import shutil

import pytest

from maxtext.errors import InputError
from tests.utils.test_helpers import column, maths, text_settings, train

RATE = "learning/current_learning_rate"
PARENT = {
    "lr_schedule_type": "linear",
    "warmup_steps": 0,
    "learning_rate_final_fraction": 0,
    "learning_rate_schedule_steps": 11,
}


def test_an_anneal_starts_at_the_checkpoints_rate_and_survives_its_parent(tmp_path, capsys):
    data = text_settings(tmp_path, 200)
    train(tmp_path / "parent", **PARENT, **data, steps=3)  # Its last step had 0.8 of the peak.
    data["grain_train_files"] = (
        f"{data['grain_train_files']},1;{text_settings(tmp_path, 200, 1)['grain_train_files']},1"
    )
    branch = {
        "load_full_state_path": tmp_path / "parent/run",
        "anneal_tokens": 600,
        "anneal_final_learning_rate": 0.004,
    }
    whole = train(tmp_path / "a", **PARENT, **data, **branch, checkpoint_period=4)
    said = capsys.readouterr().err
    assert column(whole, "step") == [3, 4, 5, 6, 7]  # 600 tokens in steps of 128.
    assert column(whole, RATE) == pytest.approx([0.008, 0.007, 0.006, 0.005, 0.004])
    assert "each source goes on from where it was" in said and "steps (needs anneal_tokens=none)" in said

    with pytest.raises(InputError, match="new run_name"):
        train(tmp_path / "parent", **data, **branch)
    with pytest.raises(InputError, match=r"below the checkpoint's rate, 0\.008"):
        train(tmp_path / "b", **data, **branch | {"anneal_final_learning_rate": 0.009})
    for gone in ("parent", "a/run/checkpoints/7"):
        shutil.rmtree(tmp_path / gone)
    assert maths(train(tmp_path / "a", **PARENT, **data, **branch)) == maths(whole)
    assert "without effect here: load_full_state_path" in capsys.readouterr().err


def test_a_resume_says_what_the_rate_will_do(tmp_path, capsys):
    train(tmp_path, learning_rate_schedule_steps=6, steps=6)
    assert "from step 6 on" not in capsys.readouterr().err
    train(tmp_path, learning_rate_schedule_steps=6, steps=7)
    assert (
        "learning_rate_schedule_steps=6 ends before steps=7, so the learning rate is 0 from" in capsys.readouterr().err
    )
    rows = train(tmp_path, learning_rate_schedule_steps=400, steps=8)
    said = capsys.readouterr().err
    assert rows[-1][RATE] == pytest.approx(0.01 * 7 / 40)
    assert "to 0.00175 at step 7" in said and "warms up again until step 40" in said


@pytest.mark.slow
def test_an_anneal_counts_its_tokens_through_changes_of_the_batch(tmp_path, capsys):
    from maxtext.checkpoint.record import starting_point
    from maxtext.trainers.pre_train import schedule
    from tests.utils.test_helpers import tiny_config

    train(tmp_path / "parent", **PARENT, steps=3)
    branch = {
        "load_full_state_path": tmp_path / "parent/run",
        "checkpoint_period": 1,
        "base_output_directory": tmp_path,
    }
    train(tmp_path, **branch, anneal_tokens=256)  # Steps 3 and 4.
    rows = train(tmp_path, **branch, anneal_tokens=768, per_device_batch_size=8)  # Steps 5 and 6.
    assert "goes from 0 to 0.00267 at step 5, as the anneal began with anneal_tokens=256" in capsys.readouterr().err
    assert rows[-1]["perf/total_tokens"] == 3 * 128 + 768
    shutil.rmtree(tmp_path / "run/checkpoints/6")
    again = tiny_config(**branch, run_name="run", anneal_tokens=768, per_device_batch_size=8)
    assert schedule.resolve(again, 1, starting_point(again)).steps == 7
