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


class Peers(NamedTuple):
    source: str  # The variable that says so.
    address: str | None = None  # JAX finds what is None.
    processes: int | None = None
    rank: int | None = None
    device: int | None = None  # The one local GPU of this process. None is all of them.
    method: str | None = "deactivate"

    @property
    def arguments(self) -> dict[str, Any]:
        """For `jax.distributed.initialize`."""
        found: dict[str, Any] = {
            "coordinator_address": self.address,
            "num_processes": self.processes,
            "process_id": self.rank,
        }
        found |= {"cluster_detection_method": self.method}
        local = {} if self.device is None else {"local_device_ids": [self.device]}
        return {name: value for name, value in found.items() if value is not None} | local


def has_tpu() -> bool:
    """Whether a TPU driver's device files are here. Asking JAX would load libtpu."""
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def detect(variables: Mapping[str, str] = os.environ) -> Peers | None:
    """None for a process that is alone. A job of several that lacks something is an error, and never runs alone."""
    given = {name: value.strip() for name, value in variables.items() if value.strip()}
    counted, mpi = next((name for name in COUNTS if name in given), None), _number(given, "OMPI_COMM_WORLD_SIZE") > 1
    # In an allocation, mpirun's ranks inherit the Slurm step of its daemons.
    if not mpi and not (counted and "JAX_PROCESS_ID" in given) and (slurm := _slurm(given)):
        return slurm
    if counted and _number(given, counted) > 1 and not (mpi and counted == "PMI_SIZE"):
        return _explicit(given, counted)
    if mpi:
        if _number(given, "OMPI_COMM_WORLD_LOCAL_SIZE") == 1 and not _address(given):  # JAX would use one GPU a node.
            raise InputError("With one process a node, mpirun needs -x JAX_COORDINATOR_ADDRESS=FIRST_HOST:PORT.")
        return _launched(
            given, "OMPI_COMM_WORLD_", "SIZE", "RANK", "LOCAL_RANK", _number(given, "OMPI_COMM_WORLD_LOCAL_SIZE")
        )
    for name in ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"):
        if "," in given.get(name, ""):
            return Peers(name, method=None)
    if _number(given, "MEGASCALE_NUM_SLICES") > 1:
        return Peers("MEGASCALE_NUM_SLICES", method=None)
    if not counted and any(name in given for name in ADDRESSES) and any(name in given for name in RANKS):
        raise InputError("JAX_COORDINATOR_ADDRESS is set, but not how many processes join. Set JAX_NUM_PROCESSES.")
    if not counted and "SLURM_STEP_NUM_TASKS" not in given and _number(given, "SLURM_JOB_NUM_NODES") > 1:
        raise InputError(
            f"SLURM_JOB_NUM_NODES={given['SLURM_JOB_NUM_NODES']}, but this process would train alone. "
            "Start it with srun, or with srun --nodes=1 --ntasks=1 if that is meant."
        )
    return None


def _explicit(given: Mapping[str, str], counted: str) -> Peers:
    count, ranked = _number(given, counted), next((name for name in RANKS if name in given), None)
    if ranked:
        rank = _number(given, ranked)
    elif "JOB_COMPLETION_INDEX" in given:
        in_earlier_jobs = _number(given, "JOB_INDEX", 0) * _number(given, "PROCESSES_IN_JOB", 0)
        ranked, rank = "JOB_COMPLETION_INDEX", in_earlier_jobs + _number(given, "JOB_COMPLETION_INDEX")
    else:
        raise InputError(f"{counted}={count}, but nothing says which one this is. Set {' or '.join(RANKS)}, from 0.")
    if rank >= count:
        raise InputError(f"{ranked} gives the rank {rank}, which must be below {counted}={count}.")
    if not (address := _address(given)):
        raise InputError(f"{counted}={count} needs JAX_COORDINATOR_ADDRESS: the HOST:PORT of the first process.")
    return Peers(counted, address, count, rank)


def _slurm(given: Mapping[str, str]) -> Peers | None:
    if _number(given, "SLURM_STEP_NUM_TASKS") == 1:
        return None
    nodes = _number(given, "SLURM_STEP_NUM_NODES", _number(given, "SLURM_NNODES"))
    here = -(-_number(given, "SLURM_STEP_NUM_TASKS") // max(nodes, 1))
    found = _launched(given, "SLURM_", "STEP_NUM_TASKS", "PROCID", "LOCALID", here)
    if found.address:
        return found
    listed = given.get("SLURM_STEP_NODELIST", "")  # Such as gpu[03-08,11],big1
    if not (first := re.match(r"[^,\[]+", re.sub(r"\[(\d+)[^\]]*\]", r"\1", listed))):
        raise InputError("SLURM_STEP_NODELIST names no host. Set JAX_COORDINATOR_ADDRESS to the first one's HOST:PORT.")
    port = _number(given, "JAX_COORDINATOR_PORT", 61440 + _number(given, "SLURM_JOB_ID", 0) % 4096)
    return found._replace(address=f"{first[0]}:{port}", method="deactivate")


def _launched(given: Mapping[str, str], prefix: str, count: str, rank: str, local: str, on_this_node: int) -> Peers:
    """One process a node takes all of its GPUs, and several take one each."""
    if prefix + rank not in given:
        raise InputError(f"{prefix}{count} describes a job of several processes, but {prefix}{rank} is not set.")
    bound = "," not in given.get("CUDA_VISIBLE_DEVICES", ",")  # The launcher has given it one already.
    device = None if on_this_node == 1 else 0 if bound else _number(given, prefix + local, 0)
    address, numbers = _address(given), (_number(given, prefix + count), _number(given, prefix + rank))
    return Peers(prefix + count, address, *numbers, device, "deactivate" if address else "ompi")


def _address(given: Mapping[str, str]) -> str | None:
    host = next((given[name] for name in ADDRESSES if name in given), None)
    if not host:
        return None
    if not re.search(r":\d+$", host):
        host = f"{host}:{_number(given, 'JAX_COORDINATOR_PORT', DEFAULT_PORT)}"
    if not (port := re.search(r":([0-9]{1,5})$", host)) or not 0 < int(port[1]) < 2**16:
        raise InputError(f"The coordinator's address {brief(host)} needs a port from 1 to 65535.")
    return host


def _number(given: Mapping[str, str], name: str, default: int = 1) -> int:
    if name in given and not re.fullmatch(r"[0-9]{1,12}", given[name]):
        raise InputError(f"The variable {name}={brief(given[name])} must be a whole number.")
    return int(given.get(name, default))
