"""Asks after runs, steers them, and hears their alerts."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest

import maxtext
from maxtext import control
from maxtext.errors import Diverged, InputError, RunError, Stopped, Unavailable
from maxtext.monitoring import alerts, heartbeat, monitor, requests
from maxtext.monitoring.heartbeat import Heartbeat
from maxtext.storage.lease import Lease
from maxtext.tools.control import status
from tests.utils.storage_faults import fail_saves
from tests.utils.test_helpers import TINY, maths, records, saved_steps, tiny_config, train
from tests.utils.webhook import SECRET, webhook

SMALL = {"base_num_decoder_layers": 1, "learning_rate_schedule_steps": 1000}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(heartbeat, "PERIOD_SECONDS", 0.02)
    monkeypatch.setattr(status, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "FIRST_PAUSE", 0.001)


def ask(folder, action, *options):
    """Runs the command for the run in a folder, and returns its report."""
    control.main([None, str(folder / "run"), action, f"report_file={folder}/report.json", *options])
    return json.loads((folder / "report.json").read_text())


def until(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@contextmanager
def monitored(config):
    """Publishes as a job does, without training."""
    with monitor.Monitor(config) as watching, watching.publishing(config, None):
        yield watching


def test_a_run_saves_and_stops_on_request_and_goes_on_with_the_same_bits(tmp_path, monkeypatch, capsys):
    def steer():
        try:
            until(lambda: saved_steps(tmp_path) and heartbeat.read(tmp_path / "run").loss)
            running, saved = ask(tmp_path, "status"), ask(tmp_path, "save")
            assert saved_steps(tmp_path) == [0, saved["checkpoint"]]
            os.kill(os.getpid(), signal.SIGUSR1)
            until(lambda: len(saved_steps(tmp_path)) == 3)
        finally:
            stopped = ask(tmp_path, "stop")
        return running, saved, stopped

    with webhook(monkeypatch) as server, ThreadPoolExecutor() as pool:
        steering = pool.submit(steer)
        with pytest.raises(Stopped, match="maxtext control asked") as end:
            train(tmp_path, **SMALL, steps=10**6, checkpoint_period=10**6)
        (running, saved, stopped), rows = steering.result(), records(tmp_path)
        last = rows[-1]["step"]
        assert end.value.exit_code == 0 and saved_steps(tmp_path)[-1] == last
        assert [found["status"] for found in (running, saved, stopped)] == ["running", "running", "stopped"]
        assert running["loss"] == rows[running["step"]]["learning/loss"]
        tokens_left = (10**6 - 1 - running["step"]) * 4 * 32
        assert running["seconds_left"] * running["tokens_per_second"] == pytest.approx(tokens_left)
        assert stopped["step"] == stopped["checkpoint"] == last
        assert json.loads((tmp_path / "run/last_status.json").read_text())["status"] == "stopped"
        with pytest.raises(InputError, match="Only a running job can save"):
            ask(tmp_path, "save")

        requests.send(tmp_path / "run", "stop", heartbeat.read(tmp_path / "run").job)  # Too late for that job.
        resumed = train(tmp_path, **SMALL, steps=last + 3, log_config=True)
    assert [(alert["event"], alert["step"]) for alert in server.alerts] == [("stopped", last), ("finished", last + 2)]
    assert ask(tmp_path, "status").items() >= {"status": "finished", "step": last + 2, "seconds_left": 0}.items()
    printed = capsys.readouterr()
    assert f"Saved step {last}, and stopped." in printed.out and SECRET not in printed.out + printed.err
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]

    monkeypatch.setenv("MAXTEXT_WEBHOOK_URL", "")
    assert maths(resumed) == maths(train(tmp_path / "whole", **SMALL, steps=last + 3))
    shutil.rmtree(tmp_path / "run/.control")  # As in a copy without hidden files.
    found = ask(tmp_path, "status")
    assert (found["status"], found["step"], found["loss"]) == ("finished", last + 2, resumed[-1]["learning/loss"])


def test_neither_a_store_nor_a_webhook_that_never_answers_holds_up_a_step(tmp_path, monkeypatch, capsys):
    polling = threading.Event()
    with webhook(monkeypatch, "stall", "stall") as server:
        monkeypatch.setattr(requests, "waiting", lambda run: polling.set() or (server.released.wait() and []))
        monkeypatch.setattr(monitor, "LAST_WRITE_SECONDS", 0.01)
        with maxtext.Job(**TINY | SMALL, base_output_directory=tmp_path, run_name="run") as job:
            job._run.outputs.alert("rewind", "back to step 0")
            assert polling.wait(200)
            until(lambda: len(server.answers) == 1)
            monkeypatch.setattr(alerts, "TIMEOUT_SECONDS", 0.05)
            assert [record["step"] for record in job] == [0, 1, 2, 3, 4, 5]
    assert (
        saved_steps(tmp_path) == [0, 5] and "last alert within 0.05 s (it gives no answer)" in capsys.readouterr().err
    )


def test_a_failed_save_is_reported_once_and_the_run_goes_on(tmp_path, monkeypatch):
    fail_saves(monkeypatch, errno.EIO, lambda step: step == 0)
    with webhook(monkeypatch) as server:
        train(tmp_path, **SMALL)
    assert server.events() == ["failed save", "finished"] and "Saving step 0" in server.alerts[0]["text"]


def test_a_job_takes_a_stop_at_its_next_step_and_reports_a_store_that_is_gone(tmp_path, monkeypatch):
    def check(lease):
        raise Unavailable("The store is gone.")

    with webhook(monkeypatch) as server:
        job = maxtext.Job(**TINY | SMALL, base_output_directory=tmp_path, run_name="run")
        assert [record["step"] for record in islice(job, 2)] == [0, 1]
        assert ask(tmp_path, "stop", "--no-wait")["status"] == "running"
        until(lambda: heartbeat.read(tmp_path / "run").requests)
        monkeypatch.setattr(Lease, "check", check)
        with pytest.raises(Unavailable):  # Not Stopped, as the step is not saved.
            next(iter(job))
    assert job.step == 2 and server.events() == ["failed save", "failed"]


@pytest.mark.parametrize(("error", "event"), [(Diverged("nan <!here>"), "divergence"), (KeyError("x"), "failed")])
def test_a_failure_shows_in_the_status_and_in_an_alert(error, event, tmp_path, monkeypatch):
    config = tiny_config(base_output_directory=tmp_path, run_name="run")
    with webhook(monkeypatch) as server, pytest.raises(type(error)), monitored(config):
        raise error
    found, (alert,) = ask(tmp_path, "status"), server.alerts
    assert (found["status"], alert["event"], alert["run_name"]) == ("failed", event, "run")
    assert str(error) in found["message"] == alert["message"] and "<" not in alert["text"]


def test_a_live_job_that_makes_no_progress_is_silent_unless_it_compiles(tmp_path):
    config = tiny_config(base_output_directory=tmp_path, run_name="run")

    def status_after(seconds):
        watching.watchdog.since = time.monotonic() - seconds
        now = time.time()
        until(lambda: (found := heartbeat.read(tmp_path / "run")) and found.time > now)
        return ask(tmp_path, "status")["status"]

    with monitored(config) as watching:
        watching.watchdog.progress(4)
        watching.record(3, timed(3, seconds=100))
        assert [status_after(500), status_after(1100)] == ["running", "silent"]
        with watching.watchdog.pause("compiling"):
            assert status_after(10**5) == "running"


def timed(step, seconds):
    """Returns the record of a step of 1,000 tokens on each of 8 devices."""
    speed = {"perf/step_time_seconds": seconds, "perf/per_device_tokens_per_sec": 1000 / seconds}
    tokens = {"perf/per_device_tokens": 1000, "perf/total_tokens": 8000 * (step + 1)}
    return {"step": step, "learning/loss": 2.5} | speed | tokens


@pytest.mark.parametrize("same_machine", [True, False])
def test_a_killed_job_is_silent_whatever_its_clock_said(same_machine, tmp_path, monkeypatch, capsys):
    run = tmp_path / "run"
    with heartbeat.holding_lock(run) as machine:
        last = {"status": "running", "activity": "training", "step": 7, "loss": 3, "steps": 1000, "time": 4e9}
        heartbeat.write(run, Heartbeat(**last, machine=machine if same_machine else "another"))
    (run / "last_status.json").write_text('{"status": "started", "devices": 8}')
    lines = [json.dumps(timed(step, seconds)) for step, seconds in ((7, 2), (8, 60), (9, 2))]
    (run / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 10, "lear']))
    monkeypatch.setattr(status, "SILENT_SECONDS", 0.05)
    assert ask(tmp_path, "status").items() >= {"status": "silent", "step": 9, "seconds_left": 990 * 2}.items()
    headline, *rest = capsys.readouterr().out.splitlines()
    assert ("its process is gone" if same_machine else "no sign of life") in headline
    assert rest[:4] == [
        "  step        9 (10 of 1,000 done)",
        "  loss        2.5000",
        "  speed       4,000 tokens/s, 2 s a step",
        "  time left   33.0 minutes",
    ]
    with pytest.raises(InputError, match="Its status is silent"):
        ask(tmp_path, "stop")


@pytest.mark.parametrize(("key", "value"), [("status", ["failed"]), ("message", 7), ("devices", "8"), ("devices", 0)])
def test_a_status_file_that_was_edited_wrongly_is_named(key, value, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "last_status.json").write_text(json.dumps({"status": "failed", key: value}))
    (run / "metrics.jsonl").write_text(json.dumps(timed(0, 2)) + "\n")
    with pytest.raises(InputError, match=rf"last_status\.json has an invalid {key}"):
        ask(tmp_path, "status")


def test_requests_that_cannot_be_met_are_errors(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No run has started"):
        ask(tmp_path, "stop")
    assert not any(tmp_path.iterdir())
    config = tiny_config(base_output_directory=tmp_path, run_name="run", enable_checkpointing=False)
    with ThreadPoolExecutor() as pool:
        with pytest.raises(RunError), monitored(config) as watching:
            until(lambda: heartbeat.read(tmp_path / "run"))
            with pytest.raises(InputError, match="enable_checkpointing=false"):
                ask(tmp_path, "save")
            stopping = pool.submit(ask, tmp_path, "stop")
            until(lambda: watching.stop_requested)
            raise RunError("The disk is full.")
        with pytest.raises(RunError, match=r"did not stop\. Its status is failed: The disk is full"):
            stopping.result()


@pytest.mark.parametrize(
    ("answers", "taken"), [((503, 429), ["a", "b"]), ((404,), ["b"]), ((302,), ["b"]), ((500,) * 5, ["b"])]
)
def test_an_alert_is_tried_again_while_that_may_help(answers, taken, tmp_path, monkeypatch, capsys):
    with webhook(monkeypatch, *answers) as server:
        (tmp_path / "hook").write_text(f"\ufeff{server.url}\r\n", encoding="utf-8")
        monkeypatch.setenv("MAXTEXT_WEBHOOK_URL_FILE", str(tmp_path / "hook"))
        monkeypatch.delenv("MAXTEXT_WEBHOOK_URL")
        sender = alerts.Alerts()
        sender.check_address(resumed=False)
        sender.send("run", 1, "a", "first")
        sender.send("run", 2, "b", f"a plug-in printed {server.url}")
        sender.close()
    printed = capsys.readouterr().err
    assert server.events() == taken and (f"status {answers[0]}" in printed) == ("a" not in taken)
    assert SECRET not in printed + json.dumps(server.alerts)


def test_the_end_of_a_run_says_why_its_alert_is_still_waiting(monkeypatch, capsys):
    monkeypatch.setattr(alerts, "FIRST_PAUSE", 10**4)
    with webhook(monkeypatch, 503):
        sender = alerts.Alerts()
        sender.send("run", 1, "finished", "done")
        until(lambda: sender._trouble != alerts.NO_ANSWER)
        monkeypatch.setattr(alerts, "TIMEOUT_SECONDS", 0)
        sender.close()
    assert "(it answered with the status 503)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["MAXTEXT_WEBHOOK_URL", "MAXTEXT_WEBHOOK_URL_FILE"])
def test_a_bad_address_is_refused_unseen_but_ends_no_run_that_has_begun(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(name, f"no-scheme/{SECRET}")
    with pytest.raises(InputError, match=f"{name} must") as refusal:
        train(tmp_path, **SMALL)
    assert not (tmp_path / "run").exists()
    sender = alerts.Alerts()
    sender.check_address(resumed=True)
    sender.close()
    printed = capsys.readouterr().err
    assert "The run goes on" in printed and SECRET not in printed + str(refusal.value)
