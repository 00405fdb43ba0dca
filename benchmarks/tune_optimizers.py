"""Tunes each optimizer on web text, and gives the tokens and seconds that each needs for AdamW's best held-out loss.

    python benchmarks/tune_optimizers.py DOCUMENTS.jsonl FOLDER

The documents need a `text` field, and about 5 MB in all. Every loss is that of a whole run with its own schedule.
FOLDER keeps the losses, so the command goes on where it stopped. Take a new one for other documents or other code.
It takes about 70 minutes on one core.
"""

import argparse
import contextlib
import hashlib
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peer
import turns

import maxtext

Settings = dict[str, Any]

EXAMPLES = Path(__file__).absolute().parents[1] / "examples"
STEPS, SEEDS, HELD_OUT_DOCUMENTS = 400, (1, 2, 3), 60  # AdamW's steps. Tuning has the seed 0.
BUDGETS = (100, 126, 160, 200, 252, 320, 400)
TUNING_BUDGET = 200  # For all but AdamW.
FIRST_BUDGETS = (320, 200)  # Where the search for AdamW's loss starts, without and with the examples.
JOB: Settings = {
    "base_emb_dim": 64,
    "base_mlp_dim": 192,
    "base_num_decoder_layers": 4,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 32,
    "vocab_size": 1024,
    "dtype": "float32",
    "max_target_length": 128,
    "per_device_batch_size": 32,
    "dataset_type": "grain",
    "grain_file_type": "jsonl",
    "lr_schedule_type": "linear",
    "learning_rate_final_fraction": 0,
    "adamw_mask": ["token_embedder", "norm"],
    "enable_checkpointing": False,
    "enable_tensorboard": False,
}
RATES = [0.001 * 2**power for power in range(9)]
DECAYS = (0, 0.025, 0.1, 0.4, 1.6)
MOMENTA = (0.2, 0.6, 0.8, 0.9, 0.95, 0.975)
VALUES: dict[str, Sequence[float]] = {
    "learning_rate": RATES,
    "muon_learning_rate": RATES,
    "embedding_factor": (1, 4, 16, 64, 256),
    "adam_weight_decay": DECAYS,
    "muon_weight_decay": DECAYS,
    "adam_b1": MOMENTA,
    "muon_beta": MOMENTA,
    "warmup_steps_fraction": (0, 0.03, 0.1, 0.3, 0.6),
}
ADAMW: Settings = {
    "learning_rate": 0.008,
    "embedding_factor": 16,
    "warmup_steps_fraction": 0.1,
    "adam_b1": 0.9,
    "adam_weight_decay": 0.1,
}
MIXERS: list[Settings] = [
    {"plugins": ["value_embeddings"], "attention_pattern": "VG"},
    {"plugins": ["short_convolution"], "attention_pattern": "CG"},
    {"plugins": ["short_convolution", "value_embeddings"], "attention_pattern": "CV"},
]
RESIDUAL_SCHEMES = ("unet_skips", "hyper_connections")


def prepare(documents: Path) -> None:
    """Holds out some documents, and trains a tokenizer on the others."""
    lines = documents.read_text(encoding="utf-8").strip().split("\n")
    random.Random(0).shuffle(lines)
    Path("held_out.jsonl").write_text("\n".join(lines[:HELD_OUT_DOCUMENTS]), encoding="utf-8")
    Path("train.jsonl").write_text("\n".join(lines[HELD_OUT_DOCUMENTS:]), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "maxtext.train_tokenizer", *words(job({}))], check=True)


def job(settings: Settings) -> Settings:
    """Returns all of a run's config keys."""
    keys = JOB | settings
    keys["learning_rate_multipliers"] = {"token_embedder": keys.pop("embedding_factor", 1)}
    keys["plugins"] = [str(EXAMPLES / name / "plugin.py") for name in keys.get("plugins", ())]
    files = {"grain_train_files": "train.jsonl", "tokenizer_path": "tokenizer.json"}
    return keys | {key: str(Path(name).absolute()) for key, name in files.items()}


def words(keys: Settings) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]


def loss(settings: Settings, steps: int, seed: int = 0) -> float:
    """Returns the held-out cross-entropy at the end of a run."""
    settings = settings | {"steps": steps, "init_weights_seed": seed, "data_shuffle_seed": seed}
    name = hashlib.sha256(json.dumps(JOB | settings, sort_keys=True).encode()).hexdigest()[:16]
    if not (result := Path(f"{name}.json")).exists():
        last_step = {"eval_interval": steps, "eval_start_step": steps - 1, "eval_steps": -1}
        places = {"run_name": name, "base_output_directory": "runs", "grain_eval_files": "held_out.jsonl"}
        with open("log.txt", "a") as log, contextlib.redirect_stderr(log), contextlib.redirect_stdout(log):
            *_, record = maxtext.Job(**job(settings), **last_step, **places)
        result.write_text(json.dumps(settings | {"loss": record["eval/ce_loss"]}))
        print(result.read_text(), file=sys.stderr, flush=True)
    return float(json.loads(result.read_text())["loss"])


def tuned(settings: Settings, keys: Sequence[str], steps: int) -> Settings:
    """Moves each key in turn along its `VALUES`, for as long as that lowers the loss."""
    for key in keys:
        values, start = VALUES[key], settings
        for direction in (1, -1):
            while 0 <= (index := values.index(settings[key]) + direction) < len(values):
                if not loss(candidate := settings | {key: values[index]}, steps) < loss(settings, steps):
                    break
                settings = candidate
            if settings != start:
                break
    return settings


def contenders() -> dict[str, Settings]:
    """Returns the tuned settings of each optimizer, and of the best one with the examples that help it most."""
    adamw = tuned(ADAMW, [*ADAMW, "learning_rate"], STEPS)
    own = {"muon_learning_rate": 0.032, "muon_beta": 0.9, "muon_weight_decay": 0.1}
    keys = [*own, "learning_rate", "warmup_steps_fraction", "embedding_factor"]
    muon = tuned(adamw | {"opt_type": "muon"} | own, keys, TUNING_BUDGET)
    variants = {
        "Muon, cautious decay": (muon | {"cautious_weight_decay": True}, "muon_weight_decay"),
        "NorMuon": (muon | {"use_normuon": True}, "muon_learning_rate"),
        "MuonH": (muon | {"use_muonh": True, "muon_weight_decay": 0}, "muon_learning_rate"),
    }
    found = {"Muon": muon} | {name: tuned(start, [key], TUNING_BUDGET) for name, (start, key) in variants.items()}
    best = min(found, key=lambda name: loss(found[name], TUNING_BUDGET))
    mixed = min((found[best] | keys for keys in MIXERS), key=lambda settings: loss(settings, TUNING_BUDGET))
    schemes = [mixed | {"plugins": [*mixed["plugins"], name], "residual_type": name} for name in RESIDUAL_SCHEMES]
    whole = min([mixed, *schemes], key=lambda settings: loss(settings, TUNING_BUDGET))
    return {"AdamW": adamw, **found, f"{best}, with examples": tuned(whole, ["muon_learning_rate"], TUNING_BUDGET)}


def steps_needed(settings: Settings, target: float, seed: int) -> float:
    """Returns the steps that reach a loss, interpolated in their logarithm between the two budgets around it."""
    index = BUDGETS.index(FIRST_BUDGETS["plugins" in settings])
    direction = 1 if loss(settings, BUDGETS[index], seed) > target else -1
    while 0 <= index + direction < len(BUDGETS):
        near, far = BUDGETS[index], BUDGETS[index := index + direction]
        near_gap, far_gap = (loss(settings, steps, seed) - target for steps in (near, far))
        if near_gap * far_gap <= 0:
            return float(near * (far / near) ** (near_gap / (near_gap - far_gap)))
    sys.exit(f"No two of {BUDGETS} steps have the loss {target:.3f} between them, with {settings}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=lambda text: Path(text).absolute())
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(options.folder):
        if not Path("tokenizer.json").exists():
            prepare(options.documents)
        found = contenders()
        targets = {seed: loss(found["AdamW"], STEPS, seed) for seed in SEEDS}
        shares = {
            name: [steps_needed(settings, targets[seed], seed) / STEPS for seed in SEEDS]
            for name, settings in found.items()
            if name != "AdamW"
        }
        timed = {"steps": STEPS, "hung_step_timeout": 0}
        commands = {name: peer.ours("train", words(job(settings) | timed)) for name, settings in found.items()}
    seconds = {name: statistics.median(x.step_seconds) for name, x in turns.in_turns(commands, rounds=40).items()}
    print(f"AdamW reaches {', '.join(f'{x:.3f}' for x in targets.values())} in {STEPS * seconds['AdamW']:.0f} s.")
    print(f"Its settings are {found['AdamW']}.\n")
    print("| | Tokens, as a share of AdamW's | Seconds | Settings |\n|---|--:|--:|---|")
    for name, values in shares.items():
        cells = (
            f"{statistics.mean(values) * factor:.2f} ({min(values) * factor:.2f} to {max(values) * factor:.2f})"
            for factor in (1, seconds[name] / seconds["AdamW"])
        )
        print(f"| {name} |", *(f"{cell} |" for cell in cells), f"{found[name]} |")


if __name__ == "__main__":
    main()
