"""Describes a run's model, its devices and the choices that were made for it."""

import math
from collections.abc import Iterator

from maxtext.configs.derived import syncs
from maxtext.configs.schema import Config, Splash
from maxtext.specs import counts
from maxtext.specs.kernels import Tuning
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec


def lines(config: Config, spec: ModelSpec, layout: Layout, tuning: Tuning, unknown_chip: str | None) -> Iterator[str]:
    """Yields the lines that a run prints at its start. `unknown_chip` names a chip that hardware.yml lacks."""
    yield (
        f"{counts.parameters(spec):,} parameters on {layout.devices} {tuning.platform} device(s) ({layout}), "
        f"{layout.global_batch} sequences of {config.max_target_length} tokens a step"
    )
    yield str(tuning)
    if config.enable_diloco:
        interval, fragments = syncs(config)
        each = f", so each of the {fragments} fragments every {interval * fragments}" if fragments > 1 else ""
        yield f"DiLoCo with {layout.size('diloco')} replica(s): a sync every {interval} step(s){each}"
    share = layout.micro_batch / layout.devices
    if not math.isclose(share, config.sequences_per_device, rel_tol=1e-5):
        yield f"per_device_batch_size is rounded down to {share:g}, for a whole number of sequences"
    given = [key for key in Splash.model_fields if getattr(config, key) not in (None, False, "head_dim_minor")]
    if given and not tuning.splash:
        yield f"without effect here: {', '.join(given)} (for Splash)"
    if unknown_chip and tuning.platform != "cpu" and config.remat_policy == "auto":
        yield f"hardware.yml lacks the {unknown_chip}, so remat_policy=auto means full. Name another policy if it fits"


def of_frozen(name: str, spec: ModelSpec) -> str:
    """Returns the line on a model that the objective runs and does not train."""
    return f"the frozen model {name} has {counts.parameters(spec):,} parameters, held in {spec.weight_dtype}"
