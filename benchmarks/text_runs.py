"""Trains a small model for one epoch on real text, and gives its held-out losses."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROWS, LENGTH, HELD_OUT = 16, 128, 2**16
MODEL = (
    "base_emb_dim=64 base_mlp_dim=192 base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=2 head_dim=32"
)


def held_out_losses(tokens: Path, settings: str, devices: int = 1) -> dict[int, float]:
    """By the number of tokens trained on. `tokens` holds uint16 ids, of which the last are held out."""
    ids = np.fromfile(tokens, np.uint16)
    steps = (len(ids) - HELD_OUT) // (ROWS * LENGTH) // 100 * 100
    with tempfile.TemporaryDirectory() as folder:
        ids[:-HELD_OUT].tofile(f"{folder}/train.npy")
        ids[-HELD_OUT:].tofile(f"{folder}/eval.npy")
        job = (
            f"{MODEL} vocab_size={ids.max() + 1} max_target_length={LENGTH} per_device_batch_size={ROWS // devices} "
            "dataset_type=olmo_grain olmo_train_files=train.npy olmo_eval_files=eval.npy olmo_token_dtype=uint16 "
            f"steps={steps} eval_interval=100 eval_start_step=99 metrics_file=metrics.jsonl "
            f"olmo_apply_ngram_filter=false enable_checkpointing=false enable_tensorboard=false {settings}"
        )
        command = [sys.executable, "-m", "maxtext.train", "base.yml", *job.split()]
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr[-2000:])
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return {int(row["perf/total_tokens"]): row["eval/avg_loss"] for row in records if "eval/avg_loss" in row}
