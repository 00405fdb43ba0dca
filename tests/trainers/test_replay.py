"""PyTorch's runs, replayed through the real command."""

import json
from functools import partial

import numpy as np
import pytest

from tests.utils import replay
from tests.utils.test_helpers import GOLDENS, column, train

ON_FOUR = {"per_device_batch_size": 2}
SPLIT_ROWS = {"ici_context_parallelism": 2, "ici_tensor_sequence_parallelism": 2, "use_collective_matmul": True}

slow = partial(pytest.param, marks=pytest.mark.slow)


def assert_replays(case, rows):
    golden = json.loads((GOLDENS / "replay" / case / "expected.json").read_text())
    expected = golden["steps"]
    for name, value in golden.get("eval", {}).items():
        assert rows[-1][name] == pytest.approx(value, rel=1e-4 if name.endswith("PPL") else 2e-5), name
    for name in {"total_tokens", "total_petaflops"} & set(golden["info"]):
        assert rows[-1][f"perf/{name}"] == pytest.approx(golden["info"][name], rel=1e-12)
    for name in expected[0]:
        tolerance = (
            1e-6
            if "learning_rate" in name or "imbalance" in name
            else 1e-4
            if "norm" in name or "perplexity" in name
            else 2e-5
        )
        np.testing.assert_allclose(column(rows, name), column(expected, name), rtol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama3", {"optimizer_memory_host_offload": True}),
        ("qwen3", {"scan_layers": True, "remat_policy": "full", "attention": "dot_product", "num_vocab_tiling": 1}),
        ("gemma2", {"scan_layers": True, "per_device_batch_size": 2, "gradient_accumulation_steps": 4}),
        (
            "olmo3_masked",
            {"remat_policy": "minimal_with_context", "num_vocab_tiling": 4, "vocab_tiling_seq_major": True},
        ),
        ("qwen3_moe", {}),
        ("llama3_schedule_free", {"skip_step_on_spikes": True}),
        ("mixtral", {"sparse_matmul": False, "scan_layers": True}),
    ],
)
def test_on_one_device(case, settings, tmp_path):
    assert_replays(case, train(tmp_path, *replay.settings(GOLDENS / "replay" / case), **settings))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama3", {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "scan_layers": True}),
        slow("llama3_schedule_free", SPLIT_ROWS | {"per_device_batch_size": 0.5, "gradient_accumulation_steps": 4}),
        ("qwen3", ON_FOUR | {"num_slices": 2, "scan_layers": True, "shard_optimizer_over_data": True}),
        slow("olmo3", ON_FOUR | {"attention": "splash", "remat_policy": "minimal_offloaded", "scan_layers": True}),
        slow("mixtral", ON_FOUR | {"ici_expert_parallelism": 4, "scan_layers": True, "remat_policy": "full"}),
        slow("qwen3_moe", ON_FOUR | {"ici_tensor_parallelism": 2, "ici_pipeline_parallelism": 2}),
        ("llama3_diloco", {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "scan_layers": True}),
        slow("olmoe3_emo_ranks", ON_FOUR | {"gradient_accumulation_steps": 1} | {"ici_expert_parallelism": 2}),
    ],
)
def test_on_four_devices(case, settings, tmp_path, four_devices):
    assert_replays(case, four_devices(train, tmp_path, *replay.settings(GOLDENS / "replay" / case), **settings))
