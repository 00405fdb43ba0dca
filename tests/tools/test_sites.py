"""What a job is given on GKE's GPU nodes and under Slurm. The commands run here, with stand-ins for the tools."""

import json
import os
import subprocess
import sys

import pytest

from maxtext import launch, plan
from maxtext.errors import InputError, RunError
from tests.tools.test_launch import JOB, TOKEN, WHERE


def submitted(capsys, *words):
    """Returns the pod's variables and command, and launch's notes."""
    launch.main([None, *JOB, *words, *WHERE, "--dry-run"])
    out, said = capsys.readouterr()
    pairs = list(zip(json.loads(out)[3::2], json.loads(out)[4::2], strict=True))
    variables = [value.split("=", 1) for name, value in pairs if name == "--env"]
    assert len(dict(variables)) == len(variables)
    return dict(variables), dict(pairs), said


# Google's figures, in Gbit/s of a node's cards for GPU traffic, and its GPUs.
@pytest.mark.parametrize(
    ("words", "device_type", "gigabits", "gpus"),
    [
        ("compile_topology=h100-16", "h100-80gb-8", 4 * 200, 8),
        ("compile_topology=a3 --device-type h100-mega-80gb-8 --num-nodes 2", "h100-mega-80gb-8", 8 * 200, 8),
        ("compile_topology=a3-megagpu-8g --num-nodes 2", "h100-mega-80gb-8", 8 * 200, 8),
        ("compile_topology=a100-40gb-16", "a100-40gb-8", 100, 8),
        ("compile_topology=h200-16", "h200-141gb-8", 3200, 8),
        ("--device-type gb200-4 --num-nodes 2", "gb200-4", 1600, 4),
    ],
)
def test_gkes_nodes_are_priced_at_their_own_network(words, device_type, gigabits, gpus, capsys):
    _, options, said = submitted(capsys, *words.split())
    assert options["--device-type"] == device_type and f"at {gigabits / 8 / gpus:g} GB/s a GPU" in said


def test_plan_takes_a_machine_type_and_a_slower_network_costs_time(tmp_path, capsys):
    seconds = []
    for name in ("h100-8", "a3-megagpu-8g", "a3"):
        plan.main(
            [None, *JOB, f"compile_topology={name}", "compile_topology_num_slices=8", f"report_file={tmp_path}/p.json"]
        )
        seconds.append(json.loads((tmp_path / "p.json").read_text())["step_time_s"])
    assert seconds[0] < seconds[1] < seconds[2] and "12.5 GB/s a GPU" in capsys.readouterr().out
    with pytest.raises(InputError, match="Keep one"):
        submitted(capsys, "compile_topology=a3-megagpu-8g", "--device-type", "h100-80gb-8")


def test_a3_high_gets_tcpx_and_a_temporary_folder_and_the_users_variables_win(capsys):
    variables, _, _ = submitted(capsys, "compile_topology=h100-16", "--env", "NCCL_BUFFSIZE=1")
    assert variables["NCCL_GPUDIRECTTCPX_SOCKET_IFNAME"] == "eth1,eth2,eth3,eth4" and variables["NCCL_BUFFSIZE"] == "1"
    assert (variables["TMPDIR"], variables["NCCL_NET"]) == ("/var/tmp", "GPUDirectTCPX_v7")
    assert "NCCL_NET" not in submitted(capsys, "compile_topology=h100-8")[0]
    assert submitted(capsys, "compile_topology=v6e-256")[0] == {}


@pytest.mark.parametrize(
    ("device_type", "script"),
    [("h100-mega-80gb-8", "nvidia/lib64/nccl-env-profile.sh"), ("b200-8", "gib/scripts/set_nccl_env.sh")],
)
def test_a_pod_loads_its_nodes_settings_or_restarts(device_type, script, tmp_path, capsys):
    def started(nodes):
        words = ["--device-type", device_type, "--num-nodes", nodes, "--env", "NCCL_B=a b;c"]
        variables, options, _ = submitted(capsys, *words)
        prelude = options["--command"].partition("exec ")[0].replace("/usr/local", str(tmp_path))
        line = prelude + 'echo "$NCCL_A,$NCCL_B"'
        result = subprocess.run(["/bin/bash", "-c", line], env=variables, capture_output=True, text=True)
        return result.returncode, result.stdout.strip()

    assert started("2") == (42, "") and started("1") == (0, ",a b;c")
    (tmp_path / script).parent.mkdir(parents=True)
    (tmp_path / script).write_text("export NCCL_A=node NCCL_B=node\n")
    assert started("2") == (0, "node,a b;c")


def test_a_pod_gets_the_path_of_a_wandb_key_and_never_the_key(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "k" * 40)
    job = ["compile_topology=v6e-256", "enable_wandb=true"]
    for more in ([], ["--env", f"WANDB_API_KEY={key}"]):
        with pytest.raises(InputError, match="--env WANDB_API_KEY_FILE=") as refusal:
            submitted(capsys, *job, *more)
        assert key not in str(refusal.value)
    with pytest.raises(InputError, match="holds a token"):
        submitted(capsys, *job, "--env", f"WANDB_API_KEY_FILE={key}")
    found = submitted(capsys, *job, "--env", "WANDB_API_KEY_FILE=/mnt/key")
    assert found[0] == {"WANDB_API_KEY_FILE": "/mnt/key"} and key not in str(found)


def test_a_job_that_misses_only_the_margin_is_told_so(tmp_path, capsys):
    job = [*JOB[:1], "compile_topology=h100-8", "max_target_length=8192", "remat_policy=full", JOB[2]]
    for batch_size in range(6, 20):
        try:
            plan.main([None, *job, f"per_device_batch_size={batch_size}", f"report_file={tmp_path}/p.json"])
        except RunError as error:
            said = str(error)
            break
    facts = json.loads((tmp_path / "p.json").read_text())
    peak, with_margin = facts["peak_bytes_per_device"] / 2**30, facts["peak_bytes_with_margin"] / 2**30
    assert peak < 0.9 * 79.6 < with_margin
    with pytest.raises(RunError) as refusal:
        launch.main([None, *job, f"per_device_batch_size={batch_size}", *WHERE, "--dry-run"])
    for message in (said, str(refusal.value)):
        assert all(f"{size:.2f} GiB" in message for size in (peak, with_margin, 0.9 * 79.6))


def script(capsys, *words):
    launch.main([None, *JOB[:2], "compile_topology=h100-16", "run_name=run", "--slurm", "--dry-run", *words])
    return capsys.readouterr()


def run_script(text):
    """Returns the exit code, and what srun got: $SITE, then its words."""
    srun = """srun() { printf '%s\\n' "$SITE" "$@"; }\n"""
    result = subprocess.run(["/bin/bash", "-c", srun + text], env={"PATH": os.defpath}, capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines()


def test_whole_nodes_come_with_all_their_memory(capsys):
    assert "\n#SBATCH --mem=0\n" in script(capsys).out
    assert "--mem" not in script(capsys, "--", "--mem-per-gpu=200G").out  # Slurm refuses the two together.
    assert "--mem=0" in script(capsys, "--", "--mem-bind=local").out


def test_set_up_lines_run_in_order_and_a_failure_ends_the_job(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.sh").write_text("export SITE=one\n")
    text = script(capsys, "--setup", ". ./site.sh  # It's ours", "--setup", 'SITE="$SITE two"').out
    code, words = run_script(text)
    assert code == 0 and words[:3] == ["one two", "--cpu-bind=none", sys.executable]
    (tmp_path / "site.sh").unlink()
    assert run_script(text) == (1, [])


@pytest.mark.parametrize("image", ["registry.test#my/image:1", "/images/my.sif"])
def test_a_container_has_the_jobs_folders_and_variables(image, tmp_path, capsys, monkeypatch):
    (here := tmp_path / "my folder").mkdir()
    monkeypatch.chdir(here)
    words = [f"base_output_directory={tmp_path}/runs", "--container-image", image, "--container-mounts", "/a,/b:/c:ro"]
    text, said = script(capsys, *words, "--env", "A=b c", "load_parameters_path=/c/weights", "metrics_file=/d/m.jsonl")
    mounts = f"{here}:{here},{tmp_path}/runs:{tmp_path}/runs,/a:/a,/b:/c:ro"
    wanted = [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={here}"]
    wanted += ["--container-env=A"]
    if image.endswith(".sif"):
        wanted = ["apptainer", "exec", "--nv", "--bind", mounts, "--pwd", str(here), image, "env", "A=b c"]
    code, words = run_script(text)
    assert code == 0 and words[2 : words.index("-m")] == [*wanted, "python3"] and (tmp_path / "runs").is_dir()
    assert said.count("no mount has") == 1 and "no mount has /d/m.jsonl" in said
    with pytest.raises(InputError, match="holds no checkpoint"):
        script(capsys, "--container-image", image, "load_parameters_path=weights")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--setup", f"export X={TOKEN}"], "holds a token"),
        (["--setup", "export WANDB_API_KEY='hunter2'"], "Read it from a file"),
        (["--container-mounts", "/a"], "needs --container-image"),
        (["--container-image", "a b"], "--container-image takes"),
        (["--container-image", "a", "--container-mounts", "data"], "absolute paths"),
    ],
    ids=range(5),
)
def test_bad_set_ups_and_containers(words, message, capsys):
    with pytest.raises(InputError, match=message):
        script(capsys, *words)
    assert "$(<key)" in script(capsys, "--setup", "export WANDB_API_KEY=$(<key)").out


def test_slurm_refuses_what_this_environment_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr("maxtext.tools.launch.slurm.submit", lambda *_: pytest.fail("submitted"))
    with pytest.raises(InputError, match="wandb login"):
        launch.main(
            [
                None,
                *JOB[:2],
                "compile_topology=h100-8",
                "enable_wandb=true",
                f"base_output_directory={tmp_path}",
                "--slurm",
            ]
        )
