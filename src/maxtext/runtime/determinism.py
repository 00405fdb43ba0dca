"""Makes XLA, NCCL and Transformer Engine give the same bits in every run on GPUs."""

import os
import re

import jax.extend
from jax._src.xla_bridge import backends_are_initialized

from maxtext.errors import note

# With these, XLA times nothing, so it compiles the same program on every host, at every start, and with no GPU.
FLAGS = {
    "xla_gpu_exclude_nondeterministic_ops": "true",
    "xla_gpu_enable_scatter_determinism_expander": "true",  # Otherwise a scatter becomes a loop over its indices.
    "xla_gpu_autotune_level": "0",
    "xla_gpu_enable_triton_gemm": "false",  # Triton needs its tiles timed. cuBLAS has heuristics of its own.
    "xla_gpu_shard_autotuning": "false",
}
VARIABLES = {
    "NCCL_NVLS_ENABLE": "0",  # An NVSwitch adds in no fixed order. NCCL's own rings and trees have one.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
}
_autotuning_off = False  # Whether XLA has FLAGS as its defaults in this process.


def make_process_deterministic() -> None:
    """Turns on determinism for every program of this process, if JAX has not started. The user's environment wins."""
    global _autotuning_off
    for name, value in VARIABLES.items():
        if os.environ.setdefault(name, value) != value:
            note(f"{name}={os.environ[name]} is set, so runs can differ in their last bits. Unset it to avoid that")
    given = os.environ.get("XLA_FLAGS", "").strip()
    if backends_are_initialized() or not (given or "-").startswith("-"):  # It can also name a file of flags.
        return
    os.environ["XLA_FLAGS"] = " ".join([*(f"--{name}={value}" for name, value in FLAGS.items()), given])
    try:
        jax.extend.backend.get_compile_options(1, 1)  # XLA reads the variable here, and never again.
    finally:
        os.environ["XLA_FLAGS"] = given  # So that a process that this one starts has only the user's.
    _autotuning_off = not overridden(given)


def overridden(flags: str) -> list[str]:
    """Returns the names of those XLA flags in a string that undo one of ours."""
    given = re.findall(r"--(\w+)(?:=(\S*))?", flags)
    return [name for name, value in given if name in FLAGS and (value.lower() or "true") != FLAGS[name]]


def autotuning_is_off(compile_xla_flags: str) -> bool:
    """Returns whether XLA compiles every program without timing kernels, and so without waiting for other processes."""
    return _autotuning_off and not overridden(compile_xla_flags)


def holds(compile_xla_flags: str) -> bool:
    """Returns whether determinism was turned on in this process, and none of the user's settings undoes it."""
    as_we_set = all(os.environ.get(name) == value for name, value in VARIABLES.items())
    return as_we_set and autotuning_is_off(compile_xla_flags)
