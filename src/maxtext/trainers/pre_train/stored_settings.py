"""Applies the settings that a resumed run takes from its checkpoint, on all hosts alike."""

from typing import Any

import jax

from maxtext.checkpoint import auto_keys, frozen, migrations, record
from maxtext.configs.schema import Config
from maxtext.convert.maxtext import load as from_maxtext
from maxtext.errors import note
from maxtext.runtime import peers
from maxtext.specs.balancing import is_unbalanced


def with_stored_settings(config: Config) -> Config:
    """Returns the config with the values that the run began with, where today's differ. Every host must call this."""
    with peers.synchronized_errors():
        changes = _changes(config) if jax.process_index() == 0 else {}
    return config.updated(peers.from_first_host(changes))


def _changes(config: Config) -> dict[str, Any]:
    """Returns the stored values of keys at auto and of keys with a new default, and the pinned paths to load."""
    start, kept = record.starting_point(config), {}
    if saved := start.continued:
        kept = migrations.preserved_settings(config, saved.config)
    elif start.kind in ("own", "load_full_state_path") and start.path and from_maxtext.wrote(start.path):
        kept = migrations.preserved_from_maxtext(config)
    elif start.kind == "random" and is_unbalanced(config):
        note(
            "nothing balances the experts, so from random weights a few can end up with all of the tokens. Set "
            f"balancing_recipe={'deepseek_v3' if config.routed_bias else 'switch'}, or a load_balance_loss_weight"
        )
    if kept:
        settings = " ".join(f"{key}={'auto' if value is None else value}" for key, value in kept.items())
        note(f"the run goes on as it began, with {settings}. A value that you give wins")
    return kept | auto_keys.resolve(config, saved) | start.pinned | frozen.pinned_teacher(config, start)
