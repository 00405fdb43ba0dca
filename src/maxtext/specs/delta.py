"""Chooses the kernel for the delta rule."""

from maxtext.configs.schema import Speed
from maxtext.specs.hardware import Chip
from maxtext.specs.model import ModelSpec


def delta_kernel(config: Speed, model: ModelSpec, chip: Chip | None, has_tokamax: bool) -> str:
    return "tokamax" if config.use_tokamax_kda else "chunked"
