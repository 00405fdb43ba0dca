"""Saves and restores arrays with Orbax. They are stored under flat names, whatever the mesh or `scan_layers`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.tree_util import keystr
from orbax.checkpoint.path import atomicity

from maxtext.checkpoint import s3
from maxtext.configs.buckets import is_remote
from maxtext.configs.schema import Checkpointing
from maxtext.errors import Damaged, InputError, RunError, accessing, brief, passing

# Orbax logs each failure with several tracebacks before it raises it. We report what it raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)

AVERAGED = "eval_params."  # The weights to evaluate and export, where those are not the `params.`.
HISTORY = "history."  # Recent statistics, all 0 at first. A run can do without those that a checkpoint lacks.


def by_name(tree: Any) -> dict[str, Any]:
    """A wrapper around an optimizer leaves the names of its arrays as they are."""
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path, simple=True, separator=".").replace(".wrapped", ""): leaf for path, leaf in leaves}


class Store:
    """Writes the checkpoints of one run."""

    def __init__(self, folder: Path, config: Checkpointing, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.max_num_checkpoints_to_keep,
            enable_async_checkpointing=config.async_checkpointing,
            cleanup_tmp_directories=True,
            # A bucket cannot rename a folder, so there a last file says that a step is whole.
            temporary_path_class=atomicity.CommitFileTemporaryPath if is_remote(folder) else None,
        )
        with accessing(f"base_output_directory: {folder}"):
            self.manager = ocp.CheckpointManager(_for_orbax(folder), options=options)

    def save(self, step: int, state: Any, cursor: dict[str, int], averaged: dict[str, Any] | None = None) -> bool:
        """Returns once the arrays are copied off the devices: False if the step was saved already."""
        items = ocp.args.Composite(
            items=ocp.args.PyTreeSave(by_name(state) | {AVERAGED + name: x for name, x in (averaged or {}).items()}),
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
    stored, needed = stored_shapes(path), {name: shape.shape for name, shape in wanted.items()}
    differing = {
        name for name in (*stored, *needed) if name.startswith(prefix) and stored.get(name) != needed.get(name)
    }
    for name in sorted(differing):
        if HISTORY not in name and (name in wanted or not name.startswith(AVERAGED)):
            has, needs = stored.get(name, "nothing"), needed.get(name, "nothing")
            raise InputError(
                f"{path} has {has} for the array {name}, where this run needs {needs}. Match its settings."
            )
    afresh = tuple(name.partition(HISTORY)[0] + HISTORY for name in differing if name in wanted)
    read = {name: shape for name, shape in wanted.items() if not name.startswith(afresh)}
    arguments = ocp.args.PyTreeRestore(read, ocp.checkpoint_utils.construct_restore_args(read), partial_restore=True)
    with _reading(path):
        arrays = _reader().restore(_for_orbax(path / "items"), arguments)
    leaves = [arrays[name] if name in read else jnp.zeros_like(x, device=x.sharding) for name, x in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def stored_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with _reading(path):
        stored = _reader().metadata(_for_orbax(path / "items")).item_metadata.tree
    return {name: tuple(array.shape) for name, array in stored.items()}


def restore_weights(path: Path, shapes: dict[str, Any]) -> dict[str, Any]:
    """Those to evaluate, export or train on anew."""
    averaged = any(name.startswith(AVERAGED) for name in stored_shapes(path))
    return restore(path, shapes, AVERAGED if averaged else "params.")


def _for_orbax(path: Path) -> str:
    if str(path).startswith("s3://"):
        s3.teach_orbax()
    return str(path)


def _reader() -> ocp.Checkpointer:
    """It waits for no other process, so one that finds damage in its own part can tell the others."""
    alone = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()}, "restore")
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if passing(error):
            raise RunError(f"{path} cannot be read now ({brief(error)}). Run again once that is mended.") from error
        raise Damaged(f"{path} is damaged ({brief(error)}).") from error
