import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from maxtext.errors import InputError
from maxtext.parallel.mesh import count_slices
from maxtext.runtime import cluster, hosts, peers
from tests.utils.test_helpers import tiny_config

XPK = {"NNODES": "4", "NODE_RANK": "3", "JAX_COORDINATOR_ADDRESS": "w-slice-job-0-0.w", "JAX_COORDINATOR_PORT": "6002"}
POOL = {"JAX_PROCESS_COUNT": "6", "JOB_INDEX": "1", "PROCESSES_IN_JOB": "3", "JOB_COMPLETION_INDEX": "2"}
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "4097", "SLURM_LOCALID": "1"}
SLURM |= {"SLURM_STEP_NODELIST": "gpu[07-09,11]-ib,big1", "SLURM_STEP_NUM_NODES": "4"}
MPI = {f"OMPI_COMM_WORLD_{name}": x for name, x in (("SIZE", "24"), ("RANK", "8"), ("LOCAL_SIZE", "8"))}
MPI |= {"JAX_COORDINATOR_ADDRESS": "first:9"}


def joining(address, count, rank, **more):
    numbers = {"num_processes": count, "process_id": rank, "cluster_detection_method": "deactivate"}
    return {"coordinator_address": address} | numbers | more


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (XPK, joining("w-slice-job-0-0.w:6002", 4, 3)),
        (XPK | {"JAX_COORDINATOR_IP": "10.0.0.1"}, joining("10.0.0.1:6002", 4, 3)),
        (POOL | {"JAX_COORDINATOR_ADDRESS": "first"}, joining("first:1234", 6, 5)),
        (SLURM, joining("gpu07-ib:61441", 4, 3)),  # One task a node has all of its GPUs.
        (SLURM | {"SLURM_STEP_NUM_NODES": "2"}, joining("gpu07-ib:61441", 4, 3, local_device_ids=[1])),
        (
            SLURM | {"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "1"},
            joining("gpu07-ib:61441", 4, 3, local_device_ids=[0]),
        ),
        (SLURM | {"JAX_PROCESS_ID": "3"}, joining("gpu07-ib:61441", 4, 3)),
        (SLURM | MPI, joining("first:9", 24, 8, local_device_ids=[0])),
        ({"PMI_SIZE": "4", "PMI_RANK": "1", "JAX_COORDINATOR_ADDRESS": "first:9"}, joining("first:9", 4, 1)),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
        ({"MEGASCALE_NUM_SLICES": "2"}, {}),
        (XPK | {"NNODES": "1", "NODE_RANK": "0"}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "SLURM_JOB_NUM_NODES": "1"}, None),
    ],
)
def test_the_environment_says_how_to_join(variables, wanted):
    found = cluster.detect(variables)
    assert (found and found.arguments) == wanted


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NNODES": "2", "NODE_RANK": "0"}, "needs JAX_COORDINATOR_ADDRESS"),
        ({"NNODES": "2"}, "NODE_RANK"),
        ({"NNODES": "two"}, "NNODES=two"),
        (XPK | {"NODE_RANK": "4"}, "below NNODES=4"),
        ({"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_PROCESS_ID": "1"}, "JAX_NUM_PROCESSES"),
        ({"SLURM_JOB_NUM_NODES": "2"}, "srun"),
        (XPK | {"JAX_COORDINATOR_PORT": "65536"}, "port from 1 to 65535"),
    ],
)
def test_a_job_of_several_never_trains_alone(variables, message):
    with pytest.raises(InputError, match=message):
        cluster.detect(variables)


def test_nodes_that_nvlink_joins_can_still_be_counted():
    rack = [SimpleNamespace(platform="gpu", slice_index=0)] * 16
    assert [count_slices(tiny_config(dcn_fsdp_parallelism=size), rack) for size in (1, 4)] == [1, 4]


def test_start_up_passes_that_on_and_cannot_be_skipped(monkeypatch):
    calls = []
    monkeypatch.setattr(cluster, "detect", lambda found=cluster.detect(XPK): found)  # noqa: B008
    monkeypatch.setattr(peers, "exit_on_abort", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
    with pytest.raises(InputError, match=r"NNODES.*skip_jax_distributed_system"):
        hosts.start(tiny_config(skip_jax_distributed_system=True))
    hosts.start(tiny_config(jax_distributed_initialization_timeout=7))
    (call,) = calls
    assert call.items() >= joining("w-slice-job-0-0.w:6002", 4, 3, initialization_timeout=7).items()


CHILD = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42 if os.environ["JAX_LOCAL_DEVICE_IDS"] == "0" else 143))
names = "JAX_COORDINATOR_ADDRESS JAX_NUM_PROCESSES JAX_PROCESS_ID JAX_LOCAL_DEVICE_IDS".split()
os.write(1, (" ".join(os.environ[name] for name in names) + "\\n").encode())
time.sleep(60)
"""


def test_one_process_a_gpu_gets_its_rank_and_signals_and_gives_its_code():
    parent = "import sys; from maxtext.runtime import cluster, per_gpu; "
    parent += "sys.exit(per_gpu.run([sys.executable, '-c', sys.argv[1]], cluster.detect()))"
    variables = os.environ | XPK | {"GPUS_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([sys.executable, "-c", parent, CHILD], env=variables, stdout=subprocess.PIPE) as process:
        lines = sorted(process.stdout.readline().decode().strip() for _ in range(2))
        process.terminate()
    assert lines == ["w-slice-job-0-0.w:6002 8 6 0", "w-slice-job-0-0.w:6002 8 7 1"]
    assert process.returncode == 143
