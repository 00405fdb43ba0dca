"""An optimizer: Lion, which steps by the sign of its momentum and keeps one array for each weight."""

import pydantic

from maxtext import plugins


class Options(pydantic.BaseModel):
    lion_b1: float = pydantic.Field(0.9, ge=0, lt=1)
    lion_b2: float = pydantic.Field(0.99, ge=0, lt=1)


@plugins.optimizer("lion", Options, state_arrays=1)
def lion(config, schedule, decayed, options):
    """`schedule` gives a step's learning rate, and `decayed` says which weights adamw_mask leaves to decay."""
    import optax  # Here and not at the top, so that `plan` stays quick.

    return optax.lion(schedule, options.lion_b1, options.lion_b2, weight_decay=config.adam_weight_decay, mask=decayed)
