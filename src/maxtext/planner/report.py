"""A plan as text and as JSON."""

from dataclasses import asdict
from typing import Any, NamedTuple

from maxtext.planner.kernels import own_kernels
from maxtext.planner.trainer import Plan
from maxtext.specs.hardware import GIB

PARTS = {
    "weights": "weights_gb",
    "optimizer state": "optimizer_gb",
    "gradients": "gradients_gb",
    "kept activations": "activations_gb",
    "working memory": "working_gb",
}
LESS_SURE = (
    "A TPU's memory is less sure than a GPU's, as its compiler has needed far more than this count. So a fit needs a "
    "wider margin. With libtpu, --verify asks that compiler"
)


class Row(NamedTuple):
    """A plan, with the command that trains it, and what the compiler said if it was asked."""

    plan: Plan
    command: str
    compiled: dict[str, Any] | None = None

    @property
    def fits(self) -> bool:
        return self.compiled["fits"] if self.compiled else self.plan.analysis.feasible


def gib(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"


def memory_parts(plan: Plan) -> dict[str, float]:
    return {name: 1e9 * getattr(plan.analysis.memory_breakdown, field) for name, field in PARTS.items()}


def memory_needed(plan: Plan) -> str:
    """Returns the figures that decide whether a job fits, as a phrase."""
    with_margin, chip = 1e9 * plan.analysis.memory_breakdown.with_margin_gb, plan.job.chip
    offered = f"{gib(plan.job.capacity_bytes)} that a device offers"
    if plan.job.capacity_bytes != chip.memory_bytes:
        offered += f" (JAX's {plan.job.capacity_bytes / chip.memory_bytes:.0%} of its {chip.memory_gib:g} GiB)"
    return f"about {gib(plan.peak_bytes)}, or {gib(with_margin)} with the estimate's margin, of the {offered}"


def summary(row: Row) -> list[tuple[str, str]]:
    plan = row.plan
    analysis, speed, chip, cluster = plan.analysis, plan.analysis.throughput, plan.job.chip, plan.job.cluster
    verdict = "fits" if analysis.feasible else "DOES NOT FIT"
    if not analysis.feasible and plan.peak_bytes <= plan.job.capacity_bytes:
        verdict = "TOO CLOSE TO TELL. --verify asks the compiler"
    compiled = (
        row.compiled and f"{gib(row.compiled['peak_bytes_per_device'])}: {'fits' if row.fits else 'DOES NOT FIT'}"
    )
    if row.compiled and row.compiled["remat_policy"] != plan.tuning.remat_policy:
        compiled = f"{compiled}, after a step down to remat_policy={row.compiled['remat_policy']}"
    times = sorted(speed.seconds.items(), key=lambda item: -item[1])
    lines = [
        ("Target", f"{cluster.chips:,} x {chip.name}: {plan.layout}"),
        ("Model", f"{analysis.total_params:,} parameters, {analysis.active_params_per_token:,} active"),
        ("Batch", f"{plan.layout.global_batch:,} rows, {plan.job.tokens_per_step:,} tokens a step"),
        ("Kernels", str(plan.tuning)),
        ("Peak memory a device", f"{gib(plan.peak_bytes)} of {gib(plan.job.capacity_bytes)}: {verdict}"),
        *((f"  {name}", gib(size)) for name, size in memory_parts(plan).items()),
        ("With the margin", gib(1e9 * analysis.memory_breakdown.with_margin_gb)),
        ("The compiler's peak", compiled),
        ("Host memory a device", analysis.memory_breakdown.host_gb and gib(1e9 * analysis.memory_breakdown.host_gb)),
        ("Step", f"{speed.step_time_s:.3g} s"),
        *((f"  {name}", f"{time / speed.step_time_s:.0%}") for name, time in times if time > speed.step_time_s / 200),
        ("Speed", f"{speed.tokens_per_second_per_chip:,.0f} tokens/s a chip, {speed.mfu:.1%} MFU"),
        ("Likely range", "{:,.0f} to {:,.0f} tokens/s a chip".format(*_speeds(plan))),
        (
            "Calibration",
            (factor := plan.conditions.speed) and f"measured at {factor:.2f} times the planner's own speed",
        ),
        ("Bottleneck", f"{speed.bottleneck}, besides the matmuls"),
        ("Outside matmuls", (own := own_kernels(plan.job)) and f"{own.bytes / 1e9:,.0f} GB a step and device"),
        ("Kernel launches a step", own and f"{own.launches:,.0f}"),
        ("Sent a step and device", ", ".join(_sent(plan))),
        ("Between nodes", chip.platform == "gpu" and cluster.num_nodes > 1 and _network(plan)),
        ("The run", f"{plan.config.steps:,} steps: {plan.days:,.2f} days, {plan.chip_hours:,.0f} chip-hours"),
        *((f"  {name}", f"{time / 86400:,.2f} days") for name, time in plan.duration.seconds.items() if time),
        ("Best checkpoint_period", _best_period(plan)),
        *(("Not counted", what) for what in plan.duration.uncounted),
        ("Note", chip.platform == "tpu" and not row.compiled and LESS_SURE),
        ("Note", plan.config.planning_only and "train refuses this model, as it has only its sizes"),
    ]
    return [(label, str(text)) for label, text in lines if text]


def ranking(rows: list[Row]) -> list[list[str]]:
    """With its heading."""
    verified = any(row.compiled for row in rows)
    table = [
        ["Layout", "Rows a device", "RematPolicy", "Memory", *["Compiler"] * verified, "Tokens/s a chip", "MFU", "Days"]
    ]
    for plan, _, compiled in rows:
        config, speed = plan.config, plan.analysis.throughput
        checked = (
            f"{gib(compiled['peak_bytes_per_device'])}{'' if compiled['fits'] else ', too much'}" if compiled else ""
        )
        table.append(
            [
                str(plan.layout),
                f"{config.per_device_batch_size:.4g} x {config.gradient_accumulation_steps}",
                _kept(plan),
                gib(plan.peak_bytes),
                *[checked] * verified,
                f"{speed.tokens_per_second_per_chip:,.0f}",
                f"{speed.mfu:.1%}",
                f"{plan.days:,.2f}",
            ]
        )
    return table


def text(best: Row, ranked: list[Row]) -> str:
    lines = [f"{label:<26}{value}" for label, value in summary(best)]
    if ranked:
        table = ranking(ranked)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table), "", best.command]
    return "\n".join(lines)


def as_json(row: Row) -> dict[str, Any]:
    plan, analysis, own = row.plan, row.plan.analysis, own_kernels(row.plan.job)
    return {
        "fits": row.fits,
        "peak_bytes_per_device": plan.peak_bytes,
        "compiled_peak_bytes_per_device": row.compiled and row.compiled["peak_bytes_per_device"],
        "capacity_bytes_per_device": plan.job.capacity_bytes,
        **asdict(analysis.throughput),
        "bottleneck": analysis.throughput.bottleneck,
        "tokens_per_second_per_chip_range": _speeds(plan),
        "peak_bytes_with_margin": round(1e9 * analysis.memory_breakdown.with_margin_gb),
        "days": plan.days,
        "days_by_cause": {name: time / 86400 for name, time in plan.duration.seconds.items()},
        "best_checkpoint_period": plan.duration.best_period,
        "chip_hours": plan.chip_hours,
        "parameters": analysis.total_params,
        "tokens_per_step": plan.job.tokens_per_step,
        "mesh": plan.layout.sizes,
        "memory": asdict(analysis.memory_breakdown),
        "communication": {axis: each._asdict() for axis, each in analysis.communication._asdict().items()},
        "bytes_outside_matmuls": own and round(own.bytes),
        "kernel_launches": own and round(own.launches),
        "bytes_between_nodes": round(_between_nodes(plan)),
        "command": row.command,
    }


def _speeds(plan: Plan) -> list[float]:
    return [plan.analysis.throughput.tokens_per_second_per_chip * (1 + sign * plan.spread) for sign in (-1, 1)]


def _between_nodes(plan: Plan) -> float:
    return 1e9 * sum(each.between_nodes_gb for each in plan.analysis.communication)


def _network(plan: Plan) -> str:
    chip = plan.job.chip
    others = [f"{name} has {rate:g}" for name, rate in chip.machines.items() if rate != chip.scale_out_gb_per_s]
    beyond = f", beyond {chip.fabric_chips} GPUs" if chip.fabric_chips else ""
    hint = f". compile_topology={' and '.join(others)}" if others else ""
    return f"{_between_nodes(plan) / 1e9:,.1f} GB a step, at {chip.scale_out_gb_per_s:g} GB/s a GPU{beyond}{hint}"


def _best_period(plan: Plan) -> str:
    best = plan.at_best_period()
    return f"{best.config.checkpoint_period:,}, for {best.days:,.2f} days" if plan.config.enable_checkpointing else ""


def _sent(plan: Plan) -> list[str]:
    volumes = {axis: each.total_volume_per_step_gb for axis, each in plan.analysis.communication._asdict().items()}
    return [f"{axis} {gib(1e9 * volume)}" for axis, volume in volumes.items() if volume]


def _kept(plan: Plan) -> str:
    kept, policy = plan.tuning.kept, plan.tuning.remat_policy
    if policy == "custom" and kept:
        policy = "inputs on the host" if kept.host else "context"
    return policy + ", optimizer too" * plan.config.optimizer_memory_host_offload
