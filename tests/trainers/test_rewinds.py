"""Trains through bursts of junk with rewind_on_spikes. The reference is a run on a file that never had them."""

import json
import shutil

import numpy as np
import pytest

import maxtext
from maxtext import inspect_data
from maxtext.checkpoint import manifest
from maxtext.checkpoint.steps import IN_PLACE
from maxtext.errors import Diverged, InputError
from maxtext.monitoring import heartbeat
from maxtext.monitoring.alerts import Alerts
from maxtext.trainers.pre_train.stepper import Stepper
from tests.utils.sources import TEXT, lettered, mixture
from tests.utils.spikes import batches, results, rewinds_of, token_settings
from tests.utils.test_helpers import TINY, column, maths, run_arguments, saved_steps, train

JUNK = range(20, 24)
LONG = pytest.mark.on_request("it trains several runs")


def with_junk(folder, junk=JUNK, **more):
    return token_settings(folder / "ids", batches(junk=junk), rewind_on_spikes=True) | more


def without(folder, dropped, **more):
    """Trains with no rewinds on the good batches, less the `dropped` ones."""
    settings = token_settings(folder / "clean.bin", np.delete(batches(), list(dropped), axis=0), **more)
    return train(folder / "clean", **settings)


def final_bits(folder, step=29):
    return manifest.checksums(folder / "run" / "checkpoints" / str(step))


@pytest.fixture(scope="module")
def rewound(tmp_path_factory):
    """A run's folder, settings, records and alerts. It saves within the spike, and is asked to keep one checkpoint."""
    folder, alerts = tmp_path_factory.mktemp("rewound"), []
    settings = with_junk(folder, checkpoint_period=7, max_num_checkpoints_to_keep=1, log_period=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Alerts, "send", lambda self, run_name, step, *alert: alerts.append(alert))
        return folder, settings, train(folder, **settings), alerts


def test_a_run_ends_as_if_its_data_had_never_had_the_junk(rewound, tmp_path):
    folder, _, rows, alerts = rewound
    assert results(rows) == results(without(tmp_path, JUNK))
    assert final_bits(folder) == final_bits(tmp_path / "clean")
    assert rewinds_of(folder) == ("20-23", [(20, 4)])
    (message,) = [message for event, message in alerts if event == "rewind"]
    assert "in steps 20 to 23" in message and "skips 4 batch(es) before step 20" in message
    undone = [json.loads(line) for line in (folder / "run/undone/1.jsonl").read_text().splitlines()]
    assert column(undone, "step") == [20, 21, 22, 23, 24] and undone[0]["learning/loss"] > 4


def test_the_steps_after_a_rewind_count_as_done_twice_until_the_run_is_back(rewound):
    """The run had done step 24, and went back to its checkpoint of step 14."""
    folder, _, rows, _ = rewound
    seconds = heartbeat.read(folder / "run").account.seconds
    assert seconds["steps done twice"] == pytest.approx(sum(column(rows[15:25], "perf/step_time_seconds")))


def test_inspect_data_shows_the_batches_that_were_trained_on(rewound, tmp_path, capsys):
    folder, settings, *_ = rewound
    for step, batch in ((19, 19), (20, 24), (22, 26), (24, 28), (29, 33)):
        shown = []
        for name, number in (("run", step), ("never_run", batch)):
            inspect_data.main([None, *run_arguments(folder, **settings, run_name=name, inspect_step=number)])
            shown.append(capsys.readouterr().out.partition("=== Sequence 0")[2])
        assert shown[0] and shown[0] == shown[1]
    inspect_data.main([None, *run_arguments(folder, **settings, report_file=tmp_path / "report.json")])
    assert "A rewind skips 4 batch(es) before step 20" in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["skip_batches"] == "20-23"


@pytest.mark.parametrize("first_step", [pytest.param(0, marks=LONG), 15])
def test_a_replay_follows_the_record_even_with_rewinds_off(first_step, rewound, tmp_path):
    folder, settings, rows, _ = rewound
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for step in saved_steps(tmp_path):
        if step >= first_step:
            shutil.rmtree(tmp_path / "run/checkpoints" / str(step))
    assert max(saved_steps(tmp_path), default=-1) == first_step - 1
    assert maths(train(tmp_path, **settings | {"rewind_on_spikes": False})) == maths(rows)
    assert final_bits(tmp_path) == final_bits(folder)


@pytest.mark.slow
def test_a_resume_within_a_spike_makes_the_same_rewind(rewound, tmp_path):
    folder, settings, *_ = rewound
    paths = {"base_output_directory": tmp_path, "run_name": "run", "metrics_file": tmp_path / "metrics.jsonl"}
    with maxtext.Job(**TINY | settings | paths) as job:
        assert next(record for record in job if record["step"] == 21)["learning/loss"] > 4
    assert saved_steps(tmp_path)[-1] == 21
    with maxtext.Job(**TINY | settings | paths) as job:
        assert [record["step"] for record in job] == [22, 23, *range(15, 30)]
    assert rewinds_of(tmp_path) == ("20-23", [(20, 4)]) and final_bits(tmp_path) == final_bits(folder)


@LONG
def test_a_branch_skips_what_its_parent_did_unless_it_gives_skip_batches(rewound, tmp_path):
    folder, settings, rows, _ = rewound
    settings = settings | {"load_full_state_path": folder / "run/checkpoints/14", "rewind_on_spikes": False}
    assert maths(train(tmp_path / "same", **settings)) == maths(rows[15:])
    assert rewinds_of(tmp_path / "same")[0] == "20-23"
    assert train(tmp_path / "own", **settings, skip_batches="28")[5]["learning/loss"] > 4


def poison(monkeypatch, tokens):
    """Makes the weights NaN in each step whose batch has these tokens."""
    step = Stepper.step

    def poisoned(self, number, batch):
        inputs = bytes(np.ravel(batch.inputs).tolist())
        if all(bytes(sequence[1:-1].tolist()) in inputs for sequence in tokens.reshape(4, -1)):
            name, weight = next(iter(self.state.params.items()))
            self.state.params[name] = weight * np.nan
        return step(self, number, batch)

    monkeypatch.setattr(Stepper, "step", poisoned)


@pytest.mark.slow
@pytest.mark.parametrize("step", [pytest.param(0, marks=LONG), 16])
def test_a_step_that_is_not_finite_loses_its_batch(step, tmp_path, monkeypatch):
    """A checkpoint is due after both steps, and step 0 has none before it."""
    poison(monkeypatch, batches()[step])
    assert results(train(tmp_path, **with_junk(tmp_path, junk=()))) == results(without(tmp_path, [step]))
    assert rewinds_of(tmp_path) == (f"{step}-{step}", [(step, 1)])


@pytest.mark.slow
def test_max_rewinds_holds_across_restarts_and_leaves_a_run_that_can_go_on(tmp_path):
    junk = [*JUNK, *range(34, 38)]  # The second burst comes at step 30.
    settings = with_junk(tmp_path, junk, steps=40, max_rewinds=1)
    for _ in range(2):
        with pytest.raises(Diverged, match=r"in steps 30 to 33, and the run has used its max_rewinds=1"):
            train(tmp_path, **settings)
        assert rewinds_of(tmp_path)[1] == [(20, 4)] and saved_steps(tmp_path)[-1] == 24
        assert heartbeat.read(tmp_path / "run").checkpoint == 24  # That of step 32 is gone.
    assert results(train(tmp_path, **settings | {"max_rewinds": 2})) == results(without(tmp_path, junk, steps=40))
    assert rewinds_of(tmp_path)[0] == "20-23,30-33"


@LONG
def test_a_burst_that_outlasts_the_watch_is_skipped_by_a_second_rewind(tmp_path):
    junk = range(20, 38)
    assert results(train(tmp_path, **with_junk(tmp_path, junk, steps=40))) == results(without(tmp_path, junk, steps=40))
    assert rewinds_of(tmp_path) == ("20-37", [(20, 16), (20, 18)])


@pytest.mark.slow
def test_the_last_checkpoint_stays_if_the_user_has_removed_those_before_the_spike(tmp_path):
    settings = with_junk(tmp_path, base_output_directory=tmp_path, run_name="run")
    with maxtext.Job(**TINY | settings) as job:
        next(record for record in job if record["step"] == 21)
    for step in (0, 8, 16):
        shutil.rmtree(tmp_path / "run/checkpoints" / str(step))
    with pytest.raises(Diverged, match="no checkpoint before step 20"):
        train(tmp_path, **settings)
    assert saved_steps(tmp_path) == [21]


@LONG
def test_a_checkpoint_that_was_undone_is_refused(rewound, tmp_path):
    folder, settings, *_ = rewound
    train(tmp_path, **settings | {"rewind_on_spikes": False, "steps": 22})
    shutil.copy(folder / "run/rewinds.json", tmp_path / "run")
    with pytest.raises(InputError, match="21 was undone by a rewind to step 20"):
        train(tmp_path, **settings)


FEATURES = {
    "streaming_diloco": {
        "enable_diloco": True,
        "ici_diloco_parallelism": 2,
        "enable_streaming_diloco": True,
        "num_diloco_fragments": 2,
        "diloco_sync_period": 4,
    },
    "ema_and_ramp_up": {
        "ema_decay": 0.9,
        "batch_phase_sizes": "[2]",
        "batch_phase_steps": "[10]",
        "ici_tensor_parallelism": 2,
    },
}


@LONG
@pytest.mark.parametrize("feature", FEATURES)
def test_a_rewind_restores_all_of_the_state(feature, tmp_path, four_devices):
    settings = FEATURES[feature] | {"per_device_batch_size": 1, "enable_tensorboard": True}
    rows = four_devices(train, tmp_path, **with_junk(tmp_path, **settings))
    assert results(rows) == results(four_devices(without, tmp_path, JUNK, **settings))
    assert final_bits(tmp_path) == final_bits(tmp_path / "clean")


@LONG
def test_a_lora_run_goes_back_to_its_loaded_weights(rewound, tmp_path, monkeypatch):
    settings = {"lora_rank": 2, "load_parameters_path": rewound[0] / "run", "steps": 4}
    poison(monkeypatch, batches()[0])
    assert results(train(tmp_path, **with_junk(tmp_path, **settings))) == results(without(tmp_path, [0], **settings))


@LONG
def test_a_branch_can_go_back_after_its_parent_is_gone_and_where_folders_cannot_be_renamed(rewound, tmp_path):
    folder = rewound[0]
    shutil.copytree(folder / "run/checkpoints/14", tmp_path / "parent/checkpoints/14")
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/checkpoints" / IN_PLACE).touch()
    settings = with_junk(tmp_path, load_full_state_path=tmp_path / "parent", checkpoint_period=21)
    with maxtext.Job(**TINY | settings, base_output_directory=tmp_path, run_name="run") as job:
        next(iter(job))
        shutil.rmtree(tmp_path / "parent")
        assert [record["step"] for record in job] == [*range(16, 24), *range(16, 30)]
    assert final_bits(tmp_path) == final_bits(folder) and saved_steps(tmp_path) == [15, 19, 21, 29]


@pytest.mark.on_request("it compiles four steps, and test_spikes.py has the rule")
def test_no_change_of_mixture_batch_or_length_is_a_spike(tmp_path):
    """Each change brings a letter that the model has never seen, or documents that it has never seen the end of."""
    files = {letter: {"path": lettered(tmp_path, letter, [60] * 400), "weight": int(letter == "a")} for letter in "abc"}
    settings = TEXT | mixture(tmp_path, **files) | {"base_num_decoder_layers": 1, "learning_rate_schedule_steps": 999}
    settings |= {"mixture_phases": "[{step: 30, weights: {b: 1}}]", "rewind_on_spikes": True, "max_rewinds": 0}
    settings |= {"batch_phase_sizes": "[2]", "batch_phase_steps": "[20]", "warmup_steps": 0, "learning_rate": 0.003}
    train(tmp_path, **settings, steps=60)
    settings |= {"mixture_phases": "[{step: 30, weights: {c: 1}}]", "allow_data_change": True}
    losses = column(train(tmp_path, **settings, max_target_length=64, steps=80), "learning/loss")
    for change in (30, 60):
        assert min(losses[change : change + 3]) > max(losses[change - 15 : change]) + 1
    assert len(losses) == 80 and not (tmp_path / "run/rewinds.json").exists()


@pytest.mark.parametrize("key", ["enable_checkpointing=false", "reuse_example_batch=true"])
def test_settings_under_which_no_rewind_can_work_are_refused(key, tmp_path):
    with pytest.raises(InputError, match=key.partition("=")[0]):
        train(tmp_path, **with_junk(tmp_path) | dict([key.split("=")]))


@pytest.mark.parametrize(
    ("content", "cause"), [("", "line 1"), ("[]", "no JSON object"), ('{"rewinds": [{"step": -1}]}', "rewinds.0.step")]
)
def test_a_damaged_record_is_refused_by_name(content, cause, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/rewinds.json").write_text(content)
    with pytest.raises(InputError, match=rf"rewinds\.json does not hold.*{cause}"):
        inspect_data.main([None, *run_arguments(tmp_path, **with_junk(tmp_path))])
