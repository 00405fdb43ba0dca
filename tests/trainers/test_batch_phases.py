"""The batch size in phases, in training and in the commands that foresee a run."""

import json
import shutil

import numpy as np
import pytest

from maxtext import inspect_data, plan, train_compile
from maxtext.data.loader import Loader
from maxtext.errors import InputError
from tests.utils.test_helpers import TINY, arguments, column, maths, records, text_settings, tiny_config, train

# Two steps of 4 x 32 tokens pass 200. Two of 8 x 32 then reach 768.
PHASES = {"global_batch_size": 8, "batch_phase_sizes": 4, "batch_phase_tokens": 200, "total_tokens": 768}
MODEL = {key: value for key, value in TINY.items() if key != "steps"}
MODEL |= {"base_emb_dim": 8, "base_mlp_dim": 8, "head_dim": 2, "base_num_decoder_layers": 1, "warmup_tokens": 300}


def trained(folder, **settings):
    return train(folder, *arguments(**MODEL | settings))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phases")
    settings = text_settings(folder) | PHASES | {"checkpoint_period": 1}
    trained(folder, **settings)
    return folder, settings


def test_each_phase_reads_on_from_the_last(run):
    rows = records(run[0])
    assert column(rows, "perf/total_tokens") == [128, 256, 512, 768]
    assert column(rows, "learning/current_learning_rate")[:3] == pytest.approx([0, 0.01 / 3, 0.02 / 3])
    config = tiny_config(**text_settings(run[0]))
    targets = [batch.loss_mask.sum() for batch, _ in Loader(config, "train", 4).batches({})]
    assert column(rows, "learning/total_weights") == [*targets[:2], sum(targets[2:4]), sum(targets[4:6])]


@pytest.mark.parametrize("kept", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_restart_within_a_phase_or_at_its_end_changes_nothing(kept, run, tmp_path):
    shutil.copytree(run[0], tmp_path, dirs_exist_ok=True)
    for step in range(kept + 1, 4):
        shutil.rmtree(tmp_path / f"run/checkpoints/{step}")
    assert maths(trained(tmp_path, **run[1])) == maths(records(run[0]))


@pytest.mark.cpu_only
@pytest.mark.slow
def test_the_mesh_and_the_accumulation_change_no_loss(run, tmp_path, four_devices):
    rows = four_devices(trained, tmp_path, **run[1], per_device_batch_size=2)
    for name in ("learning/loss", "learning/raw_grad_norm", "perf/total_tokens"):
        np.testing.assert_allclose(column(rows, name), column(records(run[0]), name), rtol=1e-5)


@pytest.mark.slow
def test_a_branch_counts_its_phases_on_from_the_parents_tokens_and_resumes(run, tmp_path):
    """The parent has 512 tokens after three steps. Two steps of 4 x 32 then pass 700."""
    settings = run[1] | {"load_full_state_path": run[0] / "run/checkpoints/2", "batch_phase_tokens": 700}
    rows = trained(tmp_path, **settings | {"total_tokens": 1280})
    assert column(rows, "perf/total_tokens") == [640, 768, 1024, 1280]
    shutil.rmtree(tmp_path / "run/checkpoints/6")
    assert maths(trained(tmp_path, **settings | {"total_tokens": 1280})) == maths(rows)


def test_inspect_data_counts_the_phases(tmp_path, capsys):
    settings = MODEL | text_settings(tmp_path) | PHASES | {"report_file": tmp_path / "report.json"}
    inspect_data.main([None, *arguments(**settings)])
    assert "4 sequences from step 0, 8 sequences from step 2" in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["global_batch_from_step"] == {"0": 4, "2": 8}


def test_plan_gives_the_same_tokens_the_same_time_in_any_phases(tmp_path):
    def planned(**phases):
        job = {"model_name": "llama3.1-8b", "max_target_length": 1000, "global_batch_size": 64, "total_tokens": "64M"}
        job |= {"compile_topology": "h100-8", "per_device_batch_size": 1, "report_file": tmp_path / "plan.json"}
        plan.main([None, *arguments(**job | phases)])
        return json.loads((tmp_path / "plan.json").read_text())

    phased = planned(batch_phase_sizes="[16,32]", batch_phase_tokens="[16M,32M]")
    assert phased["global_batch_from_step"] == {"0": 16, "1000": 32, "1500": 64}
    assert phased["days_by_cause"]["training"] == pytest.approx(planned()["days_by_cause"]["training"])


def test_train_compile_refuses_a_phase_that_train_would():
    settings = MODEL | PHASES | {"hardware": "cpu", "batch_phase_sizes": 3, "rows_per_pass": 2}
    with pytest.raises(InputError, match=r"batch_phase_sizes has 3.*rows_per_pass=2"):
        train_compile.main([None, *arguments(**settings)])
