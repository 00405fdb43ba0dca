"""This checkout beside another, such as the last release's: the CPU's step, and the compiled step's memory.

    git worktree add ../release a76cac7
    python benchmarks/against_checkout.py ../release --model olmo3-7b olmo35-tiny

The two take turns. A figure is the median over rounds of each run's median step. --job adds ours through maxtext.Job.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import train_speed

SHRUNK = f"{train_speed.COMMON} override_model_config=true base_num_decoder_layers=16 per_device_batch_size=2"
SHRUNK += " base_mlp_dim=1024 tokenizer_type=bytes scan_layers=true remat_policy=full"
MODELS = {name: f"{train_speed.COMMON} {settings}" for name, settings in train_speed.MODELS.items()} | {
    "olmo3-7b": f"{SHRUNK} model_name=olmo3-7b sliding_window_size=128",
    "olmo35-tiny": f"{SHRUNK} model_name=olmo35-tiny num_experts=32 num_experts_per_tok=4 base_moe_mlp_dim=128 "
    "moe_latent_dim=128 emo_min_document_expert_pool=4 "
    "emo_max_document_expert_pool=32 emo_eval_document_expert_pool=32",
}
JOB = "import sys, maxtext; list(maxtext.Job(**dict(word.split('=') for word in sys.argv[1:])))"


def run(checkout: Path, program: list[str], settings: str, folder: str) -> list[float]:
    """The seconds from the start at which each step was logged."""
    words = {word.partition("=")[0]: word for word in f"{settings} jax_cache_dir={folder}/cache".split()}
    variables, began = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src")}, time.perf_counter()
    command = [sys.executable, *program, *words.values()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=variables, cwd=folder, text=True, **pipes) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    return [seconds for seconds, line in lines if "completed step" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["dense", "moe", "olmo3-7b", "olmo35-tiny"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--job", action="store_true")
    options = parser.parse_args()
    ours, train = Path(__file__).parents[1], ["-m", "maxtext.train"]
    trainers = {"other": (options.other, train), "ours": (ours, train)}
    trainers |= {"our Job": (ours, ["-c", JOB])} if options.job else {}

    print("| Model | Checkout | Step, s | First step, s | Compiled MiB |\n|---|---|--:|--:|--:|")
    for model in options.model:
        with tempfile.TemporaryDirectory() as folder:
            settings, logs = f"{MODELS[model]} steps={options.steps}", {name: [] for name in trainers}
            for _ in range(options.rounds):
                for name, (checkout, program) in trainers.items():
                    logs[name].append(run(checkout, program, settings, folder))
            for name, (checkout, _) in trainers.items():
                run(checkout, ["-m", "maxtext.train_compile"], f"{settings} report_file=report.json", folder)
                peak = json.loads(Path(folder, "report.json").read_text())["peak_bytes_per_device"] / 2**20
                steps = (statistics.median(b - a for a, b in pairwise(log[1:])) for log in logs[name])
                print(
                    f"| {model} | {name} | {statistics.median(steps):.3f} | {logs[name][0][0]:.1f} | {peak:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
