"""Held-out loss by tokens for a small model, alone and distilled from a teacher of twice its width.

    python benchmarks/distillation_on_text.py TOKENS.bin FOLDER

TOKENS.bin holds uint16 ids, as Megatron's .bin files do. The teacher trains on them for one epoch, and is kept in
FOLDER for the next time. Each student's learning rate decays over its own steps.
"""

import argparse
import json
from pathlib import Path

from text_runs import LENGTH, ROWS, held_out_losses

STUDENT = "base_emb_dim=32 base_mlp_dim=96 head_dim=16 dtype=float32"
# The steps, the learning rate, and distill_alpha, which is None for a student that trains alone.
TRIED = ((300, 0.03, None), (300, 0.06, None), (300, 0.12, None), (200, 0.06, 0.9), (150, 0.06, 0.9))


def trained_teacher(tokens: Path, folder: Path) -> Path:
    """Returns the teacher's run, and trains it unless it is there."""
    if not (folder / "teacher/checkpoints").exists():
        saving = f"enable_checkpointing=true save_checkpoint_on_start=false base_output_directory={folder}"
        held_out_losses(tokens, f"dtype=float32 learning_rate=0.015 run_name=teacher {saving}")
    return folder / "teacher"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    teacher = trained_teacher(options.tokens, options.folder.absolute())
    last = json.loads((teacher / "metrics.jsonl").read_text().splitlines()[-1])
    print("| Model | Learning rate | Tokens | Held-out loss |\n|---|--:|--:|--:|")
    print(f"| The teacher | 0.015 | {last['perf/total_tokens']:,.0f} | {last['eval/avg_loss']:.3f} |", flush=True)
    for steps, rate, alpha in TRIED:
        distilling = f"distill_teacher_path={teacher} distill_alpha={alpha}" if alpha else ""
        settings = f"{STUDENT} steps={steps} eval_start_step={steps - 1} learning_rate={rate} {distilling}"
        tokens, name = steps * ROWS * LENGTH, f"`distill_alpha={alpha}`" if alpha else "The student alone"
        print(f"| {name} | {rate} | {tokens:,} | {held_out_losses(options.tokens, settings)[tokens]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
