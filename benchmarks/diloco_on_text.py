"""Held-out loss at equal tokens for DiLoCo's outer settings, beside AdamW on the whole batch.

    python benchmarks/diloco_on_text.py TOKENS.bin

TOKENS.bin holds uint16 ids, as Megatron's .bin files do. Two replicas each take half of AdamW's batch.
"""

import argparse
from pathlib import Path

from text_runs import held_out_losses

INNER = "dtype=float32 learning_rate=0.015"  # AdamW's best.
OUTER = ((20, 0.7, 0.9), (20, 1.0, 0.0), (20, 1.0, 0.5), (20, 0.7, 0.7), (5, 1.0, 0.5))  # Period, rate and momentum.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=Path)
    tokens = parser.parse_args().tokens

    def show(name: str, settings: str, devices: int) -> None:
        losses = held_out_losses(tokens, f"{INNER} {settings}", devices)
        print(f"| {name} | {losses[max(losses)]:.3f} |", flush=True)

    print("| Period | Outer rate | Outer momentum | Held-out loss |\n|--:|--:|--:|--:|")
    show("AdamW | |", "", 1)
    for period, rate, momentum in OUTER:
        outer = f"diloco_sync_period={period} diloco_outer_lr={rate} diloco_outer_momentum={momentum}"
        show(f"{period} | {rate} | {momentum}", f"enable_diloco=true ici_diloco_parallelism=2 {outer}", 2)


if __name__ == "__main__":
    main()
