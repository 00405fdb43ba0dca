"""Turns the sums that a step returns into records under MaxText's and OLMo-core's names."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from maxtext.configs.schema import Config
from maxtext.errors import InputError, RunError
from maxtext.specs.counts import step_flops_per_token
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec
from maxtext.specs.objective import objective_of

Record = dict[str, float]
Writer = Callable[[int, Record], None]  # A second call for a step adds to its record.
Stats = Mapping[str, Any]
TIME = "time"  # The entry of a record that says when its step ended, in Unix seconds. It is no metric.
HEALTH = "health"  # The entry of a step's stats that holds its `Health`.
STEP_TIME, DATA_WAIT = "perf/step_time_seconds", "perf/data_wait_seconds"
WAITS = "waits"  # The entry of a step's stats with the seconds for which each host's data held it up.
AUX = "aux"  # The entry of a step's stats that holds the losses and metrics of parts and objectives.


class Timing(NamedTuple):
    step_seconds: float
    loading_seconds: float
    idle_seconds: float = 0.0  # The part of the loading in which the devices had no earlier step to run.


def send(writer: Writer, step: int, record: Record) -> None:
    """Writes a record, and ends the run with a message if a file cannot take it."""
    try:
        writer(step, record)
    except OSError as error:
        raise RunError(f"Writing the metrics of step {step} failed: {error}.") from error


def without_time(record: Record) -> Record:
    """Returns a record's metrics, for a writer that keeps the time of day by itself and would chart it."""
    return {name: value for name, value in record.items() if name != TIME}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond that it is infinite, which JSON cannot hold.


class Reporter:
    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        chip: Chip | None,
        since: tuple[int, int] = (0, 0),
        frozen: Iterable[ModelSpec] = (),
    ) -> None:
        """Reports steps of one batch size. `since` is the first such step, and the number of tokens before it."""
        self.since = since
        self.config, self.devices = config, layout.devices
        self.cross_entropy_weight = objective_of(config).cross_entropy_weight()
        self.tokens = layout.global_batch * config.max_target_length  # Padding included.
        self.flops = self.tokens * step_flops_per_token(model, frozen, config.max_target_length, config.flops_form)
        self.peak = config.peak_device_tflops or (chip.bf16_tflops if chip and model.dtype == "bfloat16" else None)

    def total_tokens(self, step: int) -> int:
        return self.since[1] + (step + 1 - self.since[0]) * self.tokens

    def training(self, step: int, stats: Stats, timing: Timing) -> Record:
        entropy, z = stats["cross_entropy"] / stats["divisor"], stats["z"] / stats["divisor"]
        loss = entropy + self.config.z_loss_multiplier * z
        record = {
            "loss": self.cross_entropy_weight * loss,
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
        }
        if "divergence" in stats:
            divergence = stats["divergence"] / stats["divisor"]
            term = self.config.distill_alpha * self.config.distill_temperature**2 * divergence
            record |= {"loss": record["loss"] + term, "distill_loss": term, "distill_loss_unscaled": divergence}
        if self.config.filtered:
            record["masked_instance_fraction"] = stats["masked_sequences"]
        record = self._with_aux(record, stats.get(AUX, {}))
        if not stats["tokens"]:  # A mean over no targets has no value.
            record = {name: value for name, value in record.items() if "loss" not in name and "perplexity" not in name}
        speed = {f"perf/{name}": value for name, value in self._speed(step, timing).items()}
        speed[DATA_WAIT] = min(max([timing.idle_seconds, *stats.get(WAITS, ())]), timing.step_seconds)
        skipped = {"optim/step_skipped": stats["skipped"]} if "skipped" in stats else {}
        layers = stats[HEALTH].record() if HEALTH in stats else {}
        return {f"learning/{name}": value for name, value in record.items()} | skipped | speed | layers

    def _with_aux(self, record: Record, aux: Mapping[str, Any]) -> Record:
        """Adds the losses and metrics of the model's parts and of the objective."""
        for name, reported in aux.items():
            own = reported.reduction.record(name, reported.values, reported.layers, self.config)
            if taken := sorted(own.keys() & record.keys()):
                raise InputError(f"A plug-in reports {taken[0]}, and so does the trainer. Give it another name.")
            record = record | own
            record["loss"] += sum(own[each] for each in reported.reduction.loss_names(name))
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
