"""Trains the same models here, in MaxText 0.2.7 and in PyTorch, in turn, on this machine's CPU.

    python -m venv ../peer && ../peer/bin/pip install 'maxtext[tpu]==0.2.7' jax==0.12.1
    python -m venv ../torch && ../torch/bin/pip install torch transformers
    python benchmarks/train_speed.py --maxtext-python ../peer/bin/python --torch-python ../torch/bin/python

We run at our defaults. A peer runs at several settings, and its best figure in each column is the one to beat.
Steps are timed from outside, between log lines, because the seconds that MaxText logs lag its steps.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peer

TOKENS = 4096  # In a step of every model.
COMMON = (
    "run_name=benchmark hardware=cpu dataset_type=synthetic enable_checkpointing=false dtype=float32 "
    "weight_dtype=float32 base_emb_dim=256 base_num_decoder_layers=4 base_num_query_heads=4 base_num_kv_heads=4 "
    "head_dim=64 vocab_size=8192 max_target_length=512 per_device_batch_size=8"
)
DENSE = "decoder_block=llama2 base_mlp_dim=1024"
EXPERTS = "base_mlp_dim=256 base_moe_mlp_dim=256 num_experts=16 num_experts_per_tok=2"
LATENT = (
    f"model_name=deepseek3-tiny override_model_config=true {EXPERTS} base_mlp_dim=1024 first_num_dense_layers=1 "
    "q_lora_rank=96 kv_lora_rank=64 qk_nope_head_dim=64 qk_rope_head_dim=32 v_head_dim=64"
)
MODELS = {
    "dense": DENSE,
    "moe": f"decoder_block=qwen3_moe {EXPERTS} use_qk_norm=true norm_topk_prob=true",
    "wide": f"{DENSE} base_emb_dim=512 base_mlp_dim=2048 base_num_query_heads=8 base_num_kv_heads=8 vocab_size=32000 "
    "max_target_length=2048 per_device_batch_size=2",
    "bf16": f"{DENSE} dtype=bfloat16",
    "latent": LATENT,
    # The indexer has no loss here, as it has none in transformers.
    "sparse": f"{LATENT} use_indexer=true indexer_n_heads=4 indexer_head_dim=64 indexer_topk=128",
    "delta": f"decoder_block=qwen3_next {EXPERTS} gdn_num_key_heads=2 gdn_num_value_heads=4 gdn_key_head_dim=64 "
    "gdn_value_head_dim=64 partial_rotary_factor=0.25 norm_topk_prob=true shared_experts=1 "
    "inhomogeneous_layer_cycle_interval=4",
    "hybrid": f"decoder_block=olmoe3 {EXPERTS} attention_pattern=KKKG first_num_dense_layers=1 shared_experts=1",
    "mamba": "decoder_block=granite_hybrid base_mlp_dim=1024 attention_pattern=MMMG mamba_num_heads=8 "
    "mamba_state_dim=64 mamba_chunk_size=64",
    "distill": f"{DENSE} distill_temperature=2",
    "text": f"{DENSE} dataset_type=grain grain_file_type=text tokenizer_type=bytes num_epoch=99 "
    f"grain_train_files={Path(__file__).absolute().parents[1]}/docs/*.md",
}
TEACHER = "base_num_decoder_layers=8 steps=1 per_device_batch_size=1 max_target_length=8 enable_checkpointing=true"
OURS_ALONE = ("hybrid", "text")  # Neither peer has OLMoE3. Text is to be held against our own dense row.
NOT_IN_MAXTEXT = ("mamba", "distill")
FOR_DENSE = ["remat_policy=full scan_layers=true", "remat_policy=none scan_layers=false"]
FOR_MOE = [f"remat_policy=none scan_layers=false megablox=false sparse_matmul={on}" for on in ("true", "false")]


class Result(NamedTuple):
    tokens_per_second: float
    peak_mib: float
    cold_seconds: float  # To the first step.
    warm_seconds: float  # The same, with the compilation cache of the run before.


def measure(run: Callable[..., peer.Measurement], warm: bool) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        runs = [run(cache=cache) for _ in range(1 + warm)]
    speed = TOKENS / statistics.median(each.step_seconds for each in runs)
    return Result(speed, runs[0].peak_mib, runs[0].steps[0], runs[1].steps[0] if warm else float("nan"))


def saved_teacher(folder: str) -> str:
    """Saves the dense model at twice its depth, and returns the setting that names it. Only its sizes matter."""
    words = f"base.yml {COMMON} {DENSE} {TEACHER} base_output_directory={folder} jax_cache_dir=".split()
    subprocess.run([sys.executable, "-m", "maxtext.train", *words], check=True, capture_output=True)
    return f"distill_teacher_path={folder}/benchmark"


def trainers(
    model: str, options: argparse.Namespace, folder: str
) -> dict[tuple[str, str], Callable[..., peer.Measurement]]:
    teacher = saved_teacher(folder) if model == "distill" else ""
    words = f"{COMMON} {MODELS[model]} {teacher} steps={options.steps}".split()
    shared = [*{word.partition("=")[0]: word for word in words}.values()]
    found = {("ours", ""): partial(peer.ours, "train", shared)}
    with_maxtext = options.maxtext_python and model not in NOT_IN_MAXTEXT
    for settings in (FOR_MOE if EXPERTS in MODELS[model] else FOR_DENSE) if with_maxtext else ():
        theirs = [*shared, "attention=dot_product", *settings.split()]
        found["MaxText", settings] = partial(peer.maxtext, options.maxtext_python, "train", theirs)
    for settings in ("torch.compile", "eager") if options.torch_python else ():
        found["PyTorch", settings] = partial(peer.pytorch, options.torch_python, shared, settings != "eager")
    return {name: run for name, run in found.items() if name[0] == "ours" or model not in OURS_ALONE}


def matmul_gflops(size: int = 2048) -> float:
    """The best rate of a bare float32 matmul on all cores, which bounds every trainer's."""
    matrix = np.ones((size, size), np.float32)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=30)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--maxtext-python")
    parser.add_argument("--torch-python")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many runs")
    parser.add_argument("--steps", type=int, default=12, help="5 or more")
    parser.add_argument("--warm", action="store_true", help="run each again, with its compilation cache")
    options = parser.parse_args()

    print(f"A bare float32 matmul reaches {matmul_gflops():.0f} GFLOP/s.\n")
    print("| Model | Trainer | Tokens/s | Peak MiB | First step, s | With a cache |\n|---|---|--:|--:|--:|--:|")
    for model in options.model:
        runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for name, run in [*trainers(model, options, folder).items()] * options.rounds:
                runs[name].append(measure(run, options.warm))
        medians = {name: Result(*map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()}
        for name, (speed, memory, cold, warm) in medians.items():
            print(
                f"| {model} | {' '.join(name)} | {speed:,.0f} | {memory:,.0f} | {cold:.1f} | {warm:.1f} |".replace(
                    "nan", ""
                )
            )
        for other in dict.fromkeys(name for name, _ in medians if name != "ours"):
            speeds, *costs = zip(*(medians[name] for name in medians if name[0] == other), strict=True)
            ratios = (a / b for a, b in zip(medians["ours", ""], (max(speeds), *map(min, costs)), strict=True))
            print(f"| {model} | ours / {other}'s best |", *(f"{ratio:.2f} |".replace("nan", "") for ratio in ratios))
        print(end="", flush=True)


if __name__ == "__main__":
    main()
