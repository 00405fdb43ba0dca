"""Small models, small data and ways to run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from maxtext.configs.files import CONFIGS
from maxtext.configs.pyconfig import initialize

GOLDENS = Path(__file__).parents[1] / "goldens"
TINY = {
    "base_emb_dim": 32,
    "base_mlp_dim": 48,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "vocab_size": 264,
    "max_target_length": 32,
    "per_device_batch_size": 4,
    "dtype": "float32",
    "matmul_precision": "highest",
    "learning_rate": 0.01,
    "steps": 6,
    "enable_tensorboard": False,
}


def get_test_config_path():
    return str(CONFIGS / "base.yml")


def use_cpu_devices(count):
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))


def arguments(**settings):
    return [f"{key}={value}" for key, value in settings.items()]


def tiny_config(**settings):
    return initialize([None, *arguments(**TINY | settings)])


def program(config):
    import jax

    from maxtext.trainers.pre_train.program import Program

    return Program(config, jax.devices())


def run_arguments(folder, *first, **settings):
    """The arguments of a run that keeps everything in `folder`: the tiny model, unless `first` gives another."""
    outputs = {"base_output_directory": folder, "run_name": "run", "metrics_file": Path(folder) / "metrics.jsonl"}
    return [get_test_config_path(), *(first or arguments(**TINY)), *arguments(**outputs | settings)]


def train(folder, *first, **settings):
    """Runs the real command in this process, and returns its records."""
    from maxtext.trainers.pre_train.train import main

    main([None, *run_arguments(folder, *first, **settings)])
    return records(folder)


def records(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def column(rows, name):
    return [row[name] for row in rows]


def maths(rows):
    """Records without their timings."""
    return [{name: value for name, value in row.items() if not re.match("perf/|time$", name)} for row in rows]


def wherever(rows):
    """The same for a run of one source, without that source's name, which says where its files are."""
    return [{re.sub(r"^data/.*/", "data/", name): value for name, value in row.items()} for row in maths(rows)]


def saved_steps(folder):
    return sorted(int(path.name) for path in Path(folder, "run", "checkpoints").glob("*") if path.name.isdecimal())


def command(name, *words, **options):
    return subprocess.run([sys.executable, "-m", name, *map(str, words)], capture_output=True, text=True, **options)


def write_documents(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def text_settings(folder, count=60, seed=0):
    """Settings for a file of documents of very unequal lengths."""
    random = np.random.default_rng(seed)
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran"]
    texts = [" ".join(random.choice(words, size)) for size in random.integers(1, 14, count)]
    path = write_documents(Path(folder) / f"text{seed}.jsonl", texts)
    return {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_train_files": path, "tokenizer_type": "bytes"}
