"""Tunes each optimizer on the quickstart's model, and gives the tokens that each needs for the same held-out loss.

    python benchmarks/tune_optimizers.py TEXT.txt FOLDER

Each budget is a whole run with its own schedule and its own best rate. A grid of rates grows until its best is inside.
FOLDER keeps the runs, so the command goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from maxtext.configs.files import CONFIGS

BUDGETS, RATES, HELD_OUT = (250_000, 500_000, 1_000_000), (0.004, 0.008, 0.016), 20
OPTIMIZERS = {"AdamW": "adamw", "Schedule-free AdamW": "schedule_free_adamw", "Muon": "muon"}


def split(text: Path, folder: Path) -> None:
    """Into documents of 4,096 characters, of which every twentieth is held out."""
    whole = text.read_text(encoding="utf-8")
    lines = [json.dumps({"text": whole[at : at + 4096]}) + "\n" for at in range(0, len(whole), 4096)]
    for name, held_out in (("train", False), ("held_out", True)):
        kept = (line for number, line in enumerate(lines) if (number % HELD_OUT == 0) == held_out)
        (folder / f"{name}.jsonl").write_text("".join(kept))


def tuned(folder: Path, optimizer: str, tokens: int, rates: list[float]) -> tuple[float, float]:
    """The best rate, and its loss."""
    job = (
        f"opt_type={optimizer} total_tokens={tokens} run_name={optimizer}-{tokens} base_output_directory=. num_epoch=1 "
        "grain_train_files=train.jsonl grain_eval_files=held_out.jsonl eval_interval=100000 eval_start_step=100000 "
        "eval_steps=-1 enable_checkpointing=false enable_tensorboard=false report_file=sweep.json"
    )
    while True:
        command = [sys.executable, "-m", "maxtext.sweep", str(CONFIGS / "runs/quickstart.yml"), *job.split()]
        command += ["--over", f"learning_rate={','.join(f'{rate:g}' for rate in rates)}"]
        if (result := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            sys.exit(result.stderr[-2000:])
        report = json.loads((folder / "sweep.json").read_text())
        rate, loss = report["runs"][0]["settings"]["learning_rate"], report["runs"][0]["value"]
        if not report["warnings"]:
            return rate, loss
        rates = sorted([*rates, rate * 2 if rate == max(rates) else rate / 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    split(options.text, options.folder)
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in OPTIMIZERS}
    for name, optimizer in OPTIMIZERS.items():
        for tokens in BUDGETS:
            around = [found[name][-1][0] * factor for factor in (0.5, 1, 2)] if found[name] else list(RATES)
            found[name].append(tuned(options.folder, optimizer, tokens, around))
    target = max(results[-1][1] for results in found.values())
    print("| |", *(f"{tokens:,} tokens |" for tokens in BUDGETS), f"Tokens for {target:.3f} |")
    for name, results in found.items():
        losses = [loss for _, loss in results]
        needed = np.exp(np.interp(target, losses[::-1], np.log(BUDGETS[::-1]), right=np.nan))
        print(f"| {name} |", *(f"{loss:.3f} at {rate:g} |" for rate, loss in results), f"{round(needed, -4):,.0f} |")


if __name__ == "__main__":
    main()
