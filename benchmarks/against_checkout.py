"""This checkout beside another, such as the last release's: the CPU's step, and the compiled step's memory.

    git worktree add ../release a6e3449
    python benchmarks/against_checkout.py ../release --model olmo3-7b olmo35-tiny

The two take short turns, and a ratio has its 95% interval. --job adds ours through maxtext.Job.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import train_speed
import turns
from peer import Command

SHRUNK = f"{train_speed.COMMON} override_model_config=true base_num_decoder_layers=16 per_device_batch_size=2"
SHRUNK += " base_mlp_dim=1024 tokenizer_type=bytes scan_layers=true remat_policy=full"
MODELS = {name: f"{train_speed.COMMON} {settings}" for name, settings in train_speed.MODELS.items()} | {
    "olmo3-7b": f"{SHRUNK} model_name=olmo3-7b sliding_window_size=128",
    "olmo35-tiny": f"{SHRUNK} model_name=olmo35-tiny num_experts=32 num_experts_per_tok=4 base_moe_mlp_dim=128 "
    "moe_latent_dim=128 emo_min_document_expert_pool=4 "
    "emo_max_document_expert_pool=32 emo_eval_document_expert_pool=32",
}
JOB = "import sys, maxtext; list(maxtext.Job(**dict(word.split('=') for word in sys.argv[1:])))"


def command(checkout: Path, program: list[str], settings: str) -> Command:
    words = {word.partition("=")[0]: word for word in [*settings.split(), "jax_cache_dir=/{folder}/cache"]}
    return Command([sys.executable, *program, *words.values()], {"PYTHONPATH": str(checkout.absolute() / "src")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["dense", "moe", "olmo3-7b", "olmo35-tiny"])
    parser.add_argument("--rounds", type=int, default=9, choices=range(turns.FEWEST_ROUNDS, 1000), metavar="6...999")
    parser.add_argument("--job", action="store_true")
    options = parser.parse_args()
    ours, train = Path(__file__).parents[1], ["-m", "maxtext.train"]
    trainers = {"other": (options.other, train), "ours": (ours, train)}
    trainers |= {"our Job": (ours, ["-c", JOB])} if options.job else {}

    print("| Model | Checkout | Step, s | Speedup | First step, s | Compiled MiB |\n|---|---|--:|--:|--:|--:|")
    for model in options.model:
        settings = f"{MODELS[model]} steps={turns.steps_needed(options.rounds)}"
        timings = turns.in_turns({name: command(*each, settings) for name, each in trainers.items()}, options.rounds)
        for name, (checkout, _) in trainers.items():
            with tempfile.TemporaryDirectory() as folder:
                command(checkout, ["-m", "maxtext.train_compile"], f"{settings} report_file={folder}/x.json").run()
                peak = json.loads(Path(folder, "x.json").read_text())["peak_bytes_per_device"] / 2**20
            own = timings[name]
            speed = f"{statistics.median(own.step_seconds):.3f} | {turns.speedup(own, timings['other'])}"
            print(f"| {model} | {name} | {speed} | {own.first_step_seconds:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
