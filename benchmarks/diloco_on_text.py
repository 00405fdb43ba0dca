"""Held-out loss at equal tokens for DiLoCo's outer settings, beside AdamW on the whole batch.

    python benchmarks/diloco_on_text.py TOKENS.bin

TOKENS.bin holds uint16 ids, as Megatron's .bin files do. Two replicas each take half of AdamW's batch.
"""

import argparse
from pathlib import Path

from text_runs import held_out_losses

# The inner rate, the period, and the outer rate and momentum. AdamW's best rate is 0.015.
TRIED = ((0.015, 20, 0.7, 0.9), (0.015, 20, 0.7, 0.7), (0.015, 20, 1, 0), (0.03, 20, 1, 0.3), (0.015, 1, 1, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=Path)
    tokens = parser.parse_args().tokens

    def show(name: str, settings: str, devices: int) -> None:
        losses = held_out_losses(tokens, f"dtype=float32 {settings}", devices)
        print(f"| {name} | {losses[max(losses)]:.3f} |", flush=True)

    print("| Inner rate | Period | Outer rate | Outer momentum | Held-out loss |\n|--:|--:|--:|--:|--:|")
    show("AdamW, 0.015 | | |", "learning_rate=0.015", 1)
    for inner, period, rate, momentum in TRIED:
        outer = f"diloco_sync_period={period} diloco_outer_lr={rate} diloco_outer_momentum={momentum}"
        replicas = f"learning_rate={inner} enable_diloco=true ici_diloco_parallelism=2"
        show(f"{inner} | {period} | {rate} | {momentum}", f"{replicas} {outer}", 2)


if __name__ == "__main__":
    main()
