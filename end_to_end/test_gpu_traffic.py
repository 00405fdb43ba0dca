"""Holds four H100 jobs to their budgets of memory traffic and launches. It needs the cuda extra, and no GPU.

The layers are scanned, so each compiles at its full depth in the time that a shallow model would take.
"""

import json
from typing import NamedTuple

import pytest

from end_to_end.test_gpu_programs import GIB, TEXT, compiled
from maxtext import plan

pytestmark = pytest.mark.needs_cuda


class Budget(NamedTuple):
    settings: str
    gigabytes: int  # Outside matmuls.
    launches: int
    peak_gib: float  # This and the FLOPs are those of version 0.1.0, which a change may exceed by 5%.
    matmul_flops: float


ONE_SEQUENCE = "compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192"
EXPERTS = "compile_topology=h100-32 ici_expert_parallelism=8 dcn_fsdp_parallelism=4 dcn_data_parallelism=1"
BUDGETS = {
    "llama3.1-8b": Budget(ONE_SEQUENCE, 250, 3300, 40.72, 2.951e15),
    "qwen3-0.6b": Budget(
        "compile_topology=h100-1 per_device_batch_size=16 max_target_length=2048", 250, 3200, 34.86, 1.172e14
    ),
    "qwen3-30b-a3b": Budget(f"{EXPERTS} per_device_batch_size=2 max_target_length=4096", 450, 9000, 41.51, 1.941e15),
    "qwen3.5-9b": Budget(ONE_SEQUENCE, 500, 15000, 49.33, 3.167e15),
}


@pytest.mark.parametrize("model", BUDGETS)
def test_the_step_keeps_to_its_budget_and_the_plan_agrees(model, tmp_path):
    budget = BUDGETS[model]
    report, _ = compiled(tmp_path, f"model_name={model} {budget.settings}")
    assert report["bytes_outside_matmuls"] <= budget.gigabytes * 1e9
    assert report["kernel_launches"] <= budget.launches
    assert report["peak_bytes_per_device"] <= 1.05 * budget.peak_gib * GIB
    assert report["matmul_flops_per_step"] <= 1.05 * budget.matmul_flops
    assert (report["bytes_between_nodes"] > 0) == ("h100-32" in budget.settings)

    plan.main([None, *f"{TEXT} model_name={model} {budget.settings} report_file={tmp_path}/plan.json".split()])
    planned = json.loads((tmp_path / "plan.json").read_text())
    for figure in ("bytes_outside_matmuls", "kernel_launches", "bytes_between_nodes"):
        assert planned[figure] == pytest.approx(report[figure], rel=0.2), figure
    assert planned["mfu"] < report["mfu_ceiling"]


@pytest.mark.on_request("it compiles a full model twice")
def test_the_layers_metrics_add_under_a_hundredth_to_the_traffic(tmp_path):
    job = f"model_name=llama3.1-8b {ONE_SEQUENCE} record_internal_nn_metrics="
    off, on = (compiled(tmp_path, job + key)[0]["bytes_outside_matmuls"] for key in "01")
    assert on < 1.01 * off
