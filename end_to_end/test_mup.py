"""Checks that under muP neither the activations' size nor the best rate depends on the width. -s shows the figures."""

import json
import subprocess
import sys

import pytest

from tests.utils.test_helpers import CONFIGS, command
from tests.utils.widths import MUON, ROUTED, check_coordinates

RATES = [0.002 * 2**power for power in range(6)]


@pytest.mark.on_request("each trains at several widths", except_for=["{'opt_type': 'schedule_free_adamw'}"])
@pytest.mark.parametrize(
    "settings",
    [
        ROUTED,
        MUON,
        MUON | ROUTED,
        {"logits_via_embedding": True, "init_std": 0.1},
        {"opt_type": "schedule_free_adamw"},
    ],
    ids=str,
)
def test_coordinates(settings):
    check_coordinates(**settings)


def best_rates(folder, *settings):
    """Sweeps the learning rate at three widths, and returns the best rate for each width."""
    job = f"grain_train_files={folder}/train.jsonl grain_eval_files={folder}/held_out.jsonl enable_checkpointing=false"
    job += " opt_type=adamw steps=150 max_target_length=64 per_device_batch_size=8 eval_interval=1000 head_dim=16"
    sizes = "base_emb_dim:base_mlp_dim:base_num_query_heads:base_num_kv_heads="
    sizes += ",".join(f"{width}:{3 * width}:{width // 16}:{width // 16}" for width in (32, 96, 256))
    grid = "--over", sizes, "--over", f"learning_rate={','.join(map(str, RATES))}"
    outputs = f"base_output_directory={folder}", f"report_file={folder}/sweep.json"
    result = command("maxtext.sweep", CONFIGS / "runs/quickstart.yml", *job.split(), *settings, *outputs, *grid)
    assert result.returncode == 0, result.stderr[-2000:]
    print(result.stdout)
    runs = json.loads((folder / "sweep.json").read_text())["runs"]
    return {run["settings"]["base_emb_dim"]: run["settings"]["learning_rate"] for run in reversed(runs)}


@pytest.mark.optimized
@pytest.mark.on_request("trains 36 models")
def test_the_best_rate_stays_put(tmp_path):
    subprocess.run([sys.executable, CONFIGS.parent / "scripts/sample_text.py", tmp_path], check=True)
    mup, standard = best_rates(tmp_path, "parametrization=mup", "mup_base_emb_dim=32"), best_rates(tmp_path)
    print(mup, standard)
    assert max(mup.values()) <= 2 * min(mup.values())  # One step of the grid.
    assert standard[256] <= standard[32] / 4
