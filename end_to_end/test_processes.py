"""Stops, kills and resumes real trainer processes, alone and as the hosts of one job."""

import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from maxtext.errors import DataRanOut
from maxtext.trainers.pre_train import overlap
from tests.utils.hosts import Hosts
from tests.utils.sources import TEXT, lettered, mixture
from tests.utils.test_helpers import (
    TINY,
    column,
    command,
    maths,
    records,
    run_arguments,
    saved_steps,
    text_settings,
    train,
)
from tests.utils.webhook import SECRET, webhook


@pytest.mark.cpu_only
def test_sigterm_saves_and_the_run_survives_kill_9_too(tmp_path):
    settings = text_settings(tmp_path) | {"num_epoch": 10**6, "learning_rate_schedule_steps": 9999, "steps": 10**6}

    def stop(number, after_steps, **more):
        words = run_arguments(tmp_path / "broken", **settings | more)
        with subprocess.Popen([sys.executable, "-m", "maxtext.train", *words], stderr=subprocess.PIPE) as process:
            for line in process.stderr:
                if b"completed step:" in line:
                    after_steps -= 1
                if not after_steps:
                    break
            process.send_signal(number)
            assert b"Traceback" not in process.stderr.read()
        return process.returncode, records(tmp_path / "broken")[-1]["step"]

    code, last = stop(signal.SIGTERM, 5)
    assert (code, saved_steps(tmp_path / "broken")) == (143, [0, last])
    code, last = stop(signal.SIGKILL, 8, checkpoint_period=3)
    assert code == -signal.SIGKILL
    settings["steps"] = last + 3
    assert maths(train(tmp_path / "broken", **settings)) == maths(train(tmp_path / "whole", **settings))


@pytest.mark.cpu_only
def test_four_hosts_stop_together_and_two_go_on_with_the_losses_of_one(tmp_path, four_devices):
    """The job has two DiLoCo replicas, whose experts are sharded first by FSDP and then by expert parallelism."""
    settings = text_settings(tmp_path, 600) | {"document_streams": 4, "learning_rate_schedule_steps": 99}
    settings |= {"decoder_block": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "base_num_decoder_layers": 1}
    settings |= {"enable_diloco": True, "dcn_diloco_parallelism": 2, "diloco_sync_period": 3, "learning_rate": 1e-3}
    settings |= {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "num_epoch": 999, "steps": 9999}
    settings |= {"eval_interval": 5, "eval_steps": 1, "grain_eval_files": settings["grain_train_files"]}
    settings |= {"train_on_eval_files": True, "eval_global_batch_size": 8}
    (tmp_path / "quiz").write_text('{"context": "the cat", "choices": ["sat", "mat on"], "answer": 0}\n' * 9)
    settings |= {"eval_tasks": f"quiz={tmp_path}/quiz", "eval_sets": f"web={settings['grain_train_files']}"}
    with Hosts(4, run_arguments(tmp_path, **settings), tmp_path / "four") as four:
        four.wait_for("completed step: 1,")
        four.processes[2].terminate()
        assert four.codes() == [143] * 4, four.outputs()
    assert "completed step" not in four.output(1) and "Traceback" not in four.outputs()
    last = records(tmp_path)[-1]["step"]
    assert saved_steps(tmp_path) == [0, last]

    settings["steps"] = last + 7
    words = run_arguments(tmp_path, **settings, ici_expert_parallelism=2)
    with Hosts(2, words, tmp_path / "two", devices=2) as two:
        alone = four_devices(train, tmp_path / "alone", **settings)
        assert two.codes() == [0, 0], two.outputs()
    assert column(records(tmp_path), "step") == list(range(last + 7))
    scores = "eval/avg_loss", "eval/web/bits_per_byte", "eval/quiz/answer_bits_per_byte"
    for name in ("learning/loss", "learning/total_weights", *scores):
        ours, wanted = ([row[name] for row in rows if name in row] for rows in (records(tmp_path), alone))
        np.testing.assert_allclose(ours, wanted, rtol=1e-5)


@pytest.mark.cpu_only
def test_two_hosts_read_a_mixture_through_its_phases_to_its_end_as_one_does(tmp_path, four_devices):
    """Each host reads two of the four streams, until one of those runs out."""
    random = np.random.default_rng(0)
    web, code = (lettered(tmp_path, x, random.integers(1, most, 80)) for x, most in (("w", 90), ("c", 20)))
    settings = TEXT | mixture(
        tmp_path, web={"path": web, "weight": 3}, code={"path": code, "weight": 1, "num_epoch": 9}
    )
    settings |= {"mixture_unit": "tokens", "mixture_phases": "[{step: 4, weights: {web: 1, code: 1}}]", "steps": 99}
    settings |= {"document_streams": 4, "per_device_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"base_num_decoder_layers": 1, "max_target_length": 32, "log_period": 5}
    with Hosts(2, run_arguments(tmp_path, **settings), tmp_path / "two", devices=2) as two:
        with pytest.raises(DataRanOut):
            four_devices(train, tmp_path / "alone", **settings)
        assert two.codes() == [1, 1], two.outputs()
    assert "every host now reads them all" in two.output() and "Traceback" not in two.outputs()
    ours, alone = records(tmp_path), records(tmp_path / "alone")
    assert 20 < len(ours) < 99 and ours[-1]["data/web/epochs"] > 0.9
    for name in ("learning/loss", "learning/total_weights", "data/web/tokens", "data/code/tokens", "data/code/epochs"):
        np.testing.assert_allclose(column(ours, name), column(alone, name), rtol=1e-5)
    for name in ("data/web/loss", "data/code/loss"):  # A step has them only if it has some of that source.
        found, wanted = ([row.get(name, 0) for row in rows] for rows in (ours, alone))
        assert any(wanted) and found == pytest.approx(wanted, rel=1e-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_host_whose_peer_dies_or_hangs_exits_42(victim, number, tmp_path, monkeypatch):
    (np.arange(9999, dtype="<u2") % 200).tofile(tmp_path / "ids")
    settings = {"dataset_type": "olmo_grain", "olmo_train_files": tmp_path / "ids", "num_epoch": 9999, "steps": 10**6}
    settings |= {"hung_step_timeout": 5 if victim else 0, "enable_checkpointing": False, "base_num_decoder_layers": 1}
    with webhook(monkeypatch) as server, Hosts(2, run_arguments(tmp_path, **settings), tmp_path) as job:
        job.wait_for("completed step: 2,")
        job.processes[victim].send_signal(number)
        assert job.processes[1 - victim].wait(60) == 42, job.outputs()
    assert ('loop.py", line' if victim else "lost a peer") in job.output(1 - victim)
    assert server.events() == ["hang" if victim else "lost host"] and SECRET not in job.output(1 - victim)
    # Only the first host writes the heartbeat, so nothing records its own death.
    assert control(tmp_path, "status").startswith("failed: step" if victim else "silent: its process is gone")


def control(folder, action):
    result = command("maxtext", "control", folder / "run", action)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.cpu_only
def test_two_hosts_save_and_stop_on_request_after_the_same_step(tmp_path, monkeypatch):
    settings = {"steps": 10**6, "checkpoint_period": 10**6, "learning_rate_schedule_steps": 10**4}
    settings |= {"base_num_decoder_layers": 1, "save_checkpoint_on_start": False}
    with webhook(monkeypatch) as server, Hosts(2, run_arguments(tmp_path, **settings), tmp_path / "logs") as two:
        two.wait_for("completed step: 2,")
        two.processes[1].send_signal(signal.SIGUSR1)  # Not the host that reads the requests.
        two.wait_for("on request")
        saved, stopped = control(tmp_path, "save"), control(tmp_path, "stop")
        assert two.codes() == [0, 0] and "Traceback" not in two.outputs(), two.outputs()
    signalled, requested, last = saved_steps(tmp_path)
    assert saved.startswith(f"Saved step {requested}.\nrunning") and stopped.startswith(f"Saved step {last}, and stop")
    assert [(alert["event"], alert["step"]) for alert in server.alerts] == [("stopped", last)]
    # Each host wrote its half of the weights. Halves of different steps would not give the next step's loss.
    for step in (signalled, requested):
        start = {"load_full_state_path": tmp_path / f"run/checkpoints/{step}", "per_device_batch_size": 8}
        (row,) = train(tmp_path / str(step), **settings | start | {"steps": step + 2})
        assert row["learning/loss"] == pytest.approx(records(tmp_path)[step + 1]["learning/loss"], rel=1e-5)


def test_a_job_that_is_left_open_warns_and_its_run_can_go_on(tmp_path):
    settings = TINY | {"base_output_directory": str(tmp_path), "run_name": "run", "cpu_cores": 2}
    script = f"import maxtext; job = maxtext.Job(**{settings}); steps = iter(job); next(steps); job.save(); next(steps)"
    script += "; assert job.logits([1, 2]).shape == (2, 264)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "micro-batches on 2 cores" in result.stderr and "was not closed" in result.stderr
    assert column(train(tmp_path), "step") == [1, 2, 3, 4, 5]


COUNTING = """
import sys
from maxtext.checkpoint.arrays import Arrays
from maxtext.runtime import peers
from maxtext.trainers.pre_train.train import main

counts, gather, read = [0, 0], peers.gather, Arrays.read
peers.gather = lambda *inputs: counts.__setitem__(0, counts[0] + 1) or gather(*inputs)
Arrays.read = lambda self, *parts: counts.__setitem__(1, counts[1] + sum(x.size for x in parts)) or read(self, *parts)
main(sys.argv)
print("counted", *counts)
"""


@pytest.mark.cpu_only
def test_one_replica_reads_a_checkpoint_and_hosts_do_not_meet_at_every_step(tmp_path, four_devices):
    settings = {"dcn_data_parallelism": 2, "gradient_accumulation_steps": 2, "per_device_batch_size": 1}
    settings |= {"learning_rate_schedule_steps": 300, "base_num_decoder_layers": 1, "skip_step_on_spikes": True}
    four_devices(train, tmp_path, **settings, steps=2)
    with Hosts(2, run_arguments(tmp_path, **settings, steps=300), tmp_path, 2, program=("-c", COUNTING)) as two:
        alone = four_devices(train, tmp_path / "alone", **settings, steps=5)
        assert two.codes() == [0, 0], two.outputs()
    np.testing.assert_allclose(column(records(tmp_path)[:5], "learning/loss"), column(alone, "learning/loss"), 1e-5)
    (meetings, first), (_, second) = (map(int, two.output(n).partition("counted")[2].split()[:2]) for n in (0, 1))
    assert meetings < 100 and first > 10**4 and second == 0


def without_overlap(folder, **settings):
    with mock.patch.object(overlap, "_overlaps", lambda config: False):
        return train(folder, **settings)


def test_a_merge_beside_the_next_step_changes_nothing(tmp_path, four_devices):
    settings = {"enable_diloco": True, "dcn_diloco_parallelism": 2, "per_device_batch_size": 1}
    settings |= {"enable_streaming_diloco": True, "num_diloco_fragments": 2, "diloco_sync_period": 4}
    settings |= {"num_communication_overlapping_steps": 1, "communication_overlapping_alpha": 0.5, "steps": 10}
    settings |= {"base_num_decoder_layers": 1, "eval_interval": 5, "eval_steps": 1, "enable_checkpointing": False}
    ours, plain = (four_devices(run, tmp_path / run.__name__, **settings) for run in (train, without_overlap))
    assert maths(ours) == maths(plain)
