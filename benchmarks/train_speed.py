"""Trains the same models here, in MaxText 0.2.7 and in PyTorch, in short turns, on this machine's CPU.

    python -m venv ../peer && ../peer/bin/pip install 'maxtext[tpu]==0.2.7' jax==0.12.1
    python -m venv ../torch && ../torch/bin/pip install torch transformers
    python benchmarks/train_speed.py --maxtext-python ../peer/bin/python --torch-python ../torch/bin/python

We run at our defaults. A peer runs at several settings, and its best figure in each column is the one to beat.
Steps are timed from outside, between log lines, because the seconds that MaxText logs lag its steps.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peer
import turns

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
OURS = ("ours", "")
OURS_ALONE = ("hybrid", "text")  # Neither peer has OLMoE3. Text is to be held against our own dense row.
NOT_IN_MAXTEXT = ("mamba", "distill")
FOR_DENSE = ["remat_policy=full scan_layers=true", "remat_policy=none scan_layers=false"]
FOR_MOE = [f"remat_policy=none scan_layers=false megablox=false sparse_matmul={on}" for on in ("true", "false")]


def saved_teacher(folder: str) -> str:
    """Saves the dense model at twice its depth, and returns the setting that names it. Only its sizes matter."""
    words = f"base.yml {COMMON} {DENSE} {TEACHER} base_output_directory={folder} jax_cache_dir=".split()
    subprocess.run([sys.executable, "-m", "maxtext.train", *words], check=True, capture_output=True)
    return f"distill_teacher_path={folder}/benchmark"


def trainers(
    model: str, options: argparse.Namespace, folder: str
) -> dict[tuple[str, str], Callable[..., peer.Command]]:
    teacher = saved_teacher(folder) if model == "distill" else ""
    words = f"{COMMON} {MODELS[model]} {teacher} steps={turns.steps_needed(options.rounds)}".split()
    shared = [*{word.partition("=")[0]: word for word in words}.values()]
    found = {OURS: partial(peer.ours, "train", [*shared, "hung_step_timeout=0"])}  # A pause is no hang.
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


def report(model: str, options: argparse.Namespace) -> None:
    """Prints a row for each trainer of a model, and one with our ratios to each peer."""
    with tempfile.TemporaryDirectory() as folder:
        found = enumerate(trainers(model, options, folder).items())
        commands = {name: command(cache=f"{folder}/cache-{number}") for number, (name, command) in found}
        timings = turns.in_turns(commands, options.rounds)
        again = turns.in_turns(commands, rounds=0) if options.warm else {}
    speeds = {name: TOKENS / statistics.median(timing.step_seconds) for name, timing in timings.items()}
    costs = {
        name: (timing.peak_mib, timing.first_step_seconds, again[name].first_step_seconds if again else math.nan)
        for name, timing in timings.items()
    }

    def row(*cells: str) -> None:
        print(f"| {model} |", *(f"{'' if cell == 'nan' else cell} |" for cell in cells), flush=True)

    for name, (memory, cold, warm) in costs.items():
        row(" ".join(name), f"{speeds[name]:,.0f}", f"{memory:,.0f}", f"{cold:.1f}", f"{warm:.1f}")
    for other in dict.fromkeys(name for name, _ in timings if name != "ours"):
        names = [name for name in timings if name[0] == other]
        least = map(min, zip(*(costs[name] for name in names), strict=True))
        ratios = (f"{a / b:.2f}" for a, b in zip(costs[OURS], least, strict=True))
        row(
            f"ours / {other}'s best", turns.speedup(timings[OURS], timings[max(names, key=speeds.__getitem__)]), *ratios
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--maxtext-python")
    parser.add_argument("--torch-python")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=9, help="in each, every trainer has a turn of three steps")
    parser.add_argument("--warm", action="store_true", help="start each again, with its compilation cache")
    options = parser.parse_args()
    if options.rounds < turns.FEWEST_ROUNDS:
        parser.error(f"--rounds must be {turns.FEWEST_ROUNDS} or more, for a 95% interval")

    print(f"A bare float32 matmul reaches {matmul_gflops():.0f} GFLOP/s.\n")
    print("| Model | Trainer | Tokens/s | Peak MiB | First step, s | With a cache |\n|---|---|--:|--:|--:|--:|")
    for model in options.model:
        report(model, options)


if __name__ == "__main__":
    main()
