"""Formats a plan as text and as JSON."""

from dataclasses import asdict
from typing import Any, NamedTuple

from maxtext.configs.budget import batches, described_batches
from maxtext.planner import storage
from maxtext.planner.kernels import step_kernels
from maxtext.planner.memory import frozen_bytes
from maxtext.planner.trainer import Plan
from maxtext.specs import lora
from maxtext.specs.hardware import GIB

MEMORY_FIELDS = {
    "weights": "weights_gb",
    "optimizer state": "optimizer_gb",
    "gradients": "gradients_gb",
    "kept activations": "activations_gb",
    "working memory": "working_gb",
}
TPU_NOTE = (
    "A TPU's memory is less sure than a GPU's, as its compiler has needed far more than this count. So a fit needs a "
    "wider margin. With libtpu, --verify asks that compiler"
)


class Candidate(NamedTuple):
    """A plan, with the command that trains it and, after --verify, the report of train_compile."""

    plan: Plan
    command: str
    compiled: dict[str, Any] | None = None

    @property
    def fits(self) -> bool:
        return self.compiled["fits"] if self.compiled else self.plan.analysis.feasible


def gib(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"


def memory_parts(plan: Plan) -> dict[str, float]:
    """Returns the bytes of a device's peak memory, by what they hold."""
    return {name: 1e9 * getattr(plan.analysis.memory_breakdown, field) for name, field in MEMORY_FIELDS.items()}


def memory_needed(plan: Plan) -> str:
    """Returns the figures that decide whether a job fits, as a phrase."""
    with_margin, chip = 1e9 * plan.analysis.memory_breakdown.with_margin_gb, plan.job.chip
    offered = f"{gib(plan.job.capacity_bytes)} that a device offers"
    if plan.job.capacity_bytes != chip.memory_bytes:
        offered += f" (JAX's {plan.job.capacity_bytes / chip.memory_bytes:.0%} of its {chip.memory_gib:g} GiB)"
    return f"about {gib(plan.peak_bytes)}, or {gib(with_margin)} with the estimate's margin, of the {offered}"


def summary(candidate: Candidate) -> list[tuple[str, str]]:
    """Returns the labels and values that describe a plan. A label that starts with a space details the one above."""
    plan = candidate.plan
    analysis, speed, chip, cluster = plan.analysis, plan.analysis.throughput, plan.job.chip, plan.job.cluster
    verdict = "fits" if analysis.feasible else "DOES NOT FIT"
    if not analysis.feasible and plan.peak_bytes <= plan.job.capacity_bytes:
        verdict = "TOO CLOSE TO TELL. --verify asks the compiler"
    own, factor = step_kernels(plan.job), plan.conditions.speed
    times = sorted(speed.seconds.items(), key=lambda item: -item[1])
    batch_sizes = batches(plan.config, plan.layout.devices)
    lines = [
        ("Target", f"{cluster.chips:,} x {chip.name}: {plan.layout}"),
        ("Model", f"{analysis.total_params:,} parameters, {analysis.active_params_per_token:,} active"),
        ("LoRA", plan.config.lora_rank and f"only {lora.parameters(plan.job.shape.model):,} more parameters train"),
        *(("Frozen model", f"{each.total:,} parameters, {each.active:,} active") for each in plan.job.shape.frozen),
        ("Batch", f"{plan.layout.global_batch:,} sequences, {plan.job.tokens_per_step:,} tokens a step"),
        ("  in phases", len(batch_sizes) > 1 and described_batches(batch_sizes)),
        ("Kernels", str(plan.tuning)),
        ("Peak memory a device", f"{gib(plan.peak_bytes)} of {gib(plan.job.capacity_bytes)}: {verdict}"),
        *((f"  {name}", gib(size)) for name, size in memory_parts(plan).items()),
        ("Frozen among the weights", plan.job.frozen and gib(frozen_bytes(plan.job))),
        ("With the margin", gib(1e9 * analysis.memory_breakdown.with_margin_gb)),
        ("The compiler's peak", _compilers_peak(candidate)),
        ("Host memory a device", analysis.memory_breakdown.host_gb and gib(1e9 * analysis.memory_breakdown.host_gb)),
        ("Step", f"{speed.step_time_s:.3g} s"),
        *((f"  {name}", f"{time / speed.step_time_s:.0%}") for name, time in times if time > speed.step_time_s / 200),
        ("N-gram table", plan.job.shape.ngram_tables and not plan.config.lora_rank and _ngram_table(plan)),
        ("Speed", f"{speed.tokens_per_second_per_chip:,.0f} tokens/s a chip, {speed.mfu:.1%} MFU"),
        ("Likely range", "{:,.0f} to {:,.0f} tokens/s a chip".format(*_speeds(plan))),
        ("Calibration", factor and f"measured at {factor:.2f} times the planner's own speed"),
        ("Bottleneck", f"{speed.bottleneck}, besides the matmuls"),
        ("Outside matmuls", own and f"{own.bytes / 1e9:,.0f} GB a step and device"),
        ("Kernel launches a step", own and f"{own.launches:,.0f}"),
        ("Sent a step and device", ", ".join(_sent(plan))),
        ("Between nodes", chip.platform == "gpu" and cluster.num_nodes > 1 and _network(plan)),
        ("The run", f"{plan.config.steps:,} steps: {plan.days:,.2f} days, {plan.chip_hours:,.0f} chip-hours"),
        *((f"  {name}", f"{time / 86400:,.2f} days") for name, time in plan.duration.seconds.items() if time),
        ("Best checkpoint_period", _best_period(plan)),
        *_checkpoints(plan),
        *(("Not counted", what) for what in plan.duration.uncounted),
        ("Note", chip.platform == "tpu" and not candidate.compiled and TPU_NOTE),
        ("Note", plan.config.planning_only and "train refuses this model, as it has only its sizes"),
    ]
    return [(label, str(text)) for label, text in lines if text]  # A line with no value does not apply to this plan.


def _checkpoints(plan: Plan) -> list[tuple[str, str]]:
    """Returns the lines that say what the run's checkpoints take."""
    if not (found := plan.storage).saved:
        return []
    parts = ", ".join(f"{name} {storage.decimal_size(count)}" for name, count in found.parts.items())
    return [("Checkpoints", str(found)), ("In a checkpoint", parts)]


def _ngram_table(plan: Plan) -> str:
    seconds = plan.analysis.throughput.seconds.get("n-gram table", 0)
    return f"{plan.job.ngram_weights:,.0f} weights a device. Each step updates them all, in {seconds:.2g} s"


def _compilers_peak(candidate: Candidate) -> str:
    """Describes the result of --verify, or returns an empty string if the plan was not compiled."""
    if not candidate.compiled:
        return ""
    text = f"{gib(candidate.compiled['peak_bytes_per_device'])}: {'fits' if candidate.fits else 'DOES NOT FIT'}"
    if candidate.compiled["remat_policy"] != candidate.plan.tuning.remat_policy:
        text += f", after a fallback to remat_policy={candidate.compiled['remat_policy']}"
    return text


def ranking(candidates: list[Candidate]) -> list[list[str]]:
    """Returns a table of plans: a heading, and then one line for each."""
    verified = any(candidate.compiled for candidate in candidates)
    table: list[list[str]] = []
    for plan, _, compiled in candidates:
        config, speed = plan.config, plan.analysis.throughput
        cells = {
            "Layout": str(plan.layout),
            "Batch a device": f"{config.sequences_per_device:.4g} x {config.gradient_accumulation_steps}",
            "Remat policy": _remat_policy(plan),
            "Memory": gib(plan.peak_bytes),
        }
        if compiled:
            cells["Compiler"] = gib(compiled["peak_bytes_per_device"]) + ("" if compiled["fits"] else ", too much")
        elif verified:
            cells["Compiler"] = ""
        cells["Tokens/s a chip"] = f"{speed.tokens_per_second_per_chip:,.0f}"
        cells["MFU"] = f"{speed.mfu:.1%}"
        cells["Days"] = f"{plan.days:,.2f}"
        if not table:
            table.append(list(cells))
        table.append(list(cells.values()))
    return table


def text(best: Candidate, ranked: list[Candidate]) -> str:
    """Returns the summary of the best plan for a terminal, with the ranking if there was a search."""
    lines = [f"{label:<26}{value}" for label, value in summary(best)]
    if ranked:
        table = ranking(ranked)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table), "", best.command]
    return "\n".join(lines)


def as_json(candidate: Candidate) -> dict[str, Any]:
    """Returns a plan's figures for report_file."""
    plan, analysis, own = candidate.plan, candidate.plan.analysis, step_kernels(candidate.plan.job)
    stored = plan.storage
    return {
        "fits": candidate.fits,
        "peak_bytes_per_device": plan.peak_bytes,
        "compiled_peak_bytes_per_device": candidate.compiled and candidate.compiled["peak_bytes_per_device"],
        "capacity_bytes_per_device": plan.job.capacity_bytes,
        **asdict(analysis.throughput),
        "bottleneck": analysis.throughput.bottleneck,
        "tokens_per_second_per_chip_range": _speeds(plan),
        "peak_bytes_with_margin": round(1e9 * analysis.memory_breakdown.with_margin_gb),
        "days": plan.days,
        "days_by_cause": {name: time / 86400 for name, time in plan.duration.seconds.items()},
        "best_checkpoint_period": plan.duration.best_period,
        "checkpoint_bytes": stored.each,
        "checkpoint_bytes_by_part": stored.parts,
        "checkpoints_saved": stored.saved,
        "checkpoints_kept": stored.kept,
        "checkpoint_bytes_kept": stored.total,
        "checkpoint_warning": storage.warning(plan.config, stored) or None,
        "chip_hours": plan.chip_hours,
        "parameters": analysis.total_params,
        "frozen_parameters": sum(each.total for each in plan.job.shape.frozen),
        "tokens_per_step": plan.job.tokens_per_step,
        "global_batch_from_step": batches(plan.config, plan.layout.devices),
        "mesh": plan.layout.sizes,
        "memory": asdict(analysis.memory_breakdown),
        "communication": {axis: each._asdict() for axis, each in analysis.communication._asdict().items()},
        "bytes_outside_matmuls": own and round(own.bytes),
        "kernel_launches": own and round(own.launches),
        "bytes_between_nodes": round(_between_nodes(plan)),
        "command": candidate.command,
    }


def _speeds(plan: Plan) -> list[float]:
    """Returns the low and the high end of the likely tokens a second and chip."""
    return [plan.analysis.throughput.tokens_per_second_per_chip * (1 + sign * plan.spread) for sign in (-1, 1)]


def _between_nodes(plan: Plan) -> float:
    """Returns the bytes that a device sends to other nodes in a step."""
    return 1e9 * sum(each.between_nodes_gb for each in plan.analysis.communication)


def _network(plan: Plan) -> str:
    """Describes the traffic between GPU nodes, and the network that the plan assumes."""
    chip = plan.job.chip
    others = [f"{name} has {rate:g}" for name, rate in chip.machines.items() if rate != chip.scale_out_gb_per_s]
    beyond = f", beyond {chip.fabric_chips} GPUs" if chip.fabric_chips else ""
    hint = f". compile_topology={' and '.join(others)}" if others else ""
    return f"{_between_nodes(plan) / 1e9:,.1f} GB a step, at {chip.scale_out_gb_per_s:g} GB/s a GPU{beyond}{hint}"


def _best_period(plan: Plan) -> str:
    best = plan.at_best_period()
    return f"{best.config.checkpoint_period:,}, for {best.days:,.2f} days" if plan.config.enable_checkpointing else ""


def _sent(plan: Plan) -> list[str]:
    """Describes the bytes that a device sends over each mesh axis in a step."""
    volumes = {axis: each.total_volume_per_step_gb for axis, each in plan.analysis.communication._asdict().items()}
    return [f"{axis} {gib(1e9 * volume)}" for axis, volume in volumes.items() if volume]


def _remat_policy(plan: Plan) -> str:
    """Describes the plan's remat policy, and what it offloads to the host."""
    kept, policy = plan.tuning.remat, plan.tuning.remat_policy
    if policy == "custom" and kept:
        policy = "inputs on the host" if kept.host else "context"
    return f"{policy}, optimizer too" if plan.config.optimizer_memory_host_offload else policy
