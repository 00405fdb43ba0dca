"""Checks the bytes that experts move in a step compiled for H100s. It needs the cuda extra, and no GPU."""

import re

import pytest

from end_to_end.test_gpu_programs import SHALLOW, SMALL, calls, compiled, kernels, sent

pytestmark = pytest.mark.needs_cuda
QWEN = f"model_name=qwen3-30b-a3b {SHALLOW} per_device_batch_size=2 max_target_length=4096 ici_expert_parallelism=8"


def written(text, shape):
    """Returns the kinds of instruction outside fusions that write a bfloat16 array of this shape."""
    outside = "".join(body for body in re.split(r"^(?=%|ENTRY)", text, flags=re.M) if not re.match("%(fus|wrap)", body))
    return set(re.findall(rf"%([a-z_\-]+)\S* = bf16\[{shape}\]\S* (?:fusion|copy)\(", outside))


def test_the_dispatch_buffer_is_never_filled_copied_added_or_transposed(tmp_path):
    report, text = compiled(tmp_path, f"{QWEN} remat_policy=full")
    rows = 2 * 4096 * 8 * 3 // 2
    assert written(text, f"{rows},2048") == {"loop_dynamic_update_slice_fusion"}  # One tile is cleared.
    assert f"bf16[2048,{rows}]" not in text
    assert calls(report, "ragged-all-to-all")["expert"] == 2 * (5 + 3)  # Of rows, and of their weights.
    # The first round, and the loop of further ones. Each has two matmuls forward, one again and two backward.
    assert (kernels(text)["ragged_dot"], kernels(text)["ragged_contracting"]) == (2 * 5, 2 * 2)


def test_a_token_crosses_to_each_node_once(tmp_path):
    mesh = "compile_topology_num_slices=4 ici_expert_parallelism=8 dcn_expert_parallelism=4 dcn_data_parallelism=1"
    report, _ = compiled(tmp_path, f"{SMALL} {mesh} num_experts=64 num_experts_per_tok=8 remat_policy=full")
    row, choices = 2 * 256, 4 * 8  # Bytes. Rows cross five times, weights three times, and choices twice.
    crossing = 2 * (2 * 512) * 4 * (5 * row + 5 * choices)  # Layers, tokens and nodes.
    assert sent(report, "all-to-all", "expert") == pytest.approx(crossing, 0.1)
    assert sent(report, "ragged-all-to-all", "expert")
