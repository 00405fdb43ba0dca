import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from maxtext import launch
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError, RunError
from maxtext.tools.launch import environment, mistakes
from maxtext.tools.launch.workload import name_of
from tests.utils.test_helpers import text_settings

ROOT = Path(__file__).parents[2]
JOB = ["model_name=llama3.1-8b", "per_device_batch_size=1", "base_output_directory=gs://bucket/runs"]
WHERE = ["--cluster", "mine", "--docker-image", "registry.test/image:1"]
AWKWARD = 'it\'s "$(HOME)" $$ \\. `x`\n é'
TOKEN = "hf_" + "a" * 34


def arguments(capsys, *words):
    launch.main([None, *words, *WHERE, "--dry-run"])
    found = json.loads(capsys.readouterr().out)
    assert found[:3] == ["xpk", "workload", "create"]
    return dict(zip(found[3::2], found[4::2], strict=True))


def in_the_pod(options):
    assert not re.search(r"""["'\\$`\n]""", options["--command"])
    start, _, rest = options["--command"].partition(" maxtext.train ")
    assert start.endswith("exec python3 -m")
    return initialize([None, *shlex.split(rest)])


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("compile_topology=v6e-256 compile_topology_num_slices=2", {"--tpu-type": "v6e-256", "--num-slices": "2"}),
        ("compile_topology=v5e-256", {"--tpu-type": "v5litepod-256", "--num-slices": "1"}),
        ("--tpu-type tpu7x-4x4x4 compile_topology=tpu7x-128", {"--tpu-type": "tpu7x-4x4x4"}),
        ("compile_topology=a3 compile_topology_num_slices=4", {"--device-type": "h100-80gb-8", "--num-nodes": "4"}),
        ("--device-type b200-8 --num-slices 2", {"--device-type": "b200-8", "--num-nodes": "2"}),
        ("compile_topology=v5p-64 enable_checkpointing=false", {"--max-restarts": "0"}),
        ("compile_topology=v5p-64 --max-restarts 3 run_name=a-1", {"--max-restarts": "3", "--workload": "a-1"}),
    ],
)
def test_the_machines_and_the_restart_policy(given, wanted, capsys):
    options = arguments(capsys, *JOB, *given.split())
    assert options.items() >= wanted.items()
    assert int(options["--termination-grace-period-seconds"]) > 300 and in_the_pod(options).run_name


def test_files_presets_variables_and_awkward_values_reach_the_pod(tmp_path, capsys, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.yml").write_text("base_emb_dim: 1024\nmlp_activations: [gelu, linear]\ntotal_tokens: 1B\n")
    copied = "global_batch_size: 32\ngradient_accumulation_steps: 1\n"  # As in a copy of base.yml.
    (tmp_path / "parent.yml").write_text(copied + "steps: 77\nadamw_mask: ['norm\\.?', 'a b|key']\n")
    (tmp_path / "run.yml").write_text("base_config: parent.yml\nmodel_name: mine\nwandb_run_name: '007'\n")
    words = [tmp_path / "run.yml", *JOB[1:], "compile_topology=v6e-16", f"prompt={AWKWARD}", f"run_name={AWKWARD}"]
    with monkeypatch.context() as patch:
        patch.setenv("M_LEARNING_RATE", "1e-7")
        options, here = arguments(capsys, *words), initialize([None, *words])
    there = in_the_pod(options)
    assert (there.prompt, there.run_name, there.emb_dim, there.learning_rate) == (AWKWARD, AWKWARD, 1024, 1e-7)
    assert (there.steps, there.global_batch_size) == (77, 32)
    assert {key for key, value in there if getattr(here, key) != value} == {"model_name", "compile_topology"}


def test_names_are_valid_and_distinct():
    runs = ["a", "A", "a_b", "a.b", "a-b", "7b", "é", "x" * 28, "x" * 29, "x" * 30, "a" + "-" * 40, AWKWARD]
    names = list(map(name_of, runs))
    assert len(set(names)) == len(runs)
    assert all(len(name) <= 28 and re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"hf_access_token={TOKEN}"], "HF_TOKEN"),
        ([f"wandb_run_name={TOKEN}"], "wandb_run_name holds a token"),
        (["--env", f"HF_TOKEN={TOKEN}"], "HF_TOKEN_PATH"),
        ([f"--token={TOKEN}"], "unrecognized"),
        (["--env", 'A="b"'], "XPK would change"),
        (["--zone", "a;b"], "--zone"),
        (["--tpu-type", "v5p-8"], "Keep one"),
        (["base_output_directory=out"], "lost with it"),
        (["ici_tensor_parallelism=3"], "ici_tensor_parallelism"),
        (["--env", "PGPASSWORD=x"], "secret"),
        (["--env", f"MAXTEXT_WEBHOOK_URL=https://alerts.test/{TOKEN}"], "--env MAXTEXT_WEBHOOK_URL_FILE="),
        (["--env", f"MAXTEXT_WEBHOOK_URL_FILE=https://alerts.test/{TOKEN}"], "the path of a file"),
        (["--env", "M_STEPS=5"], "steps=VALUE"),
        (["hardware=cpu"], "chips idle"),
    ],
    ids=range(14),
)
def test_mistakes_and_secrets_are_refused(words, message, capsys):
    with pytest.raises(InputError, match=message) as refusal:
        arguments(capsys, *JOB, "compile_topology=v6e-256", *words)
    assert TOKEN not in str(refusal.value) + "".join(capsys.readouterr())


def test_a_job_that_does_not_fit_is_not_submitted(capsys):
    with pytest.raises(RunError, match="--ignore-fit"):
        arguments(capsys, *JOB, "compile_topology=v6e-1")
    assert arguments(capsys, *JOB, "compile_topology=v6e-1", "--ignore-fit")["--tpu-type"] == "v6e-1"


def notes(capsys, *words):
    launch.main([None, *JOB, *words, *WHERE, "--dry-run"])
    return capsys.readouterr().err


def test_a_mount_gets_the_documented_options_for_the_images_user(capsys):
    (user,) = set(re.findall(r"^USER (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    options = re.search(r"--mount-options \S+", (ROOT / "docs/launch.md").read_text())[0]
    assert f",uid={user}," in options
    assert options in notes(capsys, "compile_topology=v6e-256", "base_output_directory=/mnt/runs", "--storage", "runs")
    assert "mount" not in notes(capsys, "compile_topology=v6e-256")


def test_every_nvidia_wheel_of_the_image_is_pinned():
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    named = re.findall(r"(?:nvidia|transformer-engine)-[a-z][\w-]+", (ROOT / "scripts/build_te.sh").read_text())
    wanted = {*named, "jax-cuda13-plugin", "nvidia-nccl-cu13", "nvidia-cudnn-cu13", "nvidia-cublas"}
    assert wanted - set(pinned) <= {"transformer-engine-jax"}  # The script builds that, at its own version.


def test_only_arm_nodes_ask_for_an_arm_image(capsys):
    assert "gpu IMAGE arm64" in notes(capsys, "--device-type", "gb200-4", "--num-nodes", "2")
    assert "arm64" not in notes(capsys, "--device-type", "b200-8")


@pytest.mark.parametrize(
    ("words", "platform"), [("tpu x", "linux/amd64"), ("gpu x arm64", "linux/arm64"), ("tpu x arm64", None)]
)
def test_the_image_is_built_for_the_nodes_processor(words, platform, tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$3"\n')  # docker build --platform NAME
    (tmp_path / "docker").chmod(0o755)
    script, variables = ROOT / "scripts/build_image.sh", {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    result = subprocess.run([script, *words.split()], env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == ((0, platform) if platform else (2, ""))


def test_likely_mistakes_go_to_standard_error(tmp_path, capsys):
    launch.main([None, *JOB, "compile_topology=h100-512", *WHERE, "--dry-run"])
    out, said = capsys.readouterr()
    assert json.loads(out)[3:7] == ["--device-type", "h100-80gb-8", "--num-nodes", "64"] and "chip-hours" in said
    for mistake in ("dataset_type=synthetic", "the schedule has its default steps=150001 and learning_rate=3e-05"):
        assert f"warning: {mistake}" in said

    data = [f"{key}={value}" for key, value in text_settings(tmp_path).items()]
    job = [*JOB[:2], *data, "compile_topology=h100-8", "total_tokens=1M", "learning_rate=1e-3"]
    launch.main([None, *job, "base_output_directory=/runs", *WHERE, "--dry-run"])
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == 2 and "/runs is a local folder" in warnings[0] and "data will run out" in warnings[1]


FAKE_SLURM = """
srun() { printf '%s\\n' "$@" > words; return $CODE; }
squeue() { echo $STATE; }
scontrol() { echo "$1"; }
"""


@pytest.mark.parametrize(
    ("code", "state", "restarts", "requeued"),
    [
        (0, "RUNNING", 0, 0),
        (143, "RUNNING", 99, 1),
        (143, "CANCELLED", 0, 0),
        (42, "RUNNING", 19, 1),
        (42, "RUNNING", 20, 0),
    ],
)
def test_a_batch_script_requeues_what_a_restart_can_cure(
    code, state, restarts, requeued, tmp_path, capsys, monkeypatch
):
    (folder := tmp_path / "it's $here").mkdir()
    monkeypatch.chdir(folder)
    options = ["--slurm", "--time", "2-00", "--partition", "a,b", "--dry-run"]
    launch.main([None, *JOB[:2], "compile_topology=h100-64", f"run_name={AWKWARD}", *options])
    script = capsys.readouterr().out
    for directive in ("nodes=8", "gpus-per-node=8", "time=2-00", "partition=a,b", "signal=TERM@3", "requeue"):
        assert f"\n#SBATCH --{directive}" in script
    variables = {"CODE": str(code), "STATE": state, "SLURM_RESTART_COUNT": str(restarts)}
    result = subprocess.run(["/bin/bash", "-c", FAKE_SLURM + script], env=variables, capture_output=True, cwd="/")
    assert (result.returncode, result.stdout) == (code, b"requeue\n" * requeued)
    assert initialize([None, *(folder / "words").read_text().split()[4:]]).run_name == AWKWARD


def test_no_workload_holds_the_address_of_the_webhook(capsys, monkeypatch):
    monkeypatch.setenv("MAXTEXT_WEBHOOK_URL", "https://alerts.test/s3cr3t")
    gpus = [*JOB, "compile_topology=h100-64", "--dry-run"]
    for where, warns in (
        (WHERE, True),
        ([*WHERE, "--env", "MAXTEXT_WEBHOOK_URL_FILE=/mnt/hook"], False),
        (["--slurm"], False),
    ):
        launch.main([None, *gpus, *where])
        printed = capsys.readouterr()
        assert "s3cr3t" not in printed.out + printed.err and ("will send no alerts" in printed.err) == warns
    for words in (
        ["--env", "ALERTS=https://alerts.test/s3cr3t"],
        ["--setup", "export MAXTEXT_WEBHOOK_URL=https://other.test/x"],
    ):
        with pytest.raises(InputError, match="would write down"):
            launch.main([None, *gpus, "--slurm", *words])


def test_a_dry_run_checks_a_webhooks_file_on_a_disk_and_asks_no_bucket(monkeypatch):
    asked = []
    monkeypatch.setattr(environment, "webhook_address", lambda given: asked.append(given["MAXTEXT_WEBHOOK_URL_FILE"]))
    for file in ("gs://secrets/hook", "/mnt/hook"):
        launch.main([None, "hardware=cpu", "--slurm", "--dry-run", "--env", f"MAXTEXT_WEBHOOK_URL_FILE={file}"])
    assert asked == ["/mnt/hook"]


@pytest.mark.parametrize("nodes", ["--num-nodes=4", "compile_topology_num_slices=4"])
def test_cpu_nodes_are_counted_as_gpu_nodes_are(nodes, capsys):
    launch.main([None, "hardware=cpu", nodes, "--slurm", "--dry-run"])
    assert "\n#SBATCH --nodes=4\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compile_topology=h100-60 --slurm", "h100-56 or h100-64"),
        ("compile_topology=h100-64 compile_topology_num_slices=2 --slurm", "is 8 nodes"),
        ("compile_topology=h100-16 --slurm -- --comment=hi --nodes=5", "--nodes cannot follow"),
        ("compile_topology=v5p-64 --slurm", "for GPUs"),
        ("compile_topology=h100-8 --slurm --time 5", "twice"),
        ("compile_topology=h100-8 --slurm --time soon", "HOURS:MINUTES"),
        ("compile_topology=h100-8 --slurm --cluster c", "not for --slurm"),
        ("compile_topology=h100-8 --cluster c --docker-image i --time 60", "only for --slurm"),
    ],
)
def test_bad_nodes_and_options(words, message):
    with pytest.raises(InputError, match=message):
        launch.main([None, *JOB, *words.split(), "--dry-run"])


@pytest.mark.parametrize("key", ["grain_train_files", "chat_template_path", "tokenizer_path"])
def test_a_dry_run_asks_no_bucket(key, tmp_path, capsys):
    data = text_settings(tmp_path) | {"use_sft": True, key: "gs://bucket/file"}
    launch.main([None, *JOB, *(f"{x}={data[x]}" for x in data), "compile_topology=h100-8", *WHERE, "--dry-run"])
    assert "it is not on this machine" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("dataset_type=hf hf_path=json hf_train_files=web.jsonl", ["hf_train_files"]),
        ("dataset_type=hf hf_path=someone/corpus", []),
        ("dataset_type=grain grain_train_files=gs://bucket/web*,0.5;code/*,0.5", ["grain_train_files"]),
        ("dataset_type=grain grain_train_files=gs://bucket/web*,0.5;/mnt/code/*,0.5", []),
    ],
)
def test_any_relative_path_of_training_data_is_named_for_a_pod(words, keys):
    found = mistakes.likely(initialize([None, *words.split(), "tokenizer_type=bytes"]), {}, in_pod=True)
    assert [warning.split()[0] for warning in found if "relative path" in warning] == keys
