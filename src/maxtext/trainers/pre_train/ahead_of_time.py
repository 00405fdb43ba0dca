"""Compiles the training step for devices that need not be here, and reports on the result."""

import math
import os
import re
from contextlib import ExitStack
from typing import Any

import jax

from maxtext.configs.budget import batches, described_batches, sized
from maxtext.configs.schema import Config
from maxtext.errors import InputError, RunError, brief, note
from maxtext.inspection.collectives import bytes_between_nodes, collectives
from maxtext.inspection.flops import matmul_flops
from maxtext.inspection.hlo import Module
from maxtext.inspection.report import CompileReport, size
from maxtext.inspection.traffic import traffic
from maxtext.parallel.mesh import slice_of_each_device
from maxtext.runtime import compilation_cache, gpus, hosts
from maxtext.runtime.memory import peak_bytes
from maxtext.runtime.topologies import described_devices
from maxtext.specs import counts, roofline, runnable
from maxtext.specs.hardware import Topology
from maxtext.storage.paths import user_path
from maxtext.trainers.pre_train import compiled_file, overlap, remat_fallback
from maxtext.trainers.pre_train.driver_stand_ins import described_driver, described_gpu
from maxtext.trainers.pre_train.memory_check import bytes_per_device
from maxtext.trainers.pre_train.program import Program

SOURCES_LISTED = 25
CUDNN_STAND_IN = (
    "cuDNN attention was lowered, which checks its types and shapes, but it compiles only on a real GPU. "
    "A stand-in with the same buffers was compiled in its place."
)
TE_STAND_IN = (
    "Transformer Engine's attention needs a real GPU. A stand-in with the same buffers was compiled in its place."
)


def compile_and_report(config: Config, topology: Topology | None) -> None:
    """Compiles the step for a topology, or for this machine if there is none, and prints the report."""
    with ExitStack() as stack:
        _compile_and_report(config, *_build_program(config, topology, stack))


def _compile_and_report(config: Config, program: Program, notes: list[str]) -> None:
    layout = program.layout
    runnable.check_smaller_batches(program.config, program.chip, layout.devices, layout.slices)
    if len(sizes := batches(program.config, layout.devices)) > 1:
        notes.append(f"The batch has {described_batches(sizes)}. This is the last, whose micro-batch is the largest.")
    note(f"compiling {program}")
    variants = overlap.step_variants(program)  # Under streaming DiLoCo, the report is for one that merges layers.
    program = variants[max(variants, key=lambda transfers: transfers.merge or 0)]
    held = program.shapes, program.frozen_weights
    state_bytes, compiled = bytes_per_device(held) - bytes_per_device(program.shapes.step), None
    if state_bytes > _capacity(program):
        report = _initial_report(program, program.trace_train_step().lower(), notes)
        report.peak_bytes_per_device = state_bytes
        report.notes.append("The state alone is too large, so nothing was compiled. The true peak is higher.")
    else:
        attempt = remat_fallback.best_attempt(program, say=notes.append)
        program, report = attempt.program, _initial_report(attempt.program, attempt.lowered, notes)
        compiled = _add_compiled(report, attempt)

    print(report)
    if config.report_file:
        report.write(user_path(config.report_file))
    if compiled is None or not report.fits:
        needed, capacity = size(report.peak_bytes_per_device), size(report.capacity_bytes_per_device)
        tips = "".join(f"\n  {tip}" for tip in _remedies(program, report))
        raise RunError(f"The job does not fit: it needs {needed} a device, of {capacity}. These would help:{tips}")
    if config.compiled_trainstep_file:
        compiled_file.write(user_path(config.compiled_trainstep_file), program, compiled)
        note(f"wrote {config.compiled_trainstep_file}")


def _build_program(config: Config, topology: Topology | None, stand_ins: ExitStack) -> tuple[Program, list[str]]:
    """Returns the program for the target devices, with notes for the report on any stand-ins that it uses."""
    if topology is None:
        # The cache is off, as a CPU program that was read from it cannot be written out again.
        devices = hosts.start(config.updated({"jax_cache_dir": ""}))
        return Program(sized(config, len(devices)), devices, capacity=gpus.offered_bytes(devices)), []
    compilation_cache.use("")  # A cached program can be read only with real devices.
    slices = max(config.compile_topology_num_slices, 1)
    if topology.chip.compute_capability and config.has_te_recipe:
        stand_ins.enter_context(described_driver(topology.chip.compute_capability))
    devices = described_devices(topology, slices)
    if topology.chip.platform == "gpu":
        stand_ins.enter_context(described_gpu(devices[0]))
    config = sized(config, len(devices))
    program = Program(config, devices, slices)
    if config.compiled_trainstep_file and config.te_overlap:
        raise InputError("compiled_trainstep_file: collective GEMMs set up their buffers while compiling. Remove it.")
    attention = {tuning.attention for tuning in program.tunings}
    if not any(kernel.startswith("cudnn") for kernel in attention):
        return program, []
    if config.compiled_trainstep_file:
        raise InputError(
            "compiled_trainstep_file: cuDNN attention compiles only on a real GPU. Run this there with hardware=gpu "
            "and no compile_topology, or set attention=blocked."
        )
    if "cudnn" in attention:
        program.trace_train_step().lower()
    explanation = CUDNN_STAND_IN if "cudnn" in attention else TE_STAND_IN
    return Program(config, devices, slices, stand_ins=True), [explanation]


def _initial_report(program: Program, lowered: jax.stages.Lowered, notes: list[str]) -> CompileReport:
    """Returns the part of the report that is known without compiling."""
    config, layout = program.config, program.layout
    tokens = layout.global_batch * config.max_target_length
    return CompileReport(
        target=f"{layout.slices} x {config.compile_topology or program.tuning.platform}, {layout.devices} device(s)",
        mesh=layout.sizes,
        parameters=counts.parameters(program.spec),
        tokens_per_step=tokens,
        kernels=str(program.tuning),
        capacity_bytes_per_device=_capacity(program),
        peak_bytes_per_device=0,
        weight_bytes_per_device=bytes_per_device((program.weights, program.frozen_weights)),
        optimizer_bytes_per_device=bytes_per_device(program.shapes)
        - bytes_per_device((program.weights, program.shapes.step)),
        model_flops_per_step=tokens
        * counts.step_flops_per_token(program.spec, program.frozen_specs, config.max_target_length, config.flops_form),
        matmul_flops_per_step=matmul_flops(lowered.compiler_ir(), layout.devices),
        notes=notes,
        remat_policy=program.tuning.remat_policy,
    )


def _capacity(program: Program) -> int:
    """Returns the bytes of memory that one device offers."""
    if program.capacity:
        return program.capacity
    limits = program.rules.mesh.devices.flat[0].memory_stats() or {}
    return limits.get("bytes_limit", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // program.layout.devices)


def _add_compiled(report: CompileReport, attempt: remat_fallback.CompileAttempt) -> jax.stages.Compiled | None:
    """Adds the compiler's figures to the report. Returns None if the compiler refused a step that does not fit."""
    program, _, compiled = attempt
    if isinstance(compiled, Exception):
        message = str(compiled)
        report.peak_bytes_per_device, report.capacity_bytes_per_device = _needed_and_available(message, report)
        report.notes.append(f"The compiler stopped: {brief(message.removeprefix('RESOURCE_EXHAUSTED: '))}")
        return None
    memory: Any = compiled.memory_analysis()
    report.peak_bytes_per_device = peak_bytes(compiled, program.tuning.platform)
    report.host_bytes_per_device = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
    _add_traffic(report, program, Module(compiled.as_text() or ""))
    return compiled


def _add_traffic(report: CompileReport, program: Program, module: Module) -> None:
    """Adds the step's collectives and memory traffic to the report, and on GPUs its roofline."""
    layout, on_tpu = program.layout, program.tuning.platform == "tpu"
    between_slices = " ".join(axis for axis, ways in zip(layout.axes, layout.dcn, strict=True) if ways > 1)
    # A TPU slice runs its own copy of the program, in which devices are numbered within the slice.
    sizes = dict(zip(layout.axes, layout.ici, strict=True)) if on_tpu else layout.sizes
    nodes = [0] * math.prod(layout.ici) if on_tpu else slice_of_each_device(layout)
    report.collectives = collectives(module, sizes, between_slices)
    report.bytes_between_nodes = bytes_between_nodes(module, nodes)
    if on_tpu:  # Its kernels also read on-chip memory, so their operands' sizes say little about time.
        return
    moved = traffic(module)
    report.bytes_outside_matmuls, report.kernel_launches = moved.bytes, moved.launches
    largest = moved.bytes_by_source.most_common(SOURCES_LISTED)
    report.largest_sources = [source._asdict() | {"bytes": count} for source, count in largest]
    if (chip := program.chip) and chip.platform == "gpu":
        flops = report.model_flops_per_step / layout.devices
        sent = 0 if layout.devices <= chip.fabric_chips else report.bytes_between_nodes  # NVLink may join the nodes.
        report.least_seconds = roofline.least_seconds(chip, flops, moved.bytes, sent)
        report.mfu_ceiling = roofline.mfu_ceiling(chip, report.least_seconds)


def _needed_and_available(message: str, report: CompileReport) -> tuple[int, int]:
    """Returns the bytes needed and available on a device, read from the compiler's out-of-memory message."""

    def to_bytes(number: str, unit: str) -> int:
        return int(float(number) * 1024 ** (1 + "KMGT".index(unit)))

    capacity = report.capacity_bytes_per_device
    if amounts := re.search(r"([\d.]+)([KMGT])\)? (?:of|exceeds available HBM \() ?([\d.]+)([KMGT])", message):
        needed, available = to_bytes(amounts[1], amounts[2]), to_bytes(amounts[3], amounts[4])
        # A message about temporaries alone leaves out the state, which the compiler has set aside.
        state = report.weight_bytes_per_device + report.optimizer_bytes_per_device
        return max(needed + (state if "temporaries" in message[:300] else 0), available + 1), available
    allocation = re.search(r"size=(\d+)", message)
    return max(int(allocation[1]) if allocation else 0, capacity + 1), capacity


def _remedies(program: Program, report: CompileReport) -> list[str]:
    """Returns the settings that would lower this job's memory."""
    config, tuning, sizes = program.config, program.tuning, program.layout.sizes
    optimizer = report.optimizer_bytes_per_device
    activations = report.activation_bytes_per_device > 0
    inputs_on_host = tuning.remat and "decoder_layer_input" in tuning.remat.host
    tips = {
        "remat_policy=full": activations and (tuning.remat is None or bool(tuning.remat.device)),
        "rows_per_pass=1, which keeps the batch, or a lower per_device_batch_size": activations
        and tuning.rows_per_pass > 1,
        "attention=autoselected": activations and tuning.attention == "dot_product",
        "num_vocab_tiling=auto": activations and not tuning.loss_tiles,
        "remat_policy=custom decoder_layer_input=offload": activations and not inputs_on_host,
        "a shorter max_target_length, or ici_context_parallelism with a lower per_device_batch_size": activations,
        "ici_fsdp_parallelism or dcn_fsdp_parallelism in place of data parallelism": sizes["data"] > 1,
        "shard_optimizer_over_data=true": sizes["data"] > 1 and not config.shard_optimizer_over_data,
        f"optimizer_memory_host_offload=true, which moves {size(optimizer)}": not config.optimizer_memory_host_offload,
        "mu_dtype=bfloat16": (config.mu_dtype or config.weight_dtype) == "float32"
        and config.opt_type in ("adamw", "muon"),
        "a larger compile_topology": True,
    }
    return [tip for tip, helps in tips.items() if helps]
