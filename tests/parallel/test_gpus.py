"""A machine with GPUs, as far as files and variables show one. JAX has none here, as when it cannot use them."""

import logging
import os
from types import SimpleNamespace

import jax
import pytest

from maxtext.errors import InputError
from maxtext.runtime import determinism, gpus, hosts, peers
from maxtext.specs.hardware import GIB, SHARE_VARIABLES, chip_of, chips
from tests.utils.test_helpers import tiny_config

OLD, NEW = SHARE_VARIABLES


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in (OLD, NEW, "CUDA_VISIBLE_DEVICES", *determinism.VARIABLES, *gpus.SPLITTING_THE_POOL):
        monkeypatch.setenv(name, "")  # So that it is put back.
        monkeypatch.delenv(name)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns a function that sets the driver's version and the plugin that is installed."""
    cpus = jax.devices("cpu")

    def devices(backend=None):
        if backend == "gpu":
            logger, error = logging.getLogger("jax._src.xla_bridge"), RuntimeError("cuInit(0) failed")
            logger.error("Exception when calling %s.initialize()", "jax_plugins.xla_cuda13", exc_info=error)
            raise RuntimeError("Unknown backend: 'gpu' requested")
        return cpus

    def install(driver="580.65.06", plugin="jax_cuda13_plugin", platforms=None):
        (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun Jul 27\n")
        monkeypatch.setattr(gpus, "find_spec", lambda name: name == plugin)
        monkeypatch.setattr(
            gpus, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=platforms), __version__=1)
        )

    monkeypatch.setattr(jax, "devices", devices)
    monkeypatch.setattr(gpus, "glob", SimpleNamespace(glob=lambda pattern: ["/dev/nvidia3"]))
    monkeypatch.setattr(gpus, "DRIVER_VERSION", tmp_path / "version")
    return install


@pytest.mark.parametrize(
    ("state", "hardware", "message"),
    [
        ({"plugin": None}, "auto", r"plugin is missing.*jax\[cuda13\]"),
        ({"driver": "550.54.15"}, "auto", r"driver 580 or newer, and this is 550\.54\.15"),
        ({"driver": "550.54.15", "platforms": "cuda,cpu"}, "gpu_multiprocess", "driver 580 or newer, and this is"),
        ({"driver": "550.54.15", "plugin": "jax_cuda12_plugin"}, "gpu", r"cuInit\(0\) failed"),
        ({}, "auto", r"cuInit\(0\) failed"),
    ],
)
def test_a_gpu_that_jax_cannot_use_is_an_error(state, hardware, message, machine, caplog):
    machine(**state)
    with pytest.raises(InputError, match=f"cannot use this machine's GPU.*{message}.*hardware=cpu"):
        hosts.start(tiny_config(hardware=hardware))
    assert not caplog.records  # JAX's traceback.


@pytest.mark.parametrize(
    ("hardware", "platforms", "visible"),
    [("cpu", None, "0"), ("auto", "cpu", "0"), ("auto", None, ""), ("auto", None, "-1")],
)
def test_the_cpu_can_be_asked_for(hardware, platforms, visible, machine, monkeypatch):
    machine(platforms=platforms)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hosts.start(tiny_config(hardware=hardware))[0].platform == "cpu"


@pytest.mark.parametrize(("given", "share"), [({}, 0.9), ({OLD: ".5"}, 0.5), ({NEW: "0.95"}, 0.95)])
def test_jax_starts_with_the_share_that_the_planner_counts_on(given, share, monkeypatch):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert chips()["h100"].usable_bytes == pytest.approx(share * 79.6 * GIB)
    assert chips()["v5p"].usable_bytes == 95 * GIB
    seen, devices = [], jax.devices()
    monkeypatch.setattr(jax, "devices", lambda backend: seen.append(dict(os.environ)) or devices)
    hosts.start(tiny_config())
    assert [float(seen[0][name]) for name in SHARE_VARIABLES if name in seen[0]] == [share]


@pytest.mark.parametrize(("given", "message"), [({OLD: "90%"}, "a fraction"), ({OLD: ".5", NEW: ".5"}, "Unset one")])
def test_a_bad_share(given, message, machine, monkeypatch):
    machine()
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        hosts.start(tiny_config())


@pytest.fixture
def started(machine, monkeypatch):
    """Returns a function that starts a job on a working GPU, and returns the environment that JAX saw."""
    machine()
    seen, gpu = [], SimpleNamespace(platform="gpu", process_index=0)
    monkeypatch.setattr(jax, "devices", lambda backend: seen.append(dict(os.environ)) or [gpu])
    return lambda **settings: hosts.start(tiny_config(**settings)) and seen[-1]


@pytest.mark.parametrize(("deterministic", "value"), [(True, "0"), (False, None)])
def test_nccl_and_transformer_engine_add_in_a_fixed_order(deterministic, value, started):
    seen = started(deterministic=deterministic)
    assert seen.get("NCCL_NVLS_ENABLE") == seen.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == value


def test_what_defeats_determinism_is_named(started, monkeypatch, capsys):
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    assert started()["NCCL_NVLS_ENABLE"] == "1"
    said = "".join(capsys.readouterr())
    assert "NCCL_NVLS_ENABLE=1 is set" in said and "JAX had started" in said
    flags = "--xla_gpu_autotune_level=4 --xla_gpu_shard_autotuning --xla_gpu_enable_triton_gemm=False --xla_other=1"
    assert determinism.overridden(flags) == ["xla_gpu_autotune_level", "xla_gpu_shard_autotuning"]


@pytest.mark.parametrize(("visible", "kept"), [("0", True), ("0,1", False)])
@pytest.mark.parametrize(("name", "value"), [("PREALLOCATE", "False"), ("ALLOCATOR", "cuda_async")])
def test_several_gpus_have_one_pool_for_all_of_a_step(name, value, visible, kept, started, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name}", value)
    assert (f"XLA_PYTHON_CLIENT_{name}" in started()) == kept
    assert (f"{name}={value}" in "".join(capsys.readouterr())) != kept


def test_the_smallest_gpu_of_any_host_counts(monkeypatch):
    def gpu(host, limit):
        return SimpleNamespace(platform="gpu", process_index=host, memory_stats=lambda: {"bytes_limit": limit})

    assert gpus.offered_bytes([gpu(1, 1), gpu(0, 9), gpu(0, 8)]) == 8  # Another host's cannot be asked.
    monkeypatch.setattr(peers, "gather", lambda own: [own, 7])
    assert gpus.offered_bytes([gpu(0, 8)]) == 7


def test_gpus_are_known_by_the_names_that_their_drivers_give():
    kinds = {"A100-SXM4-40GB": 80, "A100-SXM4-80GB": 80, "H200": 90, "GB200": 100, "B300 SXM6 AC": 103}
    for kind, capability in kinds.items():
        chip = chip_of(f"NVIDIA {kind}")
        assert chip.compute_capability == capability and chip.flags and chip.compiler_name in chip.device_kinds
