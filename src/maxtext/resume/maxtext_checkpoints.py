"""Recognizes MaxText's checkpoints, whose position in the data cannot be used here."""

from pathlib import Path

from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.storage import access


def written_by_maxtext(path: Path) -> bool:
    return not access.exists(path / "manifest") and access.exists(path / "items" / "_METADATA")


def check_data_may_restart(config: Config, path: Path) -> None:
    if config.dataset_type != "synthetic" and not config.restart_data:
        raise InputError(
            f"MaxText wrote {path}, and its position in the data cannot be carried over. Name only data that it has "
            "not trained on, or data that may be read again, and add restart_data=true."
        )
