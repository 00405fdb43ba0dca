"""Checks the settings of `eval` before it imports JAX, and reports the scores."""

import json
from collections.abc import Sequence
from typing import Any

from maxtext.checkpoint import record, weights_source
from maxtext.checkpoint.weights_source import HELD_OUT
from maxtext.configs.data_checks import missing_training_files
from maxtext.errors import InputError, note
from maxtext.metrics import scores
from maxtext.resume import held_out, tokenization
from maxtext.storage.outputs import check_json_report, write_report
from maxtext.storage.paths import user_path

IN_USE = (*HELD_OUT, "eval_steps", "eval_global_batch_size", "eval_data_columns", "eval_per_device_batch_size")


def evaluate(argv: Sequence[Any]) -> None:
    """Scores the weights that the config in `argv` names, and prints the results."""
    config, source = weights_source.configured(argv, run_first=False, in_use=IN_USE)
    held_out_keys = [key for key in HELD_OUT if getattr(config, key)]
    if held_out_keys and not config.has_held_out:
        key = held_out_keys[0]
        kind = key.partition("_")[0].replace("olmo", "olmo_grain")
        raise InputError(f"{key} needs dataset_type={kind}. Set that, or name the files in eval_sets.")
    if config.holds_out_documents and (problem := missing_training_files(config)):
        raise InputError(f"eval_fraction is a share of the training data, and {problem}")
    if (config.has_held_out or config.holds_out_documents) and config.eval_interval <= 0:
        config = config.updated({"eval_interval": 1})
    if not (config.has_named_evals or config.eval_interval > 0 or config.olmo_ppl_eval_interval > 0):
        raise InputError(
            "There is nothing to score. Set eval_sets=NAME=PATH or eval_tasks=NAME=PATH, or the run's eval_fraction."
        )
    if config.eval_steps > 0 and config.eval_interval <= 0:
        note("without effect here: eval_steps (sets and tasks are scored whole)")
    check_json_report("eval", config.report_file)
    if config.metrics_file and not config.eval_every_checkpoint:
        note("without effect here: metrics_file (needs eval_every_checkpoint=true)")
    tokenization.check_reading(config, source)
    if config.holds_out_documents and not record.is_hugging_face(source) and (run := record.of_weights(source)):
        held_out.check_scoring(config, run.saved)

    from maxtext.tools.scoring import score_weights

    if not (results := score_weights(config, source)):  # On all hosts but the first.
        return
    print(f"Weights: {source}\n{scores.table(results)}")
    if config.report_file:
        weights, metrics = [*results.items()][-1]
        write_report(user_path(config.report_file), json.dumps({"weights": weights, **metrics}, indent=2) + "\n")
