"""Has MaxText 0.2.7 train tiny models, and keeps a checkpoint from the middle of each run, with its batch and losses.

Usage: python -m end_to_end.maxtext_checkpoints MAXTEXT_PYTHON FOLDER [ARCHIVE]

MAXTEXT_PYTHON is that of an environment with maxtext[tpu]==0.2.7. Cases that FOLDER has already are left as they are.
ARCHIVE is tests/goldens/maxtext.tar.xz, to renew the cases that the quick tests use.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.peer import ISOLATED, MAXTEXT_KEYS, OFFLINE

SAVED_STEP = 2
COMMON = {
    "override_model_config": True,
    "base_emb_dim": 8,
    "base_mlp_dim": 12,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "vocab_size": 32,
    "max_target_length": 31,
    "per_device_batch_size": 4,
    "dtype": "float32",
    "matmul_precision": "highest",
    "learning_rate": 0.03,
    "steps": 6,
    "enable_tensorboard": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 12}
GEMMA = {"sliding_window_size": 7, "attn_logits_soft_cap": 2.0, "final_logits_soft_cap": 3.0}
OLMO = {"base_num_decoder_layers": 8, "base_num_query_heads": 2, "base_num_kv_heads": 1, "sliding_window_size": 7}
# For each family: the settings of both programs, then those of MaxText alone, then ours.
FAMILIES = {
    "llama3.1": ({"model_name": "llama3.1-8b"}, {}, {}),
    "mistral": ({"model_name": "mistral-7b"}, {}, {}),
    "qwen3": ({"model_name": "qwen3-0.6b"}, {}, {}),
    "qwen3_moe": ({"model_name": "qwen3-30b-a3b", "rope_max_timescale": 1_000_000, **EXPERTS}, {}, {}),
    "mixtral": ({"model_name": "mixtral-8x7b", **EXPERTS}, {}, {}),
    "gemma2": ({"model_name": "gemma2-2b", **GEMMA}, {}, {"base_num_decoder_layers": 4}),
    "olmo3": ({"model_name": "olmo3-7b", **OLMO}, {}, {"local_rope_scaling": True}),
}
CASES = {
    f"{family}-{'scanned' if scanned else 'unscanned'}": (both, theirs | {"scan_layers": scanned}, ours)
    for family, (both, theirs, ours) in FAMILIES.items()
    for scanned in (True, False)
} | {
    "llama2-spikes": ({"skip_step_on_spikes": True, "logits_via_embedding": True}, {"param_scan_axis": 0}, {}),
    "llama2-zarr2": ({}, {"checkpoint_storage_use_ocdbt": False, "checkpoint_storage_use_zarr3": False}, {}),
    "llama2-mtp": ({"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.7}, {}, {}),
    "llama2-mtp-normed": ({"mtp_num_layers": 1, "mtp_norm_main_hidden_state": True}, {"scan_layers": False}, {}),
    "llama2-masked": ({"adamw_mask": "['.*norm.*']", "mu_dtype": "bfloat16"}, {}, {}),
}
QUICK = ("llama3.1-scanned", "qwen3_moe-unscanned", "gemma2-scanned", "llama2-spikes")
PEER_KEYS = {
    "hardware": "cpu",
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "packing": False,
    "sparse_matmul": False,
    "megablox": False,
    "enable_checkpointing": True,
    "async_checkpointing": False,
    "checkpoint_period": SAVED_STEP,
}
# One process trains every case. MaxText's synthetic data is this one batch at each step.
DRIVER = """
import json, pathlib, sys, jax, maxtext
from maxtext.trainers.pre_train.train import main
runs, rows, length, vocabulary = json.loads(sys.argv[1])
tokens = jax.random.randint(jax.random.key(0, impl="threefry2x32"), (rows, length + 1), 0, vocabulary, "int32")
pathlib.Path("tokens.json").write_text(json.dumps(tokens.tolist()))
for words in runs:
    main(["train", str(pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"), *words])
"""


def make(python: str, folder: Path) -> None:
    """Has MaxText train each case that `folder` lacks, into a run folder with one checkpoint and a case.json."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in CASES if not (folder / name / "case.json").exists()]
    for name in missing:
        shutil.rmtree(folder / name, ignore_errors=True)
    sizes = [COMMON[key] for key in ("per_device_batch_size", "max_target_length", "vocab_size")]
    job = json.dumps([[_arguments(folder, name) for name in missing], *sizes])
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")}
    command = [*ISOLATED, str(Path(python).absolute()), "-c", DRIVER, job]
    with (folder / "maxtext.log").open("w") as log:
        failed = missing and subprocess.call(command, cwd=folder, env=variables | OFFLINE, stdout=log, stderr=log)
    for name in missing:
        if (folder / name / "checkpoints" / str(COMMON["steps"] - 1)).exists():
            _tidy(folder, name)
    if failed:
        sys.exit(f"MaxText failed. See {folder / 'maxtext.log'}.")


def _arguments(folder: Path, name: str) -> list[str]:
    both, theirs, _ = CASES[name]
    outputs = {"run_name": name, "base_output_directory": folder, "metrics_file": folder / f"{name}.jsonl"}
    settings = COMMON | PEER_KEYS | both | theirs | outputs | {"jax_cache_dir": folder / "cache"}
    return [*(f"{key}={value}" for key, value in settings.items()), *MAXTEXT_KEYS]


def _tidy(folder: Path, name: str) -> None:
    run, (both, _, ours) = folder / name, CASES[name]
    for path in [*run.glob("*"), *run.glob("checkpoints/*")]:
        if path.name not in ("checkpoints", str(SAVED_STEP)):
            shutil.rmtree(path)
    for path in run.rglob("commit_success.txt"):
        path.write_text("")  # It names the folder.
    records = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    losses = {int(record["step"]): record["learning/loss"] for record in records}
    case = {
        "settings": COMMON | both | ours,
        "tokens": json.loads((folder / "tokens.json").read_text()),
        "losses": [losses[step] for step in range(SAVED_STEP + 1, COMMON["steps"])],
    }
    (run / "case.json").write_text(json.dumps(case))


def pack(folder: Path, archive: str) -> None:
    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as file:
        for name in QUICK:
            file.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]).absolute())
    for archive in sys.argv[3:]:
        pack(Path(sys.argv[2]), archive)
