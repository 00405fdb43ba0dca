"""A job that cannot fit is refused. The limits are made up, so the jobs stay tiny. end_to_end has real ones."""

import resource
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest

from maxtext import check, command, generate
from maxtext.errors import RunError
from maxtext.runtime import host_memory, peers
from maxtext.runtime.host_memory import Limit
from maxtext.trainers.pre_train import memory_check, remat_fallback
from maxtext.trainers.pre_train.program import Program
from tests.utils.test_helpers import program, run_arguments, tiny_config, train

# Two layers of attention, an MLP and two norms. Then the embedding, the head and the last norm.
WEIGHTS = 4 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32) + 2 * 264 * 32 + 32)
STATE, COUNTERS = 3 * WEIGHTS, 64  # With Adam's two moments, and at most so many bytes of scalars.


@pytest.fixture(autouse=True)
def nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(Program, "initial_params", lambda self: pytest.fail("the weights were allocated"))


@pytest.fixture(scope="module")
def tiny():
    return program(tiny_config())


def limit(monkeypatch, most, pool=None):
    monkeypatch.setattr(host_memory, "limits", lambda: [Limit("it has", most, pool), Limit("a looser one", 2**50)])


def test_the_state_is_counted_to_the_byte(tiny, monkeypatch):
    limit(monkeypatch, STATE + COUNTERS)
    memory_check.for_state(tiny)
    limit(monkeypatch, WEIGHTS)
    memory_check.for_weights(tiny)
    limit(monkeypatch, WEIGHTS - 1)
    with pytest.raises(RunError, match="the weights would take"):
        memory_check.for_weights(tiny)


def test_train_refuses_before_it_makes_a_file(tmp_path, monkeypatch):
    limit(monkeypatch, STATE - 1)
    with pytest.raises(RunError, match=r"optimizer's state would take .* and it has") as refusal:
        train(tmp_path)
    assert refusal.value.exit_code == 1 and not list(tmp_path.iterdir())


def test_a_batch_that_is_too_large_is_refused_before_it_is_read(tmp_path, monkeypatch):
    limit(monkeypatch, 2**20)
    with pytest.raises(RunError, match=r"a batch would take .* Lower per_device_batch_size"):
        train(tmp_path, per_device_batch_size=8192)


def test_a_step_that_is_too_large_is_refused_before_a_large_state_is_made(tmp_path, monkeypatch):
    sizes = {"argument": STATE, "output": STATE, "alias": STATE, "temp": STATE + 1}
    analysis = SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})
    compiled = SimpleNamespace(memory_analysis=lambda: analysis)
    monkeypatch.setattr(remat_fallback, "compile_train_step", lambda program: (program, compiled))
    limit(monkeypatch, 2 * STATE)
    with pytest.raises(RunError, match="a step would take"):
        train(tmp_path)


def test_generate_and_check_refuse_too(tmp_path, monkeypatch):
    limit(monkeypatch, WEIGHTS - 1)
    with pytest.raises(RunError, match="the weights would take"):
        generate.main([None, *run_arguments(tmp_path, tokenizer_type="bytes", load_parameters_path=tmp_path)])
    with pytest.raises(RunError, match="steps: The job does not fit"):
        check.main([None, *run_arguments(tmp_path)])


@pytest.mark.parametrize(("other_pool", "fits"), [("here", False), ("there", True)])
def test_processes_on_one_machine_are_counted_together(other_pool, fits, tiny, monkeypatch):
    most = 2 * WEIGHTS - 1
    limit(monkeypatch, most, "here")
    monkeypatch.setattr(peers, "gather", lambda own: [own, [[WEIGHTS, ["it has", most, other_pool]]]])
    if fits:
        memory_check.for_weights(tiny)
    else:
        with pytest.raises(RunError, match="in 2 processes"):
            memory_check.for_weights(tiny)


def test_an_accelerator_holds_its_share_and_the_host_what_is_offloaded(monkeypatch):
    def on_two_gpus(offers):
        device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": offers})
        mesh = SimpleNamespace(local_devices=[device] * 2)
        return SimpleNamespace(rules=SimpleNamespace(mesh=mesh), shapes=shapes, frozen_weights={})

    shapes = program(tiny_config(optimizer_memory_host_offload=True)).shapes
    limit(monkeypatch, 2 * 2 * WEIGHTS + COUNTERS)
    memory_check.for_state(on_two_gpus(WEIGHTS + COUNTERS))
    with pytest.raises(RunError, match="a device offers"):
        memory_check.for_state(on_two_gpus(WEIGHTS - 1))
    limit(monkeypatch, 2 * 2 * WEIGHTS - 1)
    with pytest.raises(RunError, match="it has"):
        memory_check.for_state(on_two_gpus(WEIGHTS + COUNTERS))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("listed", "files", "allowed"),
    [
        ("0::/", {}, []),
        ("0::/", {"memory.max": "max"}, []),
        ("0::/", {"memory.max": 500, "memory.swap.max": 0}, [500]),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 700, "job/memory.swap.max": "max"}, [730]),
        ("4:memory:/docker/a\n2:cpu:/b", {"memory/memory.limit_in_bytes": 900}, [930]),
    ],
)
def test_the_limits_of_the_machine_its_cgroups_and_ulimit(listed, files, allowed, tmp_path, monkeypatch):
    for name, content in (files | {"self/cgroup": listed}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    monkeypatch.setattr(host_memory.psutil, "swap_memory", lambda: SimpleNamespace(total=30))
    monkeypatch.setattr(host_memory, "_initial_usage", lambda: SimpleNamespace(vms=200, data=100))
    ulimits = {resource.RLIMIT_AS: 800, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (ulimits[kind], resource.RLIM_INFINITY))
    assert [each.bytes for each in host_memory.limits()] == [1030, *allowed, 600]


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")])
def test_any_command_that_runs_out_of_memory_says_so(error, monkeypatch):
    def main(argv):
        raise error

    for name in ("owns_process", "gc", "signal"):  # These would change the tests' own process.
        monkeypatch.setattr(command, name, Mock())
    with pytest.raises(SystemExit, match="error: The job does not fit"):
        command.run(main, [])
