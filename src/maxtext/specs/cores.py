"""Chooses how many of a CPU's cores run micro-batches of their own, instead of sharing each operation."""

import math

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.specs import counts
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec

FEWEST_FLOPS = 2e10  # In a smaller step, summing the cores' gradients costs more than it saves.
MOST_BYTES = 2**33  # Each core holds the weights, a micro-batch's gradient and its own sum.


def cores(config: Config, model: ModelSpec, layout: Layout, sequences_at_once: int, offered: int) -> int:
    """Returns how many of the `offered` cores take micro-batches of their own."""
    sequences, unit = layout.global_batch, config.rows_per_pass or sequences_at_once
    common = math.gcd(sequences, *config.batch_phase_sizes)  # All phases share the state, and so the cores.
    even = [count for count in divisors(common) if count == 1 or common // count % unit == 0]
    plain = not (config.enable_diloco or config.enable_rampup_batch_size or config.compiled_trainstep_file)
    if (asked := config.cpu_cores or 0) > 1:
        if not plain or offered < asked:
            raise InputError(
                f"cpu_cores={asked} is for the train command on one CPU device, without enable_diloco, "
                "enable_rampup_batch_size or compiled_trainstep_file. Set cpu_cores=auto."
            )
        if asked not in even:
            raise InputError(f"cpu_cores={asked} must give each core whole micro-batches. Use one of {even}.")
    flops = sequences * config.max_target_length * counts.flops_per_token(model, config.max_target_length).total
    most = min(offered, MOST_BYTES // (12 * counts.parameters(model))) if plain and flops >= FEWEST_FLOPS else 1
    return asked or max(count for count in even if count <= max(most, 1))
