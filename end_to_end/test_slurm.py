"""Runs launch --slurm against a real Slurm of one node, which the test starts on loopback.

As root, with Debian's slurmctld, slurmd, slurm-client and munge: python -m end_to_end.test_slurm
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time

import pytest

from tests.utils import offline
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import command, maths, records, run_arguments, saved_steps, text_settings

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2 PreemptMode=OFF
"""
SET_ADDRESS = 0x8916  # SIOCSIFADDR of netdevice(7).
pytestmark = [
    pytest.mark.exclusive,
    pytest.mark.needs_loopback,
    pytest.mark.needs_program("slurmd"),
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root"),
]


def run(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def until(condition, seconds=150):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, run("squeue") + run("sh", "-c", "tail -n 12 *.out *.log")
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=tmp_path))
    (tmp_path / "key").write_bytes(os.urandom(64))
    (tmp_path / "spool").mkdir()
    with socket.socket() as handle:  # Slurm resolves no address unless the machine has one besides 127.0.0.1.
        fcntl.ioctl(handle, SET_ADDRESS, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, bytes([127, 0, 0, 2])))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.chdir(tmp_path)
    files = [f"--{name}={tmp_path}/{file}" for name, file in (("socket", "munge.socket"), ("key-file", "key"))]
    files += [f"--{name}-file={tmp_path}/munge.{name}" for name in ("pid", "seed")]
    daemons = []
    try:
        for words in (["munged", "--foreground", "--force", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
            with open(f"{words[0]}.log", "w") as log:
                daemons.append(subprocess.Popen(words, stdout=log, stderr=log))
            until((tmp_path / "munge.socket").exists, 20)
        until(lambda: "idle" in run("sinfo"), 60)
        yield
    finally:
        run("scancel", "--me", "--signal=KILL", "--full")
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()


def test_two_tasks_survive_a_preemption_and_the_time_limit_exactly(tmp_path, slurm):
    settings = text_settings(tmp_path, 600) | {"num_epoch": 9999, "steps": 10**7, "hardware": "cpu"}
    settings |= {"per_device_batch_size": 2, "base_num_decoder_layers": 1, "learning_rate_schedule_steps": 10**5}
    options = (
        "--slurm --tasks-per-node 2 --time 30:00 --termination-grace-period-seconds 120 --env JAX_NUM_CPU_DEVICES=1"
    )
    options += " --setup pwd>>starts"
    launched = command("maxtext.launch", *run_arguments(tmp_path, **settings), *options.split())
    assert launched.returncode == 0, launched.stderr
    job, output = launched.stdout.split()[-1], tmp_path / "slurm-1.out"
    assert "already" in command("maxtext.launch", *run_arguments(tmp_path, **settings), *options.split()).stderr

    def interrupt(start, *words, then="PENDING"):
        """Runs a command once the job trains for the `start`th time, and lifts Slurm's two-minute hold after it."""
        until(lambda: output.exists() and "completed step" in "".join(output.read_text().split("note: run ")[start:]))
        run(*words)
        until(lambda: output.read_text().count("stopped: ") >= 2 * start)
        until(lambda: run("squeue", "--noheader", "--jobs", job, "--format", "%T") == then)
        assert saved_steps(tmp_path)[-1] == records(tmp_path)[-1]["step"]
        time.sleep(5)  # Any sooner, and the node would take the new start for the one that it has just ended.
        run("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=30:00")

    interrupt(1, "sbatch", "--partition=urgent", "--ntasks=2", "--wrap=sleep 1")
    interrupt(2, "scontrol", "update", f"JobId={job}", "TimeLimit=2:00")  # So the warning is due now.
    interrupt(3, "scancel", job, then="")
    assert "JobState=CANCELLED" in run("scontrol", "show", "job", job)
    assert (tmp_path / "starts").read_text().split() == [str(tmp_path)] * 3
    settings["steps"] = records(tmp_path)[-1]["step"] + 1
    with Hosts(2, run_arguments(tmp_path / "whole", **settings), tmp_path / "logs") as whole:
        assert whole.codes() == [0, 0], whole.outputs()
    assert maths(records(tmp_path)) == maths(records(tmp_path / "whole"))


@pytest.mark.on_request("it starts a job twice more, for a minute")
def test_sigusr1_saves_the_warning_requeues_and_a_stop_is_final(tmp_path, slurm):
    settings = text_settings(tmp_path, 600) | {"num_epoch": 9999, "steps": 10**7, "hardware": "cpu"}
    settings |= {"base_num_decoder_layers": 1, "checkpoint_period": 10**7, "grain_worker_count": 1}
    options = "--slurm --time 30:00 --termination-grace-period-seconds 120 --env JAX_NUM_CPU_DEVICES=1"
    launched = command("maxtext.launch", *run_arguments(tmp_path, **settings), *options.split())
    assert launched.returncode == 0, launched.stderr
    job, output = launched.stdout.split()[-1], tmp_path / "slurm-1.out"

    until(lambda: saved_steps(tmp_path))
    for saves, whom in enumerate([(), ("--batch",), ("--full",)], 1):  # The tasks, the script, or all.
        run("scancel", "--signal=USR1", *whom, job)
        until(lambda saves=saves: len(saved_steps(tmp_path)) > saves)
    run("scontrol", "update", f"JobId={job}", "TimeLimit=2:00")  # So the warning is due now.
    until(lambda: run("squeue", "--noheader", "--jobs", job, "--format", "%T") == "PENDING")
    time.sleep(5)
    run("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=30:00")

    until(lambda: "completed step" in "".join(output.read_text().split("note: run ")[2:]))
    stopped = command("maxtext.control", tmp_path / "run", "stop")
    assert f"Saved step {records(tmp_path)[-1]['step']}, and stopped." in stopped.stdout, stopped.stderr
    until(lambda: "JobState=COMPLETED" in run("scontrol", "show", "job", job))
    assert "Restarts=1 " in run("scontrol", "show", "job", job)


if __name__ == "__main__":
    if (code := offline.run("pytest", __file__, *sys.argv[1:])) is None:
        print("warning: Slurm was not tried, as this machine does not allow `unshare --net`.", file=sys.stderr)
    sys.exit(code)
