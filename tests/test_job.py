import os
import signal
from itertools import islice
from unittest import mock

import numpy as np
import pytest

import maxtext
from maxtext.errors import InputError, RunError, Stopped
from maxtext.metrics.records import status_of
from tests.reference import decoder
from tests.utils.test_helpers import TINY, maths, records, saved_steps, train


def job(folder, **settings):
    outputs = {"base_output_directory": folder, "run_name": "run", "metrics_file": folder / "metrics.jsonl"}
    return maxtext.Job(**TINY | outputs | settings)


@pytest.fixture(scope="module", autouse=True)
def started():
    """Starts JAX, as a notebook may have. Otherwise a Job would give this process a device for each core."""
    import jax

    jax.devices()


@pytest.fixture(scope="module")
def by_command(tmp_path_factory):
    rows = maths(train(tmp_path_factory.mktemp("command")))
    return [{name: value for name, value in row.items() if name != "run_name"} for row in rows]


def test_a_loop_that_stops_goes_on_and_resumes_has_the_commands_records(tmp_path, by_command):
    seen = []
    with job(tmp_path) as first:
        for stop in (1, 3):
            for record in first:
                seen.append(record)
                if record["step"] == stop:
                    break
            weights = first.weights
            norm = np.sqrt(sum(np.square(array).sum() for array in weights.values()))
            assert (first.step, norm) == (stop + 1, pytest.approx(record["learning/param_norm"], rel=1e-5))
    assert saved_steps(tmp_path) == [0, 3]
    with pytest.raises(RunError, match="closed"):
        next(iter(first))

    seen += list(second := job(tmp_path))
    assert maths(seen) == by_command and len(records(tmp_path)) == 6 and saved_steps(tmp_path) == [0, 3, 5]
    assert list(second) == [] and list(job(tmp_path)) == []

    tokens = [5, 200, 7, 7, 31]
    wanted = decoder.logits(first.config, {name: np.asarray(x) for name, x in weights.items()}, np.array(tokens))
    np.testing.assert_allclose(first.logits(tokens), wanted, atol=2e-5)
    assert first.logits([tokens] * 3).shape == (3, 5, 264)
    for wrong in ([264], [0.5], [[1], [1, 2]], "text", [], [1] * 33):
        with pytest.raises(InputError, match="logits"):
            first.logits(wrong)


def test_ctrl_c_leaves_a_job_that_can_go_on_and_sigterm_saves(tmp_path, by_command, monkeypatch):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    running = job(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(running._run.setup.evaluator, "is_due", lambda step: os.kill(os.getpid(), signal.SIGINT))
        next(iter(running))
    steps = iter(running)
    assert maths([next(steps)]) == by_command[1:2]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    monkeypatch.setattr(running._run.setup.evaluator, "is_due", lambda step: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        next(steps)
    assert saved_steps(tmp_path) == [0, 2]


def test_a_cell_that_runs_again_takes_over_the_run(tmp_path):
    next(iter(job(tmp_path, save_checkpoint_on_start=False)))
    with job(tmp_path, save_checkpoint_on_start=False) as again:
        assert again.step == 1


def test_a_loop_that_stops_at_the_last_step_finishes_the_run(tmp_path):
    for count, status in ((5, "stopped"), (1, "finished")):
        with job(tmp_path) as running:
            assert len([*islice(running, count)]) == count
        assert status_of(tmp_path / "run")[0] == status
    assert saved_steps(tmp_path) == [0, 4, 5]


def test_a_mistake_names_its_key():
    with pytest.raises(InputError, match="Did you mean learning_rate"):
        maxtext.Job(learning_rat=0.1)


def test_none_leaves_a_template_unset(tmp_path):
    with mock.patch("maxtext.job.announce", side_effect=InterruptedError) as announce, pytest.raises(InterruptedError):
        job(tmp_path, chat_template=None, prompt=None)  # It ends before anything compiles.
    (config,) = announce.call_args.args
    assert (config.chat_template, config.prompt) == ("", "")
