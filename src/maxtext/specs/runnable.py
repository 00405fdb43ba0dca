"""Refuses the settings that `train` would refuse only once it has its devices."""

from collections.abc import Iterator
from contextlib import contextmanager

from maxtext.configs import checks
from maxtext.configs.budget import at_stage, sized
from maxtext.configs.derived import Stage, micro_batch_sequences, stages
from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.layers.stacks import all_weights
from maxtext.specs.balancing import sequences_at_once
from maxtext.specs.groups import groups_of
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import Layout, layout
from maxtext.specs.model import ModelSpec, model_spec
from maxtext.specs.sharding import weight_axes
from maxtext.specs.tuning import tune

# The compute capability that each of Transformer Engine's recipes needs.
CAPABILITIES = {"te_fp8_delayedscaling": 89, "te_fp8_currentscaling": 89, "te_mxfp8": 100, "te_nvfp4": 100}


def check(config: Config, chip: Chip | None, devices: int, slices: int) -> None:
    """Raises unless every batch size of the job can run on these devices. Without a `chip`, they are CPUs."""
    check_quantization(config, chip)
    if config.num_slices not in (-1, slices):
        raise InputError(f"num_slices={config.num_slices}, but the devices form {slices}. Set num_slices=-1.")
    config, model = sized(config, devices), model_spec(config)
    groups_of(config, model)
    check_step(config, model, chip, layout(config, devices, slices))
    check_smaller_batches(config, chip, devices, slices)


def check_smaller_batches(config: Config, chip: Chip | None, devices: int, slices: int) -> None:
    """Raises unless each batch size before the full one can run on these devices. The config must be `sized`."""
    for stage in stages(config, devices)[:-1]:
        with ramping(config, stage, devices) as smaller:
            check_step(smaller, model_spec(config), chip, layout(smaller, devices, slices))


@contextmanager
def ramping(config: Config, stage: Stage, devices: int) -> Iterator[Config]:
    """Gives the checked config of one of the batch sizes before the full one, and names that size in any refusal."""
    try:
        checks.check(smaller := at_stage(config, stage))
        yield smaller
    except InputError as error:
        size = stage.per_device_batch_size
        if config.batch_phase_sizes:
            batch = micro_batch_sequences(devices, size) * stage.gradient_accumulation_steps
            raise InputError(
                f"batch_phase_sizes has {batch}, which cannot run on {devices} device(s): {error}\nChange that size, "
                f"as to a multiple of the micro-batch of {micro_batch_sequences(devices, config.sequences_per_device)}"
                " sequences. If the run is past that phase, remove the phase and add allow_data_change=true."
            ) from error
        raise InputError(
            f"per_device_batch_size_start and its increment lead to {size:g} sequences a device. {error}"
        ) from error


def check_quantization(config: Config, chip: Chip | None) -> None:
    """Refuses a recipe of Transformer Engine that the chip lacks."""
    name = config.quantization
    if not config.has_te_recipe:
        return
    if not chip or chip.platform != "gpu":
        raise InputError(f"quantization={name} needs NVIDIA GPUs. Use fp8_full, which runs on any device.")
    if chip.compute_capability and chip.compute_capability < CAPABILITIES.get(name, 0):
        others = [recipe for recipe, least in CAPABILITIES.items() if least <= chip.compute_capability]
        raise InputError(
            f"quantization={name} needs a GPU of compute capability {CAPABILITIES[name] / 10}, and the {chip.name} "
            f"has {chip.compute_capability / 10}. Use {' or '.join(others or ['te_no_quant'])}."
        )


def check_step(config: Config, model: ModelSpec, chip: Chip | None, found: Layout) -> None:
    """Raises unless a step of this model can run in this layout."""
    replica = found.replica
    tune(config, model, chip.platform if chip else "cpu", sequences_at_once(config, replica), replica, chip=chip)
    for name, (entry, _) in all_weights(model).items():
        weight_axes(name, entry.shape, tuple(entry.sizes), replica.sizes)
        if config.shard_optimizer_over_data:
            weight_axes(name, entry.shape, tuple(entry.sizes), replica.sizes, over_data=True)
