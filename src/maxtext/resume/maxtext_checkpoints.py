"""Checks a job that continues one of MaxText's checkpoints, whose position in the data cannot be used here."""

from pathlib import Path

from maxtext.configs.schema import Config
from maxtext.errors import InputError


def check_data_may_restart(config: Config, path: Path) -> None:
    if config.dataset_type != "synthetic" and not config.restart_data:
        raise InputError(
            f"MaxText wrote {path}, and its position in the data cannot be carried over. Name only data that it has "
            "not trained on, or data that may be read again, and add restart_data=true."
        )
