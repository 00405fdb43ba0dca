"""Turns the sums that a step returns into records under MaxText's and OLMo-core's names."""

import math
from collections.abc import Mapping
from typing import NamedTuple

Record = dict[str, float]
Stats = Mapping[str, float]


class Work(NamedTuple):
    """What one device does in a step, padding included."""

    tokens: float
    tflops: float


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond that it is infinite, which JSON cannot hold.


def training_record(stats: Stats, z_weight: float, work: Work, seconds: float) -> Record:
    tokens = max(stats["tokens"], 1)
    entropy, z = stats["cross_entropy"] / tokens, stats["z"] / tokens
    loss = entropy + z_weight * z
    return {
        "learning/loss": loss,
        "learning/lm_loss": loss,
        "learning/perplexity": perplexity(loss),
        "learning/ce_loss": entropy,
        "learning/ce_perplexity": perplexity(entropy),
        "learning/z_loss": z_weight * z,
        "learning/z_loss_unscaled": z,
        "learning/total_weights": stats["tokens"],
        "learning/raw_grad_norm": stats["raw_grad_norm"],
        "learning/grad_norm": stats["grad_norm"],
        "learning/param_norm": stats["param_norm"],
        "learning/current_learning_rate": stats["learning_rate"],
        "perf/step_time_seconds": seconds,
        "perf/per_device_tflops": work.tflops,
        "perf/per_device_tflops_per_sec": work.tflops / seconds,
        "perf/per_device_tokens": work.tokens,
        "perf/per_device_tokens_per_sec": work.tokens / seconds,
    }


def evaluation_record(stats: Stats, z_weight: float) -> Record:
    tokens = max(stats["tokens"], 1)
    total = stats["cross_entropy"] + z_weight * stats["z"]
    return {
        "eval/avg_loss": total / tokens,
        "eval/avg_perplexity": perplexity(total / tokens),
        "eval/avg_z_loss": z_weight * stats["z"] / tokens,
        "eval/ce_loss": stats["cross_entropy"] / tokens,
        "eval/total_loss": total,
        "eval/total_weights": stats["tokens"],
    }
