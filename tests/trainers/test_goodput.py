"""Tests the account of a run's time on a clock that only the test moves, and the search for a slow host."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from maxtext import control
from maxtext.checkpoint.store import Store
from maxtext.evaluation.evaluator import Evaluator
from maxtext.monitoring import goodput, heartbeat
from maxtext.monitoring.monitor import Monitor
from maxtext.monitoring.stragglers import Stragglers
from maxtext.trainers.pre_train import loop, start_up, step_log
from maxtext.trainers.pre_train.batch_reader import BatchReader
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.stepper import Stepper
from tests.utils.test_helpers import column, tiny_config, train


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, time=lambda: 1e9 + clock.now)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in (goodput, loop, step_log):
        monkeypatch.setattr(module, "time", clock)
    return clock


def used(account):
    return {use: seconds for use, seconds in account["seconds"].items() if seconds}


def status(folder):
    control.main([None, str(folder / "run"), "status", f"report_file={folder}/report.json"])
    return json.loads((folder / "report.json").read_text())


def test_every_second_of_a_run_that_crashes_and_resumes_has_its_use(tmp_path, clock, monkeypatch, capsys):
    def taking(seconds, owner, name, first=lambda *arguments: None):
        function = getattr(owner, name)

        def slow(*arguments, **options):
            first(*arguments)
            clock.now += seconds
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    def before_reading(reader, step):
        reader._outputs.log.flush()  # The devices are idle, and the log has read the clock.
        if step in crashes:
            raise KeyError(crashes.pop())

    crashes = [5]
    taking(7, start_up, "restore")
    taking(100, SharedSteps, "compiled")
    taking(1, BatchReader, "next", before_reading)
    taking(10, Stepper, "step")
    taking(3, Store, "save")
    taking(20, Evaluator, "evaluate_due")
    settings = {"base_num_decoder_layers": 1, "checkpoint_period": 99, "eval_interval": 4, "eval_steps": 1}
    with pytest.raises(KeyError):
        train(tmp_path, **settings)
    assert "goodput" not in capsys.readouterr().err
    clock.now += 500
    rows = train(tmp_path, **settings)

    # The first job saves step 0 and reaches step 4. The second repeats four steps, and saves step 5.
    # Evaluations follow the steps 0, 4, 4 and 5.
    wanted = {"training": 60, "compiling": 200, "waiting for data": 6, "saving": 6, "evaluating": 80}
    wanted |= {"steps done twice": 44, "starting": 14, "down": 500}
    account = status(tmp_path)["account"]
    assert used(account) == wanted and sum(wanted.values()) == clock.now
    assert account["goodput"] == 60 / clock.now and column(rows, "perf/data_wait_seconds") == [1] * 6
    assert (rows[0]["perf/goodput"], rows[5]["perf/goodput"]) == (10 / 118, 60 / (clock.now - 23))
    printed = capsys.readouterr()
    for text in (printed.err, printed.out):
        assert f"{60 / clock.now:.1%} of {clock.now / 60:.1f} minutes" in text and "steps done twice" in text


@contextmanager
def job(folder, **settings):
    """Publishes as a job does, without training."""
    config = tiny_config(base_output_directory=folder, run_name="run", steps=3, **settings)
    with Monitor(config) as monitor, monitor.publishing(config, None):
        yield monitor


def take_step(monitor, clock, step):
    """Takes a step of 10 s, and returns its record."""
    monitor.timer.switch(goodput.OTHER)
    clock.now += 10
    record = {"step": step, "time": clock.time(), "perf/step_time_seconds": 10, "perf/data_wait_seconds": 0}
    record |= {"perf/per_device_tokens": 10, "perf/per_device_tokens_per_sec": 1, "perf/total_tokens": 10 * step + 10}
    monitor.record(step, record)
    return record | {"perf/goodput": monitor.timer.add_step(step, record)}


def test_the_metrics_complete_the_account_of_a_killed_job(tmp_path, clock):
    run = tmp_path / "run"
    with job(tmp_path) as killed:
        rows = [take_step(killed, clock, 0)]
        last_heard = killed.timer.account()
        rows += [take_step(killed, clock, step) for step in (1, 2)]
    heartbeat.write(run, heartbeat.read(run).model_copy(update={"status": "running", "account": last_heard}))
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "ti')
    assert used(status(tmp_path)["account"]) == {"training": 30}
    clock.now += 50
    with job(tmp_path) as resumed:
        assert [take_step(resumed, clock, step)["perf/goodput"] for step in (2, 3)] == [30 / 90, 40 / 100]
    assert used(status(tmp_path)["account"]) == {"training": 40, "steps done twice": 10, "down": 50}


@pytest.mark.parametrize(
    ("steps", "settings", "between", "wanted"),
    [
        (2, {}, 50, {"training": 20, "down": 650}),
        (3, {}, 50, {"training": 30}),
        (2, {}, -5000, {"training": 20}),
        (2, {"enable_checkpointing": False}, 50, {}),
    ],
    ids=["after a hang", "after the end", "with a clock that is behind", "without checkpoints"],
)
def test_what_counts_as_down(steps, settings, between, wanted, tmp_path, clock):
    with job(tmp_path, **settings) as first:
        for step in range(steps):
            take_step(first, clock, step)
        clock.now += 600
    clock.now += between
    with job(tmp_path, **settings):
        pass
    assert used(status(tmp_path)["account"]) == wanted


def slowest(waits_at, steps=60):
    """Returns the slow host of four, in steps of 1 s."""
    stragglers = Stragglers(["a", "b", "c", "d"])
    for step in range(steps):
        stragglers.add(waits_at(step), 1.0)
    return stragglers.slowest()


def test_only_a_host_that_keeps_lagging_behind_the_others_is_named():
    assert slowest(lambda step: [0.125, 0.125, 0.5, 0.25]) == ("c", 0.375)
    assert slowest(lambda step: [0, 2.5 * (step % 10 == 3), 0, 0]) == ("b", 0.25)  # It stalls in bursts.
    assert not slowest(lambda step: [0, 0, 0.5, 0], steps=59)
    assert not slowest(lambda step: [0, 0, 0.5 * (step < 60), 0], steps=80)  # It has recovered.
    assert not slowest(lambda step: [0, 90.0 * (step == 30), 0, 0])
    assert not slowest(lambda step: [0.5, 0.5, 0.52, 0.5])  # The storage is slow for all.
    assert not slowest(lambda step: [0.5 * (step // 20 == host) for host in range(4)])
