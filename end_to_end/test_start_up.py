"""Checks how real processes start as the hosts of one job, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.utils.test_helpers import command, run_arguments

# Two CPU processes play the hosts of another platform. As in XLA's sharded autotuning, a compilation waits for every
# process to compile, unless XLA was told not to shard it. The first attempt to open the devices fails in one of them,
# after its CPU backend has started.
HOST = """
import os, sys, types
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
import jax
from jax._src import compiler, distributed
from maxtext.configs.pyconfig import initialize
from maxtext.runtime import gpus, hosts, peers, retries

platform, home, rank = sys.argv[1], sys.argv[2], os.environ["JAX_PROCESS_ID"]
compile_alone, real_devices, faults = compiler.backend_compile_and_load, jax.devices, ["busy"] if rank == "1" else []

def compile_together(*arguments, **options):
    # Field 304 of XLA's DebugOptions, xla_gpu_shard_autotuning, is true.
    if b"\\x80\\x13\\x01" not in compiler.get_compile_options(1, 1).SerializeAsString():
        return compile_alone(*arguments, **options)
    try:
        distributed.global_state.client.wait_at_barrier("autotuning", 10_000)
    except jax.errors.JaxRuntimeError:
        print("no share of the autotuning came", flush=True)
        os._exit(0)
    return compile_alone(*arguments, **options)

def devices(backend=None):
    found = real_devices()
    if faults:
        raise RuntimeError(faults.pop())
    return [types.SimpleNamespace(platform=platform, process_index=each.process_index) for each in found]

compiler.backend_compile_and_load, jax.devices, retries.PAUSE_SECONDS = compile_together, devices, 0
gpus.expected = lambda hardware: platform == "gpu"
settings = [f"jax_cache_dir={home}/{rank}", "jax_distributed_heartbeat_timeout=20", *sys.argv[3:]]
hosts.start(initialize([None, *settings]))
jax.jit(lambda x: 2 * x).lower(1.0).compile()
peers.gather(None)
print("compiled", flush=True)
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def one_of_two(rank, address):
    return os.environ | {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(rank)}


def start_two(platform, home, *settings):
    """Starts two hosts, and returns the last line that each printed."""
    address, words = free_address(), [sys.executable, "-c", HOST, platform, home, *settings]

    def host(rank):
        return subprocess.run(words, env=one_of_two(rank, address), stdout=subprocess.PIPE, text=True, timeout=120)

    with ThreadPoolExecutor(2) as pool:
        return [result.stdout.strip().rpartition("\n")[2] for result in pool.map(host, (0, 1))]


def test_a_second_start_on_gpus_does_not_hang_on_the_first_hosts_cache(tmp_path):
    assert start_two("tpu", tmp_path) == ["compiled"] * 2  # This fills the first host's cache, and not the other's.
    assert list(tmp_path.glob("0/*")) and not list(tmp_path.glob("1/*"))
    assert start_two("gpu", tmp_path, "deterministic=false") == ["compiled"] * 2
    assert start_two("tpu", tmp_path)[1] == "no share of the autotuning came"  # The control: with the cache, it hangs.


def test_gpus_that_time_nothing_use_the_cache_and_do_not_hang_on_it(tmp_path):
    assert start_two("gpu", tmp_path) == ["compiled"] * 2
    assert list(tmp_path.glob("0/*")) and not list(tmp_path.glob("1/*"))
    assert start_two("gpu", tmp_path) == ["compiled"] * 2


def test_a_coordinator_that_never_comes_up_exits_42(tmp_path):
    words = run_arguments(tmp_path, jax_distributed_initialization_timeout=2)
    result = command("maxtext.train", *words, env=one_of_two(1, free_address()), timeout=120)
    assert result.returncode == 42 and "Traceback" not in result.stderr, result.stderr


def test_a_name_that_never_resolves_exits_42(tmp_path):
    no_network = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]  # So no name server is asked.
    if not shutil.which("unshare") or subprocess.run([*no_network, "true"]).returncode:
        pytest.skip("needs unshare --net")
    words = [sys.executable, "-m", "maxtext.train", *run_arguments(tmp_path, jax_distributed_initialization_timeout=2)]
    result = subprocess.run([*no_network, *words], env=one_of_two(1, "first.invalid:6002"), timeout=120)
    assert result.returncode == 42


def test_a_port_that_stays_taken_exits_42(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        variables = one_of_two(0, f"127.0.0.1:{earlier.getsockname()[1]}")
        words = run_arguments(tmp_path, jax_distributed_initialization_timeout=1)
        result = command("maxtext.train", *words, env=variables, timeout=120)
    assert result.returncode == 42 and "is taken. Start the job again" in result.stderr, result.stderr
