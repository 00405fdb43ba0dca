import os
import shutil

import pytest

from maxtext.storage import atomic, buckets, temporary


def write(path):
    with buckets.atomic_write(path) as temporary_file:
        temporary_file.write_text("whole")


def age(folder):
    for path in (*folder.rglob("*"), folder):
        os.utime(path, (0, 0))


def killed(folder, name):
    """Returns a temporary folder as a killed writer leaves it: all is there, and nobody holds the lock."""
    with temporary.temporary_path(folder, "other") as temporary_file:
        temporary_file.write_text("half")
        shutil.copytree(temporary_file.parent, folder / "copy")
    return (folder / "copy").rename(folder / name)


def stage(path):
    with atomic.staged(path) as folder:
        (folder / "file").touch()


@pytest.mark.parametrize("writer", [write, stage])
def test_only_a_dead_writers_temporary_folder_is_removed(writer, tmp_path):
    with temporary.temporary_path(tmp_path, "live") as live:
        live.write_text("going on")
        age(live.parent)
        killed(tmp_path, ".partial-dead_123")
        writer(tmp_path / "new")
        assert sorted(os.listdir(tmp_path)) == [live.parent.name, "new"]
        assert live.read_text() == "going on"


def test_another_machines_folder_is_removed_only_after_a_day_without_changes(tmp_path):
    theirs = killed(tmp_path, ".partial-theirs12")
    (theirs / temporary.WRITER).write_text("another machine")
    age(theirs)
    (theirs / "other").write_text("more")
    write(tmp_path / "new")
    assert theirs.exists()
    age(theirs)
    write(tmp_path / "new")
    assert not theirs.exists()


def test_a_users_files_stay_and_an_earlier_releases_folders_are_removed(tmp_path):
    users = [".partial-download/film", ".partial-notes/new", ".partial-12345678"]
    for name in (*users, ".partial-a_b_c_d_/new", ".partial-0123abcd/model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    age(tmp_path)
    write(tmp_path / "new")
    left = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(left) == sorted([*users, "new"])


def test_a_move_can_be_repeated(tmp_path):
    write(tmp_path / "step/file")
    for _ in range(2):
        buckets.move(tmp_path / "step", tmp_path / "damaged/step")
    assert (tmp_path / "damaged/step/file").read_text() == "whole"
