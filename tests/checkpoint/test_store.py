"""Tests the store and the checksums on a few plain arrays. test_resume.py has whole runs."""

import errno
import itertools
import os
import random
import shutil
import threading
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.checkpoint import checksums, manifest, restoring, steps, store
from maxtext.errors import Damaged, InputError, RunError, Unavailable, cause
from maxtext.storage import access, buckets
from tests.utils import storage_faults as faults
from tests.utils.test_helpers import saved_steps, tiny_config

VALUES = {"big": np.random.default_rng(0).normal(size=(64, 96)).astype("f"), "step": np.int32(7)}
SHAPES = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in VALUES.items()}


def opened(folder, **settings):
    config = tiny_config(**{"enable_checkpointing": True, "storage_retry_seconds": 0} | settings)
    return closing(store.Store(folder / "run/checkpoints", config, manifest.describe(config, {}, 1)))


def save(folder, *steps, **settings):
    with opened(folder, **settings) as saving:
        for step in steps:
            saving.save(step, VALUES, {"row": 12345})
    return folder / f"run/checkpoints/{steps[-1]}"


def read(step):
    return manifest.read(step).cursor, {name: x.tobytes() for name, x in restoring.restore(step, SHAPES).items()}


SAVED = {"row": 12345}, {name: x.tobytes() for name, x in VALUES.items()}


def plain_checksum(array):
    """Computes the checksum as docs/checkpoints.md defines it, in Python's integers."""
    total = 0
    for position, value in enumerate(array.reshape(-1)):
        x = (int.from_bytes(value.tobytes(), "little") + position * 0x9E3779B9) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        total += x ^ x >> 16
    return total % 2**32


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "int32"), ((3, 5, 7), "float32"), ((9,), "bfloat16"), ((2, 3), "bool")]
)
def test_the_checksum_is_the_documented_one_on_a_device_and_in_blocks(shape, dtype, monkeypatch):
    array = np.asarray(np.random.default_rng(1).normal(size=shape) * 100).astype(jnp.dtype(dtype))
    monkeypatch.setattr(checksums, "AT_ONCE", 4)
    assert checksums.on_devices(jnp.asarray(array)) == [plain_checksum(array)]
    assert checksums.of_block(array, [0] * len(shape), shape) == plain_checksum(array)


def checksums_on_meshes():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    layouts = [(), ("a",), ("b", "a"), (None, ("a", "b"))]
    placed = (jax.device_put(VALUES["big"], NamedSharding(mesh, PartitionSpec(*axes))) for axes in layouts)
    return [checksums.on_devices(array) for array in placed]


@pytest.mark.cpu_only
def test_the_checksum_does_not_depend_on_the_mesh(four_devices):
    assert four_devices(checksums_on_meshes) == [[plain_checksum(VALUES["big"])] * 4] * 4


def test_no_damage_to_any_file_goes_unseen(tmp_path):
    step, chance, seen = save(tmp_path, 0), random.Random(0), set()
    assert read(step) == SAVED

    def flip(file):
        faults.flip_a_bit(file, chance.randrange(file.stat().st_size), chance.randrange(8))

    for file in [file for file in sorted(step.rglob("*")) if file.is_file() and file.stat().st_size]:
        content = file.read_bytes()
        for harm in (*[flip] * 6, faults.zero_a_block, faults.cut_short, os.unlink):
            harm(file)
            try:
                assert read(step) == SAVED, (file, harm)
            except Damaged as error:
                seen.add(str(error).partition("damaged: ")[2])
            file.write_bytes(content)
    assert "the array big does not match its checksum." in seen
    assert not any(mark in reason for reason in seen for mark in ("Error", "[", "0x"))


def test_an_array_is_verified_before_it_changes_its_type(tmp_path):
    step, halved = save(tmp_path, 0), SHAPES | {"big": jax.ShapeDtypeStruct((64, 96), jnp.bfloat16)}
    np.testing.assert_array_equal(restoring.restore(step, halved)["big"], VALUES["big"].astype(jnp.bfloat16))
    faults.flip_a_bit(faults.largest_file(step))
    with pytest.raises(Damaged):
        restoring.restore(step, halved)


def test_orbax_alone_reads_the_arrays(tmp_path):
    jax.tree.map(np.testing.assert_array_equal, ocp.PyTreeCheckpointer().restore(save(tmp_path, 0) / "items"), VALUES)


def test_pruning_spares_the_period_and_what_it_did_not_account_for(tmp_path):
    save(tmp_path, 0, 2)
    with opened(tmp_path, max_num_checkpoints_to_keep=2, keep_checkpoint_period=6) as saving:
        for stranger in (1, 14):
            shutil.copytree(saving.folder / "0", saving.folder / str(stranger))
        for step in range(4, 13, 2):
            saving.save(step, VALUES, {})
        with pytest.raises(RunError, match="Another job has written step 14"):
            saving.save(14, VALUES, {})
    assert saved_steps(tmp_path) == [0, 1, 6, 10, 12, 14]


def test_a_mount_that_renames_no_folder(tmp_path, monkeypatch):
    save(tmp_path, 0)
    monkeypatch.setattr(Path, "rename", faults.failing(Path.rename, Path.is_dir, errno.EMFILE))
    step = save(tmp_path, 1, 2, max_num_checkpoints_to_keep=2)
    steps.Steps(step.parent).begin(3)  # As a kill leaves it.
    shutil.copytree(step, step.with_name("3"), ignore=lambda folder, names: ["commit_success.txt"])
    assert manifest.find(tmp_path / "run") == step
    assert read(save(tmp_path, 4)) == SAVED
    assert sorted(os.listdir(step.parent)) == [".written_in_place", "1", "2", "4"]
    monkeypatch.setattr(os, "replace", faults.failing(os.replace, Path.is_dir, errno.EMFILE))
    buckets.move(step, tmp_path / "damaged/2")
    assert read(tmp_path / "damaged/2") == SAVED and not step.exists()


def put(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    return file


@pytest.fixture(params=["renamed", "in place"])
def checkpoints(request, tmp_path):
    if request.param == "in place":
        put(tmp_path / "run/checkpoints/.written_in_place")
    return tmp_path / "run/checkpoints"


def test_nothing_of_others_is_pruned_or_swept(checkpoints, tmp_path):
    save(tmp_path, 2, 3)
    names = "0/model.pt", "1/items/x", "1/commit_success.txt", "2/notes.txt", "7.orbax-checkpoint-tmp.old/items/x"
    theirs = [put(checkpoints / name) for name in (*names, "draft-0.txt")]
    config = tiny_config(enable_checkpointing=True, max_num_checkpoints_to_keep=1)
    with closing(store.Store(checkpoints, config, manifest.describe(config, {}, 1), first=4)) as saving:
        saving.save(4, VALUES, {})
    assert [file.read_text() for file in theirs] == ["mine"] * 6
    assert read(checkpoints / "2") == SAVED and not (checkpoints / "3").exists()


def test_anothers_folder_in_the_way_is_refused(checkpoints, tmp_path):
    theirs = put(checkpoints / "1000/model.pt")
    with pytest.raises(InputError, match="1000 is not a checkpoint that this trainer wrote"):
        save(tmp_path, 0)
    assert theirs.read_text() == "mine"


def test_steps_without_their_commit_stay_and_an_unmarked_partial_save_is_moved_aside(tmp_path):
    folder = put(tmp_path / "run/checkpoints/.written_in_place").parent
    save(tmp_path, 0, 1)
    for mark in list(folder.rglob("commit_success.txt")):  # Empty in the first release, so an upload can lack them.
        mark.unlink()
    shutil.copytree(folder / "1/items", folder / "2/items")
    assert read(manifest.find(folder)) == SAVED
    assert read(save(tmp_path, 2)) == SAVED
    assert [path.name for path in steps.committed_steps(folder)] == ["2", "1", "0"]
    assert list(tmp_path.glob("run/damaged/2-*/items/manifest.ocdbt"))


def test_a_failed_save_is_tried_again_and_then_asks_for_a_restart(tmp_path, monkeypatch):
    attempts, settings = itertools.count(), {"async_checkpointing": False, "max_num_checkpoints_to_keep": 1}
    faults.fail_saves(monkeypatch, errno.EIO, lambda step: step == 2 or next(attempts) < 2)
    monkeypatch.setattr(access, "FIRST_PAUSE", 0)
    assert read(save(tmp_path, 1, **settings, storage_retry_seconds=60)) == SAVED
    with pytest.raises(Unavailable, match=r"Saving step 2 .* Input/output error") as raised:
        save(tmp_path, 2, **settings)
    assert (raised.value.exit_code, saved_steps(tmp_path)) == (42, [1])


def test_a_save_that_hangs_ends_at_its_time_limit(tmp_path, monkeypatch):
    released = threading.Event()
    faults.fail_saves(monkeypatch, errno.EIO, lambda step: released.wait())
    with pytest.raises(Unavailable, match="async_checkpointing_timeout_secs=1"):
        save(tmp_path, 0, async_checkpointing_timeout_secs=1)
    released.set()
    assert not saved_steps(tmp_path)


def test_a_full_disk_is_named_however_long_the_paths_are():
    text = f"RESOURCE_EXHAUSTED: Failed writing: {'folder/' * 50}: No space left on device [os_error_code='28']"
    assert cause(ValueError(text)) == "No space left on device"
