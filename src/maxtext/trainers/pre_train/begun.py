"""The settings with which a stored run goes on, agreed between the hosts."""

import jax

from maxtext.checkpoint import manifest
from maxtext.configs.schema import Config
from maxtext.parallel import peers


def as_begun(config: Config) -> Config:
    """Settles the keys of the data's order that are at auto, so that a run goes on as it began."""
    with peers.together():
        saved = manifest.begun(config) if config.dataset_type != "synthetic" and jax.process_index() == 0 else None
    return config.model_copy(update=peers.first_hosts(manifest.settled(config, saved)))
