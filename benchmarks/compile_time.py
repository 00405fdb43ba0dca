"""The seconds that train_compile takes for a node of H100s, beside those for Llama. It needs the cuda extra, no GPU.

python benchmarks/compile_time.py --model gemma2-9b olmo35-tiny
"""

import argparse
import statistics

import peer

BASELINE = "llama3.1-8b"
JOB = ("compile_topology=h100-8", "per_device_batch_size=1", "max_target_length=8192")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=["gemma2-9b", "olmo35-tiny"])
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many runs")
    options = parser.parse_args()

    runs: dict[str, list[float]] = {model: [] for model in (BASELINE, *options.model)}
    for _ in range(options.rounds):
        for model, seconds in runs.items():
            seconds.append(peer.ours("train_compile", [f"model_name={model}", *JOB]).run().lines[-1][0])
    medians = {model: statistics.median(seconds) for model, seconds in runs.items()}
    print("| Model | Seconds | Times Llama's |\n|---|--:|--:|")
    for model, seconds in medians.items():
        print(f"| `{model}` | {seconds:.0f} | {seconds / medians[BASELINE]:.1f} |")


if __name__ == "__main__":
    main()
