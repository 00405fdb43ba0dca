"""Faults at start-up, in the words of JAX and of its runtimes. No clock runs: a pause only moves a counter."""

import socket
from types import SimpleNamespace

import jax
import pytest
import tenacity

from maxtext.errors import InputError, Unavailable
from maxtext.runtime import cluster, compilation_cache, gpus, hosts, joining, peers
from tests.utils.test_helpers import tiny_config

TPU = "Unable to initialize backend 'tpu': {} (set JAX_PLATFORMS='' to automatically choose an available backend)"
BUSY = TPU.format("UNKNOWN: TPU initialization failed: open(/dev/vfio/1): Device or resource busy")
CUDA = "Unable to initialize backend 'cuda': {}"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(tenacity, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=slept.append))
    monkeypatch.setattr(peers, "exit_on_abort", lambda: None)
    monkeypatch.setattr(jax.extend.backend, "clear_backends", lambda: slept.append(0))
    return slept


def failing(errors, result=None):
    """Returns a function that raises each of these in turn, and then works."""
    left = iter(errors)

    def call(*arguments, **options):
        if error := next(left, None):
            raise error
        return result

    return call


def start():
    return hosts.start(tiny_config(jax_distributed_initialization_timeout=20))


def join(monkeypatch, errors, rank=1, port=1):
    monkeypatch.setattr(cluster, "detect", lambda: cluster.Membership("NNODES", f"127.0.0.1:{port}", 2, rank))
    monkeypatch.setattr(jax.distributed, "initialize", failing(errors))
    return start()


def open_devices(monkeypatch, messages):
    monkeypatch.setattr(joining, "join", lambda config: None)
    monkeypatch.setattr(hosts, "has_tpu", lambda: "'tpu'" in messages[0])
    monkeypatch.setattr(gpus, "expected", lambda hardware: "'cuda'" in messages[0])
    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", failing(map(RuntimeError, messages), jax.devices()))
        return start()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to recognize coordinator address first"),
        ConnectionError("Max retries exceeded with url: /computeMetadata/v1/instance/attributes/tpu-env"),
        ValueError("TPU process addresses file is empty: /etc/addresses"),
    ],
)
def test_joining_is_tried_again_and_then_exits_42(error, monkeypatch, pauses, capsys):
    assert join(monkeypatch, [error] * 4) == jax.devices()
    assert sum(pauses) == 20 and capsys.readouterr().err.count("Trying again") == 1
    with pytest.raises(Unavailable, match=f"{error}. Start the job again") as raised:
        join(monkeypatch, [error] * 5)
    assert raised.value.exit_code == 42


def test_a_connection_that_timed_out_is_not_made_twice(monkeypatch):
    with pytest.raises(Unavailable, match="did not join: DEADLINE_EXCEEDED"):
        join(monkeypatch, [jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out")])


@pytest.mark.parametrize(
    "error",
    [
        ValueError("coordinator_address should be defined."),
        RuntimeError("jax.distributed.initialize() must be called before any JAX calls"),
    ],
)
def test_a_job_that_can_never_join_is_refused_at_once(error, monkeypatch, pauses):
    with pytest.raises(InputError, match="NNODES describes a job that cannot start"):
        join(monkeypatch, [error])
    assert not pauses


def test_the_first_host_waits_for_its_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        port = earlier.getsockname()[1]
        with pytest.raises(Unavailable, match=f"port {port} is taken"):
            join(monkeypatch, [], rank=0, port=port)
        monkeypatch.setattr(tenacity.nap.time, "sleep", lambda seconds: earlier.close())
        assert join(monkeypatch, [], rank=0, port=port)


@pytest.mark.parametrize(
    "message",
    [
        BUSY,
        TPU.format("ABORTED: The TPU is already in use by process with pid 7"),
        CUDA.format("INTERNAL: no supported devices found for platform CUDA"),
        CUDA.format("operation cuInit(0) failed: CUDA_ERROR_SYSTEM_NOT_READY"),
        CUDA.format("DEADLINE_EXCEEDED: GetKeyValue() timed out"),
    ],
)
def test_busy_devices_are_tried_again_and_then_exit_42(message, monkeypatch, pauses):
    assert open_devices(monkeypatch, [message] * 2) == jax.devices()
    assert pauses == [5, 0, 5, 0]  # The backends that did start are cleared before each new try.
    with pytest.raises(Unavailable, match="another process that holds them") as raised:
        open_devices(monkeypatch, [message, *["Unknown backend"] * 4])
    assert message.partition(" (set")[0] in str(raised.value) and "JAX_PLATFORMS" not in str(raised.value)


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        (TPU.format("INTERNAL: Failed to open libtpu.so"), "Install the tpu"),
        (TPU.format("UNKNOWN: TPU initialization failed: open(/dev/accel0): Permission denied"), "may not open"),
        ("TPU initialization failed: No jellyfish device found", "no such device"),  # On a machine that has none.
    ],
)
def test_devices_that_can_never_start_are_refused_at_once(message, fix, monkeypatch, pauses):
    with pytest.raises(InputError, match=fix):
        open_devices(monkeypatch, [message])
    assert not pauses


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered", Unavailable),
        ("UNAVAILABLE: the device was lost", Unavailable),
        ("INVALID_ARGUMENT: the shapes differ", jax.errors.JaxRuntimeError),
    ],
)
def test_a_lone_hosts_hardware_fault_exits_42_too(message, raised):
    with pytest.raises(raised, match=message), peers.ending_on_peer_failure():
        raise jax.errors.JaxRuntimeError(message)


@pytest.mark.parametrize(
    ("platform", "several", "cached"), [("gpu", True, False), ("tpu", True, True), ("gpu", False, True)]
)
def test_processes_that_compile_together_use_no_cache(platform, several, cached, monkeypatch):
    devices, folders = [SimpleNamespace(platform=platform, process_index=host) for host in (0, 1)], []
    monkeypatch.setattr(hosts, "_devices", lambda config: devices)
    monkeypatch.setattr(peers, "is_multi_process", lambda: several)
    monkeypatch.setattr(compilation_cache, "use", folders.append)
    start()
    assert folders == ["~/jax_cache" if cached else ""]
