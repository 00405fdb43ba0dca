"""The `train` command. It checks the settings before it imports JAX, so that a mistake shows at once."""

import math
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note
from maxtext.redaction import redacted
from maxtext.runtime import allocator, per_gpu
from maxtext.specs.groups import groups_of
from maxtext.specs.model import model_spec


def main(argv: Sequence[Any]) -> None:
    """Trains a model, or resumes the run of that name from its newest checkpoint.

    Example:
      python -m maxtext.train base.yml run_name=first steps=100 learning_rate=3e-3 num_epoch=10 \\
        dataset_type=grain grain_file_type=text grain_train_files=book.txt tokenizer_type=bytes vocab_size=512 \\
        base_emb_dim=128 base_mlp_dim=512 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4 \\
        head_dim=32 max_target_length=128
    """
    argv = settings_of("train", main, argv)
    allocator.use_huge_pages()
    config = trainable(initialize(argv))
    check_installed(config)
    if per_gpu.ran_in_child_processes("train", argv[1:], config.hardware):
        return
    announce(config)

    from maxtext.trainers.pre_train.loop import train

    train(config)


def announce(config: Config) -> None:
    """Prints the notes that a user should see before this job trains."""
    if config.log_config:
        print(*(redacted(f"{key}: {value}") for key, value in sorted(config)), sep="\n", file=sys.stderr)
    if unused := [key for key in ("compile_topology", "report_file") if getattr(config, key)]:
        note(f"without effect here: {', '.join(unused)} (for train_compile)")
    if config.inspect_step is not None:
        note("without effect here: inspect_step (for inspect_data)")
    if config.eval_every_checkpoint:
        note("without effect here: eval_every_checkpoint (for eval)")
    if config.has_named_evals and config.dataset_type == "synthetic":
        note("dataset_type=synthetic teaches nothing, so eval_sets and eval_tasks will not improve")
    if (kept := config.keep_checkpoint_period) and kept % config.checkpoint_period:
        every = math.lcm(kept, config.checkpoint_period)
        note(f"keep_checkpoint_period={kept} is no multiple of checkpoint_period, so it keeps one step in {every}")


def check_installed(config: Config) -> None:
    """Refuses a job whose optional packages are missing on this machine.

    This is apart from `trainable`, which also runs on a machine that only launches the job.
    """
    if config.enable_wandb and not find_spec("wandb"):
        raise InputError("enable_wandb=true needs Weights & Biases. Run: pip install wandb")


def trainable(config: Config) -> Config:
    """Checks what only training needs, and gives the run a name if it has none."""
    if config.planning_only:
        raise InputError(
            f"model_name={config.model_name} cannot be trained faithfully here: {config.planning_only}. "
            "plan and train_compile take it. To train a model of its sizes, set planning_only=none."
        )
    groups_of(config, model_spec(config))
    if config.run_name:
        return config
    model = re.sub(r"[^\w.-]", "_", config.model_name.rstrip("/").rpartition("/")[2])
    return config.updated({"run_name": f"{model}_{datetime.now():%Y-%m-%d-%H%M%S-%f}"})


if __name__ == "__main__":
    run(main, sys.argv)
