"""Turns on JAX's persistent compilation cache, where it is safe."""

import os
from functools import partial

import jax

from maxtext.configs.schema import Config
from maxtext.errors import note
from maxtext.runtime import determinism, peers
from maxtext.storage import access
from maxtext.storage.paths import user_path


def folder_for(config: Config, platform: str) -> str:
    """Returns the compilation cache's folder, or an empty string if a cache could make processes wait forever.

    With XLA's autotuning, each process on GPUs does a share of the timings for all, so one that loads a program leaves
    the others waiting. A shared folder does not help, as each process looks for itself and takes a failed read for a
    miss. A TPU's compiler works alone.
    """
    no_autotuning = config.deterministic and determinism.autotuning_is_off(config.compile_xla_flags)
    if (platform == "gpu" and no_autotuning) or platform == "tpu" or not peers.is_multi_process():
        return config.jax_cache_dir
    if config.jax_cache_dir:
        note("without effect here: jax_cache_dir (not for several processes on CPUs, or on GPUs with autotuning)")
    return ""


def use(folder: str) -> None:
    """Points JAX's compilation cache at a folder. An empty string turns the cache off."""
    path = user_path(folder).absolute()
    if folder and "://" not in folder:
        access.with_retries(f"jax_cache_dir={folder}", partial(path.mkdir, parents=True, exist_ok=True))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # The first weights' program too.
    setting = str(path) if folder else None
    if setting != jax.config.jax_compilation_cache_dir:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", setting)
        compilation_cache.reset_cache()  # JAX reads the setting once, and an earlier run may have used another.
