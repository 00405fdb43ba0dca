"""The real xpk's dry run takes our launch, and the container's command that it writes trains here.

XPK_BIN is the bin folder of an environment with xpk 1.16.0. JOBSET_SCHEMA, if set, is JobSet's schema as JSON.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.tools.test_launch import AWKWARD, TOKEN, WHERE
from tests.utils.test_helpers import TINY, records, saved_steps

pytestmark = pytest.mark.needs_variable("XPK_BIN")
# No network, telemetry, update check or download of tools.
ALONE = ["unshare", *(["-r"] if os.geteuid() else []), "-n", "env", "-i", "TELEMETRY_ENABLED=false"]
ALONE += ["DEPENDENCY_AUTO_DOWNLOAD=false", "XPK_VERSION_OVERRIDE=v1.16.0"]
# Slices or nodes, jobs, and the pods in each.
TARGETS = {"v6e-256": (2, 2, 64), "tpu7x-128": (1, 1, 16), "b200-8": (3, 1, 3), "gb200-4": (2, 1, 2)}
TARGETS |= {"a3-highgpu-8g": (2, 1, 2), "a3-megagpu-8g": (2, 1, 2)}


def manifest(folder, topology):
    replicated = {"ici_data_parallelism": -1, "ici_fsdp_parallelism": 1}  # The model is too small to split over a pod.
    (folder / "my run.yml").write_text(yaml.safe_dump(TINY | replicated | {"prompt": AWKWARD, "steps": 10**6}))
    words = ["my run.yml", f"compile_topology={topology}", f"compile_topology_num_slices={TARGETS[topology][0]}"]
    words += ["run_name=run", f"base_output_directory={folder}", f"metrics_file={folder}/metrics.jsonl"]
    words += [f"wandb_run_name={AWKWARD}", *WHERE, "--project", "p", "--zone", "us-east5-b", "--env", "A=b c=d"]
    words += ["--env", "NCCL_DEBUG=a b"]
    words += ["--output-manifest-file", "out.yaml", "--", "--dry-run"]
    variables = [f"HOME={folder}", f"PATH={os.environ['XPK_BIN']}", f"HF_TOKEN={TOKEN}"]
    variables += [f"PYTHONPATH={Path(__file__).parents[1] / 'src'}"]
    command = [*ALONE, *variables, sys.executable, "-m", "maxtext.launch", *words]
    result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    text = (folder / "out.yaml").read_text()
    assert TOKEN not in text + result.stdout + result.stderr
    return yaml.safe_load(text)


def without_nulls(tree):
    if isinstance(tree, dict):
        return {key: without_nulls(value) for key, value in tree.items() if value is not None}
    return list(map(without_nulls, tree)) if isinstance(tree, list) else tree


def test_gb200_pods_go_to_arm_nodes_and_know_each_other(tmp_path):
    pod = manifest(tmp_path, "gb200-4")["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert "arm64" in [each.get("value") for each in pod["tolerations"]]
    assert variables["NNODES"] == "2" and {"NODE_RANK", "JAX_COORDINATOR_ADDRESS"} <= set(variables)


def test_a3_pods_have_their_networks_settings(tmp_path):
    def container(topology):
        pod = manifest(tmp_path, topology)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
        (found,) = pod["containers"]
        mounts = {each["mountPath"] for each in found["volumeMounts"]}
        return {each["name"]: each.get("value") for each in found["env"]}, mounts, found["command"][-1]

    variables, mounts, _ = container("a3-highgpu-8g")
    assert variables["USE_GPUDIRECT"] == "tcpx" and "/tmp" in mounts and variables["TMPDIR"] not in mounts
    assert variables["NCCL_GPUDIRECTTCPX_TX_BINDINGS"].count(";") == 3 and variables["NCCL_CROSS_NIC"] == "0"
    variables, mounts, command = container("a3-megagpu-8g")
    assert variables["USE_GPUDIRECT"] == "tcpxo" and variables["NCCL_LIB_DIR"] == variables["LD_LIBRARY_PATH"]
    assert f". {variables['NCCL_LIB_DIR']}/nccl-env-profile.sh;" in command and "/usr/local/nvidia" in mounts


@pytest.mark.parametrize("topology", ["v6e-256", "tpu7x-128", "b200-8"])
def test_the_manifest_trains_and_saves_on_sigterm(topology, tmp_path):
    jobset = manifest(tmp_path, topology)
    (job,) = jobset["spec"]["replicatedJobs"]
    assert (job["replicas"], job["template"]["spec"]["parallelism"]) == TARGETS[topology][1:]
    assert (jobset["metadata"]["name"], jobset["spec"]["failurePolicy"]["maxRestarts"]) == ("run", 20)
    pod = job["template"]["spec"]["template"]["spec"]
    container = next(each for each in pod["containers"] if each["image"] == WHERE[-1])
    assert pod["terminationGracePeriodSeconds"] > 300 and {"name": "A", "value": "b c=d"} in container["env"]
    if schema := os.environ.get("JOBSET_SCHEMA"):
        import jsonschema

        for number, rule in enumerate(jobset["spec"]["failurePolicy"]["rules"]):
            rule["name"] = f"rule{number}"  # As the cluster does first.
        jsonschema.Draft4Validator(json.loads(Path(schema).read_text())).validate(without_nulls(jobset))

    (tmp_path / "my run.yml").unlink()
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "JAX_PLATFORMS": "cpu"}
    command = [word.replace("/usr/share/workload/", f"{tmp_path}/") for word in container["command"]]
    (tmp_path / "set_nccl_env.sh").touch()  # As a node with RDMA has.
    command = [word.replace("/usr/local/gib/scripts/", f"{tmp_path}/") for word in command]
    with subprocess.Popen(command, env=variables, cwd="/", stderr=subprocess.PIPE, text=True) as process:
        assert any("completed step: 2," in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert "received SIGTERM" in process.stderr.read()
    assert process.returncode == 143
    last = records(tmp_path)[-1]["step"]
    assert saved_steps(tmp_path)[-1] == last
    arrived = json.loads((tmp_path / f"run/checkpoints/{last}/manifest/metadata").read_text())["settings"]
    assert (arrived["prompt"], arrived["wandb_run_name"], arrived["base_mlp_dim"]) == (AWKWARD, AWKWARD, 48)
