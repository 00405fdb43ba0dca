"""Steps whose batch has no target."""

import jax
import numpy as np
import pytest

from maxtext import Job
from maxtext.errors import InputError, RunError
from maxtext.trainers.pre_train import remat_fallback
from tests.utils.test_helpers import TINY, train


def masked_rows(folder, has_targets):
    """Settings for a step of one sequence for each entry, in that order."""
    np.save(folder / "ids", np.random.default_rng(0).integers(264, size=32 * len(has_targets), dtype=np.uint16))
    np.save(folder / "mask", np.repeat(np.array(has_targets, bool), 32))
    files = {"olmo_train_files": folder / "ids.npy", "olmo_label_mask_files": folder / "mask.npy"}
    order = {"enable_data_shuffling": False, "per_device_batch_size": 1, "steps": len(has_targets)}
    return {"dataset_type": "olmo_grain", "base_num_decoder_layers": 1, "enable_checkpointing": False} | files | order


def test_a_step_with_no_target_has_no_loss_and_changes_nothing_and_many_end_the_run(tmp_path, capsys):
    settings = TINY | masked_rows(tmp_path, [1, 1, 0, 1, *[0] * 101]) | {"skip_step_on_spikes": True}
    records, states = [], []
    with pytest.raises(RunError, match=r"Steps 4 to 103 had no target.*olmo_label_mask_files"):
        for record in (job := Job(**settings, base_output_directory=tmp_path)):
            records.append(record)
            states.append(jax.tree.map(np.array, job._run.stepper.state))
    assert [any("loss" in name or "perplexity" in name for name in x) for x in records[:4]] == [True, True, False, True]
    assert "total_weights: 0, no target\n" in capsys.readouterr().err
    moved = [
        [
            jax.tree_util.keystr(path)
            for (path, old), new in zip(jax.tree.leaves_with_path(states[step - 1]), jax.tree.leaves(states[step]))  # noqa: B905
            if not np.array_equal(old, new)
        ]
        for step in (2, 3)
    ]
    assert moved[0][0] == ".step" and all(name.endswith(".count") for name in moved[0][1:]) and len(moved[0]) <= 3
    assert sum(name.startswith(".params") for name in moved[1]) == len(states[0].params)
    assert states[3].opt_state.history.steps == 3 and states[3].opt_state.history.values[0, :3].min() > 5


def test_a_run_with_no_target_is_refused_before_it_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(remat_fallback, "compile_train_step", None)
    with pytest.raises(InputError, match=r"no target in the first 3 step.*olmo_label_mask_files"):
        train(tmp_path, **masked_rows(tmp_path, [0, 0, 0, 1]) | {"steps": 3})
