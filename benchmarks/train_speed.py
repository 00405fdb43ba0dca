"""Trains the same model here and in MaxText 0.2.7, in turn, on this machine's CPU.

    python -m venv ../peer && ../peer/bin/pip install 'maxtext[tpu]==0.2.7'
    python benchmarks/train_speed.py --maxtext-python ../peer/bin/python

We run at our defaults. MaxText runs at several settings, and its best figure in each column is the one to beat.
Steps are timed from outside, between log lines, because the seconds that MaxText logs lag its steps.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

import peer

TOKENS = 8 * 512
COMMON = (
    "run_name=benchmark hardware=cpu dataset_type=synthetic enable_checkpointing=false dtype=float32 "
    "weight_dtype=float32 base_emb_dim=256 base_num_decoder_layers=4 base_num_query_heads=4 base_num_kv_heads=4 "
    "head_dim=64 vocab_size=8192 max_target_length=512 per_device_batch_size=8"
)
MODELS = {
    "dense": "decoder_block=llama2 base_mlp_dim=1024",
    "moe": "decoder_block=qwen3_moe base_mlp_dim=256 base_moe_mlp_dim=256 num_experts=16 num_experts_per_tok=2 "
    "use_qk_norm=true norm_topk_prob=true",
}
MAXTEXT_SETTINGS = {
    "dense": [f"remat_policy={policy} scan_layers=false" for policy in ("full", "minimal", "none")],
    "moe": [f"remat_policy=none scan_layers=false megablox=false sparse_matmul={on}" for on in ("true", "false")],
}
OUR_VARIANTS = {"dense": [], "moe": ["num_experts=64"]}


class Result(NamedTuple):
    tokens_per_second: float
    peak_mib: float
    first_step_seconds: float


def summarise(run: peer.Measurement) -> Result:
    times = [seconds for seconds, line in run.lines if "completed step: " in line]
    # The first gap has warm-up in it, and the last is cut short in a trainer that logs one step late.
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[1:-1])]
    return Result(TOKENS / statistics.median(gaps), run.peak_mib, times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--maxtext-python", required=True)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many runs")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    shared = f"{COMMON} {MODELS[options.model]} steps={options.steps}".split()
    runs: dict[str, list[Result]] = defaultdict(list)
    for _ in range(options.rounds):
        runs["ours"].append(summarise(peer.ours("train", shared)))
        for settings in OUR_VARIANTS[options.model]:
            runs[f"ours, `{settings}`"].append(summarise(peer.ours("train", [*shared, *settings.split()])))
        for settings in MAXTEXT_SETTINGS[options.model]:
            arguments = [*shared, "attention=dot_product", *settings.split()]
            runs[f"MaxText, `{settings}`"].append(summarise(peer.maxtext(options.maxtext_python, "train", arguments)))

    medians = {name: Result(*map(statistics.median, zip(*results, strict=True))) for name, results in runs.items()}
    print("| Trainer | Tokens/s | Peak MiB | Seconds to first step |\n|---|--:|--:|--:|")
    for name, (speed, memory, first) in medians.items():
        print(f"| {name} | {speed:,.0f} | {memory:,.0f} | {first:.1f} |")
    mine, theirs = medians["ours"], [result for name, result in medians.items() if name.startswith("MaxText")]
    speeds, memories, firsts = zip(*theirs, strict=True)
    print(
        f"| ours / MaxText's best | {mine.tokens_per_second / max(speeds):.2f} | {mine.peak_mib / min(memories):.2f} "
        f"| {mine.first_step_seconds / min(firsts):.2f} |"
    )


if __name__ == "__main__":
    main()
