"""The `train` command. It checks the settings before it imports JAX, so that a mistake shows at once."""

import re
import sys
from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from typing import Any

from maxtext.command import run
from maxtext.configs.derived import phases
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note
from maxtext.specs.model import model_spec
from maxtext.specs.names import undecayed


def main(argv: Sequence[Any]) -> None:
    """Trains a model, or resumes the run of that name from its newest checkpoint.

    Example:
      python -m maxtext.train base.yml run_name=first steps=100 learning_rate=3e-3 num_epoch=10 \\
        dataset_type=grain grain_file_type=text grain_train_files=book.txt tokenizer_type=bytes vocab_size=512 \\
        base_emb_dim=128 base_mlp_dim=512 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4 \\
        head_dim=32 max_target_length=128
    """
    config = _named(initialize(argv))
    undecayed(model_spec(config), config.adamw_mask)
    for key in ("base_output_directory", "metrics_file", "jax_cache_dir", "data_cache_dir"):
        if "://" in getattr(config, key):
            raise InputError(f"{key}={getattr(config, key)}: only local paths are written. Mount the bucket.")
    if config.log_config:
        print(*(f"{key}: {value}" for key, value in sorted(config)), sep="\n", file=sys.stderr)
    if unused := [key for key in ("compile_topology", "report_file") if getattr(config, key)]:
        note(f"without effect here: {', '.join(unused)} (for train_compile)")
    if phases(config).warmup > phases(config).total:
        note("warmup_steps is longer than the schedule, so the peak learning_rate is never reached")
    if config.enable_wandb and not find_spec("wandb"):
        raise InputError("enable_wandb=true needs Weights & Biases. Run: pip install wandb")

    from maxtext.trainers.pre_train.loop import train

    train(config)


def _named(config: Config) -> Config:
    if config.run_name:
        return config
    model = re.sub(r"[^\w.-]", "_", config.model_name.rstrip("/").rpartition("/")[2])
    return config.model_copy(update={"run_name": f"{model}_{datetime.now():%Y-%m-%d-%H%M%S-%f}"})


if __name__ == "__main__":
    run(main, sys.argv)
