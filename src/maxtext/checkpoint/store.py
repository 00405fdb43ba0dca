"""Saves and restores arrays with Orbax. They are stored under flat names, whatever the mesh or `scan_layers`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from maxtext.configs.schema import Checkpointing
from maxtext.errors import InputError, RunError, accessing, brief

# Orbax logs each failure with several tracebacks before it raises it. We report what it raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)


def by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Store:
    """Writes the checkpoints of one run."""

    def __init__(self, folder: Path, config: Checkpointing, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.max_num_checkpoints_to_keep,
            enable_async_checkpointing=config.async_checkpointing,
            cleanup_tmp_directories=True,
        )
        with accessing(f"base_output_directory: {folder}"):
            self.manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, state: Any, cursor: dict[str, int]) -> bool:
        """Returns once the arrays are copied off the devices: False if the step was saved already."""
        items = ocp.args.Composite(
            items=ocp.args.PyTreeSave(by_name(state)),
            iter=ocp.args.JsonSave(cursor),
            manifest=ocp.args.JsonSave(self.manifest),
        )
        with self._reporting():
            return step not in self.manager.all_steps() and self.manager.save(step, args=items, force=True)

    def check(self) -> None:
        """Raises the failure of a save that ran in the background."""
        with self._reporting():
            self.manager.check_for_errors()

    def close(self) -> None:
        with self._reporting():
            self.manager.wait_until_finished()
            self.manager.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            raise RunError(
                f"Saving to {self.folder} failed: {brief(error)}. Earlier checkpoints are intact."
            ) from error


def restore(path: Path, shapes: Any, prefix: str = "") -> Any:
    """The arrays of the step folder `path` whose names start with `prefix`, in the types and shardings of `shapes`."""
    wanted = {prefix + name: shape for name, shape in by_name(shapes).items()}
    checkpointer = ocp.PyTreeCheckpointer()
    with _reading(path):
        stored = checkpointer.metadata(path / "items").item_metadata.tree
    for name in sorted({*wanted, *(name for name in stored if name.startswith(prefix))}):
        has, needs = (tuple(arrays[name].shape) if name in arrays else "nothing" for arrays in (stored, wanted))
        if has != needs:
            raise InputError(
                f"{path} has {has} for the array {name}, where this run needs {needs}. Match its settings."
            )
    arguments = ocp.checkpoint_utils.construct_restore_args(wanted)
    with _reading(path):
        arrays = checkpointer.restore(path / "items", ocp.args.PyTreeRestore(wanted, arguments, partial_restore=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Move it away to use an earlier step.") from error
