"""Turns the sums that a step returns into records under MaxText's and OLMo-core's names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.configs.schema import Objective

Record = dict[str, float]
Stats = Mapping[str, Any]


class Work(NamedTuple):
    """What one device does in a step, padding included."""

    tokens: float
    tflops: float


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond that it is infinite, which JSON cannot hold.


def training_record(config: Objective, blocks: Sequence[int], work: Work, stats: Stats, seconds: float) -> Record:
    """`blocks` are the numbers of the layers that have a router."""
    entropy, z, z_weight = (
        stats["cross_entropy"] / stats["divisor"],
        stats["z"] / stats["divisor"],
        config.z_loss_multiplier,
    )
    loss, routers = entropy + z_weight * z, _router_record(stats, config, blocks) if blocks else {}
    return routers | {
        "learning/loss": loss
        + routers.get("learning/load_balancing_loss", 0)
        + routers.get("learning/router_z_loss", 0),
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


def _router_record(stats: Stats, config: Objective, blocks: Sequence[int]) -> Record:
    by_block = {
        "load_balancing_loss_unscaled": stats["balance"],
        "load_balancing_loss": [config.load_balance_loss_weight * value for value in stats["balance"]],
        "router_z_loss_unscaled": stats["router_z"],
        "router_z_loss": [config.router_z_loss_weight * value for value in stats["router_z"]],
        "load_imbalance": stats["imbalance"],
    }
    if config.olmoe3_router_metrics and config.load_balance_form != "olmo_local":
        by_block["global_load_imbalance"] = stats["global_imbalance"]
    record = {f"learning/{name}": (max if name == "load_imbalance" else sum)(each) for name, each in by_block.items()}
    record["learning/moe_lb_loss"] = record["learning/load_balancing_loss"]
    record["learning/moe_dropped_fraction"] = sum(stats["dropped"]) / len(blocks)
    if config.olmoe3_router_metrics:
        for name, values in by_block.items():
            record |= {f"learning/block_{n:02}/{name}": value for n, value in zip(blocks, values, strict=True)}
    return record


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
