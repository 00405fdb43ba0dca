"""Checks that `maxtext check` finds planted faults, works on meshes and two hosts, and compiles for GPUs."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from maxtext.check import main
from maxtext.errors import RunError
from maxtext.trainers.pre_train import kernel_check
from maxtext.trainers.pre_train.compiled_step import TrainStep
from maxtext.trainers.pre_train.kernel_comparison import compare
from tests.utils import faults
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import command, program, run_arguments, text_settings, tiny_config

pytestmark = pytest.mark.optimized
ROOT = Path(__file__).parents[1]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
BFLOAT16 = {"dtype": "bfloat16", "matmul_precision": "default", "max_segments_per_seq": 4}
LOCAL = {"attention_pattern": "L", "sliding_window_size": 1024, "max_target_length": 2048, "head_dim": 64}
CHECK = "import sys, maxtext.check, maxtext.command; maxtext.command.run(maxtext.check.main, sys.argv[3:])"
SECOND_HOST_IS_WRONG = """
import jax, jax.numpy as jnp
from tests.utils import faults
faults.plant(setattr, "attention", faults.on_result(lambda x: jnp.where(jax.lax.axis_index("fsdp") == 1, 1.2 * x, x)))
"""
WRONG_PERMUTE = "import jax; jax.lax.ppermute = lambda x, axis, pairs: x\n"


@pytest.mark.parametrize(
    ("name", "place", "fault", "settings"),
    [
        ("attention", "attention", faults.window_too_long, LOCAL),
        ("attention", "attention", faults.window_too_short, LOCAL),
        ("attention", "attention", faults.ignores_cap, {"attn_logits_soft_cap": 50, "head_dim": 256}),
        ("attention", "attention", faults.one_nan, {}),
        ("attention", "attention", faults.crashes, {}),
        (
            "delta rule",
            "delta_rule",
            lambda right: lambda *x: right(*x[:5], x[5] if x[6].delta_chunk == 1 else None, x[6]),
            {"attention_pattern": "K"},
        ),
        ("projections", "projection", faults.too_large, {"quantization": "fp8_full"}),
        ("projections", "projection", faults.wrong_gradient, {"quantization": "int8"}),
        ("grouped matmul", "grouped_matmul", faults.wrong_gradient, EXPERTS | {"quantization": "fp8"}),
        ("loss", "loss", faults.wrong_gradient, {"final_logits_soft_cap": 30, "z_loss_multiplier": 1e-3}),
    ],
)
def test_a_right_kernel_passes_and_a_subtly_wrong_one_fails(name, place, fault, settings, monkeypatch):
    built = program(tiny_config(**BFLOAT16 | settings))
    (trial,) = (trial for trial in kernel_check.trials(built) if name in trial.name)
    assert (right := compare(trial, built)).passed, right
    faults.plant(monkeypatch.setattr, place, fault)
    wrong = compare(trial, built)
    assert not wrong.passed and "does not compile" not in wrong.detail, wrong


def test_a_step_whose_last_bit_varies_fails(tmp_path, monkeypatch):
    run, calls = TrainStep.__call__, itertools.count()

    def varying(self, state, batch):
        state, metrics = run(self, state, batch)
        table = state.params["embedding"]
        flipped = table.at[3, 5].set((table[3, 5].view("uint32") ^ next(calls) % 2).view("float32"))
        return state.replace(params=state.params | {"embedding": jax.device_put(flipped, table.sharding)}), metrics

    monkeypatch.setattr(TrainStep, "__call__", varying)
    with pytest.raises(RunError, match=r"different bits in 1 array\(s\), such as state/params/embedding"):
        main([None, *run_arguments(tmp_path)])


def test_a_step_that_is_not_finite_fails(tmp_path):
    with pytest.raises(RunError, match=r"steps: learning/\w+ is (nan|inf) at step"):
        main([None, *run_arguments(tmp_path, learning_rate=1e30, report_file=tmp_path / "r.json")])
    assert json.loads((tmp_path / "r.json").read_text())["passed"] is False


@pytest.mark.parametrize(
    "settings",
    [
        EXPERTS | {"ici_expert_parallelism": 2, "ici_pipeline_parallelism": 2},
        {"attention_pattern": "KG", "ici_context_parallelism": 2, "ici_tensor_parallelism": 2},
        {"enable_diloco": True, "ici_diloco_parallelism": 2, "attention": "splash"},
    ],
)
def test_it_passes_on_a_mesh(settings, tmp_path):
    words = run_arguments(tmp_path, **BFLOAT16 | settings)
    result = command("maxtext.check", *words, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})
    assert result.returncode == 0 and result.stdout.count("collectives over") == 2, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("planted", "code", "words"),
    [
        ("", 0, "collectives over fsdp 2"),
        (SECOND_HOST_IS_WRONG, 1, "Set attention=dot_product"),
        (WRONG_PERMUTE, 1, "permute is wrong on device"),
    ],
    ids=["sound", "kernel", "collective"],
)
def test_two_hosts_agree(planted, code, words, tmp_path):
    settings = run_arguments(tmp_path / "out", report_file=tmp_path / "r.json", **text_settings(tmp_path))
    with Hosts(2, settings, tmp_path / "logs", prefix=[sys.executable, "-c", planted + CHECK], cwd=ROOT) as hosts:
        assert hosts.codes() == [code, code], hosts.outputs()
        assert words in hosts.output() and "Traceback" not in hosts.outputs(), hosts.outputs()
    assert json.loads((tmp_path / "r.json").read_text())["passed"] == (code == 0)
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".*"))


COMPILE = """
import sys
from maxtext.configs.pyconfig import initialize
from maxtext.runtime.topologies import described_devices
from maxtext.specs.hardware import topology
from maxtext.trainers.pre_train.kernel_comparison import traced
from maxtext.trainers.pre_train import kernel_check
from maxtext.trainers.pre_train.driver_stand_ins import described_gpu
from maxtext.trainers.pre_train.program import Program

devices = described_devices(topology("h100-8"), 1)
program = Program(initialize(sys.argv), devices, 1)
for trial in kernel_check.trials(program):
    with described_gpu(devices[0]):
        compiled = program.compile(traced(trial, program).lower())
    print(trial.name, "mosaic_gpu" in compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, sep="|")
"""


@pytest.mark.needs_cuda
@pytest.mark.parametrize("job", ["model_name=gemma2-9b", "model_name=qwen3-30b-a3b ici_expert_parallelism=8"])
def test_the_trials_compile_for_h100s_with_the_real_kernels_in_little_memory(job):
    sizes = "max_target_length=16384 per_device_batch_size=1 max_segments_per_seq=8"
    result = subprocess.run([sys.executable, "-c", COMPILE, *f"{job} {sizes}".split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    print(result.stdout)
    for name, mosaic, memory in (line.split("|") for line in result.stdout.splitlines()):
        assert (mosaic == "True") == (name != "tiled loss") and int(memory) < 4 * 2**30, name
