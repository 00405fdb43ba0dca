"""Checks the folders that `export`, `average` and `grow` are given to read and to write. No JAX is imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maxtext.checkpoint import record, steps
from maxtext.errors import InputError, accessing
from maxtext.storage import access, lease, temporary
from maxtext.storage.paths import resolve_parents, user_path


def source_step(name: str, command: str, fix: str) -> Path:
    """Returns the step that `name` means, which must have a manifest. `fix` says what to give in place of no step."""
    with accessing(name):
        path = record.step_of(name)
    if path is None:
        raise InputError(f"{name} holds no checkpoint. {fix}")
    if not access.exists(path / "manifest"):
        raise InputError(
            f"{path} has no manifest of its settings. If MaxText wrote it, train from it with its settings and "
            f"load_parameters_path, learning_rate=0 steps=1, and {command} that run."
        )
    return path


def empty_folder(name: str, order: str) -> Path:
    """Returns the folder OUT, which must be new or empty. `order` says where OUT stands among the arguments.

    The leftovers of a killed attempt do not count.
    """
    out = resolve_parents(user_path(name)).absolute()
    others = [path for path in access.children(out) if not path.name.startswith(temporary.PREFIX)]
    others = [path for path in others if path.name not in ("checkpoints", lease.LOCK, lease.LEASE)]
    if access.is_file(out) or others or not steps.holds_only_temporary_folders(out / "checkpoints"):
        raise InputError(f"{name} exists and is not an empty folder. {order}: give a new one.")
    return out


@contextmanager
def leased(out: Path, order: str) -> Iterator[lease.Lease]:
    """Holds the lease of a folder from `empty_folder`."""
    held = lease.Lease(out, remedy="give another OUT")
    try:
        empty_folder(str(out), order)  # Again, as another command can have finished in the meantime.
        yield held
    finally:
        held.remove()
