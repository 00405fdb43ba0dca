"""Reads from the environment whether this process is one of several, and how they find each other. It needs no JAX."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from maxtext.errors import InputError, brief

COUNTS = ("JAX_NUM_PROCESSES", "JAX_PROCESS_COUNT", "NNODES", "PMI_SIZE")
RANKS = ("JAX_PROCESS_ID", "NODE_RANK", "PMI_RANK")
ADDRESSES = ("JAX_COORDINATOR_IP", "JAX_COORDINATOR_ADDRESS")
DEFAULT_PORT = 1234  # XPK's CPU pools name none.


class Membership(NamedTuple):
    """This process's position in a job of several processes, and how it reaches the others."""

    source: str  # The environment variable that describes the job.
    address: str | None = None  # The coordinator's. JAX detects this and the next two where they are None.
    processes: int | None = None
    rank: int | None = None
    device: int | None = None  # The one local GPU of this process. None is all of them.
    method: str | None = "deactivate"

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `jax.distributed.initialize`."""
        arguments = {
            "coordinator_address": self.address,
            "num_processes": self.processes,
            "process_id": self.rank,
            "cluster_detection_method": self.method,
            "local_device_ids": None if self.device is None else [self.device],
        }
        return {name: value for name, value in arguments.items() if value is not None}


def has_tpu() -> bool:
    """Returns whether a TPU driver's device files are here. Asking JAX would load libtpu."""
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def detect(variables: Mapping[str, str] = os.environ) -> Membership | None:
    """Returns this process's membership in a job, or None if it is alone.

    A job of several processes whose variables are incomplete is an error, so that no process trains alone by mistake.
    """
    given = {name: value.strip() for name, value in variables.items() if value.strip()}
    count_variable = next((name for name in COUNTS if name in given), None)
    mpi = _number(given, "OMPI_COMM_WORLD_SIZE") > 1
    # In an allocation, mpirun's ranks inherit the Slurm step of its daemons.
    if not mpi and not (count_variable and "JAX_PROCESS_ID" in given) and (slurm := _slurm(given)):
        return slurm
    if count_variable and _number(given, count_variable) > 1 and not (mpi and count_variable == "PMI_SIZE"):
        return _explicit(given, count_variable)
    if mpi:
        if _number(given, "OMPI_COMM_WORLD_LOCAL_SIZE") == 1 and not _address(given):  # JAX would use one GPU a node.
            raise InputError("With one process a node, mpirun needs -x JAX_COORDINATOR_ADDRESS=FIRST_HOST:PORT.")
        return _launched(
            given, "OMPI_COMM_WORLD_", "SIZE", "RANK", "LOCAL_RANK", _number(given, "OMPI_COMM_WORLD_LOCAL_SIZE")
        )
    for name in ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"):
        if "," in given.get(name, ""):
            return Membership(name, method=None)
    if _number(given, "MEGASCALE_NUM_SLICES") > 1:
        return Membership("MEGASCALE_NUM_SLICES", method=None)
    if not count_variable and any(name in given for name in ADDRESSES) and any(name in given for name in RANKS):
        raise InputError("JAX_COORDINATOR_ADDRESS is set, but not how many processes join. Set JAX_NUM_PROCESSES.")
    if not count_variable and "SLURM_STEP_NUM_TASKS" not in given and _number(given, "SLURM_JOB_NUM_NODES") > 1:
        raise InputError(
            f"SLURM_JOB_NUM_NODES={given['SLURM_JOB_NUM_NODES']}, but this process would train alone. "
            "Start it with srun, or with srun --nodes=1 --ntasks=1 if that is meant."
        )
    return None


def _explicit(given: Mapping[str, str], count_variable: str) -> Membership:
    """Reads a job whose variables give the number of processes, the rank and the coordinator."""
    count, rank_variable = _number(given, count_variable), next((name for name in RANKS if name in given), None)
    if rank_variable:
        rank = _number(given, rank_variable)
    elif "JOB_COMPLETION_INDEX" in given:
        in_earlier_jobs = _number(given, "JOB_INDEX", 0) * _number(given, "PROCESSES_IN_JOB", 0)
        rank_variable, rank = "JOB_COMPLETION_INDEX", in_earlier_jobs + _number(given, "JOB_COMPLETION_INDEX")
    else:
        raise InputError(
            f"{count_variable}={count}, but nothing says which one this is. Set {' or '.join(RANKS)}, from 0."
        )
    if rank >= count:
        raise InputError(f"{rank_variable} gives the rank {rank}, which must be below {count_variable}={count}.")
    if not (address := _address(given)):
        raise InputError(f"{count_variable}={count} needs JAX_COORDINATOR_ADDRESS: the HOST:PORT of the first process.")
    return Membership(count_variable, address, count, rank)


def _slurm(given: Mapping[str, str]) -> Membership | None:
    """Reads the Slurm step that this process belongs to. Returns None if the step has only one task."""
    if _number(given, "SLURM_STEP_NUM_TASKS") == 1:
        return None
    nodes = _number(given, "SLURM_STEP_NUM_NODES", _number(given, "SLURM_NNODES"))
    tasks_per_node = -(-_number(given, "SLURM_STEP_NUM_TASKS") // max(nodes, 1))
    found = _launched(given, "SLURM_", "STEP_NUM_TASKS", "PROCID", "LOCALID", tasks_per_node)
    if found.address:
        return found
    listed = given.get("SLURM_STEP_NODELIST", "")  # Such as gpu[03-08,11],big1
    if not (first := re.match(r"[^,\[]+", re.sub(r"\[(\d+)[^\]]*\]", r"\1", listed))):
        raise InputError("SLURM_STEP_NODELIST names no host. Set JAX_COORDINATOR_ADDRESS to the first one's HOST:PORT.")
    port = _number(given, "JAX_COORDINATOR_PORT", 61440 + _number(given, "SLURM_JOB_ID", 0) % 4096)
    return found._replace(address=f"{first[0]}:{port}", method="deactivate")


def _launched(
    given: Mapping[str, str], prefix: str, count: str, rank: str, local: str, on_this_node: int
) -> Membership:
    """Reads a launcher's variables. One process on a node takes all of its GPUs, and several take one each."""
    if prefix + rank not in given:
        raise InputError(f"{prefix}{count} describes a job of several processes, but {prefix}{rank} is not set.")
    if on_this_node == 1:
        device = None
    elif "," not in given.get("CUDA_VISIBLE_DEVICES", ","):  # The launcher has bound the process to one GPU.
        device = 0
    else:
        device = _number(given, prefix + local, 0)
    address, numbers = _address(given), (_number(given, prefix + count), _number(given, prefix + rank))
    return Membership(prefix + count, address, *numbers, device, "deactivate" if address else "ompi")


def _address(given: Mapping[str, str]) -> str | None:
    """Returns the coordinator's HOST:PORT, if a variable names it."""
    host = next((given[name] for name in ADDRESSES if name in given), None)
    if not host:
        return None
    if not re.search(r":\d+$", host):
        host = f"{host}:{_number(given, 'JAX_COORDINATOR_PORT', DEFAULT_PORT)}"
    port = re.search(r":([0-9]{1,5})$", host)
    if not port or not 0 < int(port[1]) < 2**16:
        raise InputError(f"The coordinator's address {brief(host)} needs a port from 1 to 65535.")
    return host


def _number(given: Mapping[str, str], name: str, default: int = 1) -> int:
    if name in given and not re.fullmatch(r"[0-9]{1,12}", given[name]):
        raise InputError(f"The variable {name}={brief(given[name])} must be a whole number.")
    return int(given.get(name, default))


def cpu_devices(variables: Mapping[str, str]) -> int | None:
    """Returns the number of CPU devices that these environment variables give a process, if they give any."""
    flag = re.search(r"host_platform_device_count=(\d+)", variables.get("XLA_FLAGS", ""))
    counts = variables.get("JAX_NUM_CPU_DEVICES", ""), flag[1] if flag else ""
    return next((int(count) for count in counts if count.isdecimal()), None)
