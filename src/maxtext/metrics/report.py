"""Turns the sums that a step returns into records under MaxText's and OLMo-core's names."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maxtext.configs.schema import Reporting
from maxtext.errors import RunError
from maxtext.specs.counts import flops_per_token
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec

Record = dict[str, float]
Writer = Callable[[int, Record], None]  # A second call for a step adds to its record.
Stats = Mapping[str, Any]


class Timing(NamedTuple):
    step_seconds: float
    loading_seconds: float


def send(writer: Writer, step: int, record: Record) -> None:
    """A file that cannot take the record ends the run, with a message."""
    try:
        writer(step, record)
    except OSError as error:
        raise RunError(f"Writing the metrics of step {step} failed: {error}.") from error


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond that it is infinite, which JSON cannot hold.


class Reporter:
    def __init__(
        self, config: Reporting, model: ModelSpec, layout: Layout, chip: Chip | None, since: tuple[int, int] = (0, 0)
    ) -> None:
        """`since` is the step from which batches have this size, and the tokens before it."""
        self.since = since
        self.config, self.devices, self.blocks = config, layout.devices, model.owners.get("moe", ())
        self.tokens = layout.global_batch * config.max_target_length  # Padding included.
        self.flops = self.tokens * flops_per_token(model, config.max_target_length, config.flops_form).total
        self.peak = config.peak_device_tflops or (chip.bf16_tflops if chip and model.dtype == "bfloat16" else None)

    def total_tokens(self, step: int) -> int:
        return self.since[1] + (step + 1 - self.since[0]) * self.tokens

    def training(self, step: int, stats: Stats, timing: Timing) -> Record:
        entropy, z = stats["cross_entropy"] / stats["divisor"], stats["z"] / stats["divisor"]
        loss, routers = entropy + self.config.z_loss_multiplier * z, self._routers(stats) if self.blocks else {}
        ahead = self.config.mtp_loss_scaling_factor * stats.get("mtp", 0)
        record = {
            "loss": loss + routers.get("load_balancing_loss", 0) + routers.get("router_z_loss", 0) + ahead,
            "lm_loss": loss,
            "perplexity": perplexity(loss),
            "ce_loss": entropy,
            "ce_perplexity": perplexity(entropy),
            "z_loss": self.config.z_loss_multiplier * z,
            "z_loss_unscaled": z,
            "total_weights": stats["tokens"],
            "raw_grad_norm": stats["raw_grad_norm"],
            "grad_norm": stats["grad_norm"],
            "param_norm": stats["param_norm"],
            "current_learning_rate": stats["learning_rate"],
            **({"masked_instance_fraction": stats["masked_rows"]} if self.config.filtered else {}),
            **routers,
            **({"mtp_loss": ahead, "mtp_loss_unscaled": stats["mtp"]} if "mtp" in stats else {}),
            **({"max_logits": stats["max_logits"]} if "max_logits" in stats else {}),
        }
        if not stats["tokens"]:  # A mean over no targets has no value.
            record = {name: value for name, value in record.items() if "loss" not in name and "perplexity" not in name}
        speed = {f"perf/{name}": value for name, value in self._speed(step, timing).items()}
        skipped = {"optim/step_skipped": stats["skipped"]} if "skipped" in stats else {}
        return {f"learning/{name}": value for name, value in record.items()} | skipped | speed

    def _routers(self, stats: Stats) -> Record:
        config = self.config
        by_block = {
            "load_balancing_loss_unscaled": stats["balance"],
            "load_balancing_loss": [config.load_balance_loss_weight * value for value in stats["balance"]],
            "router_z_loss_unscaled": stats["router_z"],
            "router_z_loss": [config.router_z_loss_weight * value for value in stats["router_z"]],
            "load_imbalance": stats["imbalance"],
        }
        if config.olmoe3_router_metrics:
            by_block["global_load_imbalance"] = stats["global_imbalance"]
        record = {name: max(values) if name == "load_imbalance" else sum(values) for name, values in by_block.items()}
        record["moe_lb_loss"] = record["load_balancing_loss"]
        record["moe_dropped_fraction"] = sum(stats["dropped"]) / len(self.blocks)
        if config.olmoe3_router_metrics:
            for name, values in by_block.items():
                record |= {f"block_{block:02}/{name}": x for block, x in zip(self.blocks, values, strict=True)}
        return record

    def _speed(self, step: int, timing: Timing) -> Record:
        seconds, tokens, tflops = timing.step_seconds, self.tokens / self.devices, self.flops / self.devices / 1e12
        return {
            "step_time_seconds": seconds,
            "steps_per_sec": 1 / seconds,
            "data_loading_seconds": timing.loading_seconds,
            "per_device_tflops": tflops,
            "per_device_tflops_per_sec": tflops / seconds,
            "per_device_tokens": tokens,
            "per_device_tokens_per_sec": tokens / seconds,
            "total_tokens": self.total_tokens(step),
            "total_petaflops": self.total_tokens(step) / self.tokens * self.flops / 1e15,
            **({"mfu": 100 * tflops / seconds / self.peak} if self.peak else {}),
        }


def evaluation_record(stats: Stats, z_weight: float) -> Record:
    tokens, total = stats["tokens"], stats["cross_entropy"] + z_weight * stats["z"]
    return {
        "eval/avg_loss": total / tokens,
        "eval/avg_perplexity": perplexity(total / tokens),
        "eval/avg_z_loss": z_weight * stats["z"] / tokens,
        "eval/ce_loss": stats["cross_entropy"] / tokens,
        "eval/total_loss": total,
        "eval/total_weights": tokens,
    }


def perplexity_record(name: str, stats: Stats) -> Record:
    loss = stats["cross_entropy"] / stats["divisor"]
    return {f"eval/lm/{name}-validation/CE loss": loss, f"eval/lm/{name}-validation/PPL": perplexity(loss)}
