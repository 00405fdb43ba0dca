"""Starts a process for each GPU, where the launcher starts only one for each node."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from maxtext.errors import LOST_PEER, InputError, RunError
from maxtext.runtime import cluster
from maxtext.runtime.cluster import Membership

OWN_GPU = "JAX_LOCAL_DEVICE_IDS"


def wanted(hardware: str, membership: Membership | None) -> bool:
    """Returns whether this process should start one process for each GPU, and is not such a process itself."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        return False
    return (
        hardware == "gpu_multiprocess" and OWN_GPU not in os.environ and (not membership or membership.device is None)
    )


def ran_in_child_processes(command: str, words: Sequence[object], hardware: str) -> bool:
    """Runs one of our commands in a process for each GPU, if `hardware` asks for that. Returns whether it did."""
    membership = cluster.detect()
    if not wanted(hardware, membership):
        return False
    if code := run([sys.executable, "-m", f"maxtext.{command}", *map(str, words)], membership):
        error = RunError(f"A GPU's process ended with the code {code}.")
        error.exit_code = code
        raise error
    return True


def run(command: Sequence[str], membership: Membership | None) -> int:
    """Runs a command once for each GPU, forwards signals to the processes, and returns an exit code.

    The code is that of the process that failed first, and not of those that then lost their peer.
    """
    count = _gpu_count()
    nodes, node = (membership.processes or 1, membership.rank or 0) if membership else (1, 0)
    if membership and not membership.address:
        raise InputError("hardware=gpu_multiprocess needs JAX_COORDINATOR_ADDRESS here, or a launcher's task a GPU.")
    shared = {
        "JAX_COORDINATOR_ADDRESS": str(membership.address) if membership else _free_address(),
        "JAX_COORDINATOR_IP": "",
    }
    children: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for child in children[:1] if number == signal.SIGUSR1 else children:  # One is enough for all to save.
            child.send_signal(number)

    for gpu in range(count):
        own = {"JAX_NUM_PROCESSES": nodes * count, "JAX_PROCESS_ID": node * count + gpu, OWN_GPU: gpu}
        variables = os.environ | shared | {name: str(value) for name, value in own.items()}
        # In a session of its own, so that Ctrl-C reaches it once.
        children.append(subprocess.Popen(command, env=variables, start_new_session=True, preexec_fn=_prepare_child))
    previous = {number: signal.signal(number, forward) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    try:
        codes = []
        with ThreadPoolExecutor(count) as pool:
            for ended in as_completed([pool.submit(child.wait) for child in children]):
                code = ended.result()
                codes.append(code if code >= 0 else 128 - code)
                if code < 0:  # A signal killed it, so it could not tell the others.
                    forward(signal.SIGKILL, None)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return next((code for code in codes if code not in (0, LOST_PEER)), max(codes))


def _gpu_count() -> int:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    if (stated := os.environ.get("GPUS_PER_NODE", "")).isdecimal() and int(stated):
        return int(stated)
    if found := sum(name.removeprefix("nvidia").isdecimal() for name in os.listdir("/dev") if "nvidia" in name):
        return found
    raise InputError("hardware=gpu_multiprocess finds no GPU here. Set GPUS_PER_NODE, or another hardware.")


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def _prepare_child() -> None:
    """Makes a new process outlive a SIGUSR1 while it starts, and die with its parent."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
