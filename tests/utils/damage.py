"""Damages a checkpoint as a bad disk or a broken copy would, in an emulated bucket or in a `Folder`."""

from pathlib import Path

from maxtext.checkpoint.arrays import Arrays
from maxtext.storage.paths import user_path


class Folder:
    """A local folder with the methods of an emulator."""

    def __init__(self, root):
        self.root, self.url = Path(root), str(root)

    def names(self, prefix):
        return sorted(str(file.relative_to(self.root)) for file in (self.root / prefix).rglob("*") if file.is_file())

    def get(self, name):
        return (self.root / name).read_bytes()

    def put(self, name, data):
        (self.root / name).write_bytes(data)

    def delete(self, name):
        (self.root / name).unlink()


def flipped_bit(data, chance):
    at = chance.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


def zeroed_block(data, chance):
    at = chance.randrange(0, len(data), 4096)
    return data[:at] + bytes(len(data[at : at + 4096])) + data[at + 4096 :]


def truncated_file(data, chance):
    return data[: chance.randrange(len(data))]


def missing_file(data, chance):
    return None


DAMAGES = (flipped_bit, zeroed_block, truncated_file, missing_file)


def damage(store, step_folder, change, chance, largest):
    """Changes the step's largest file, which holds arrays, or else any. Gives the file's name."""
    files = {name: data for name in store.names(step_folder) if (data := store.get(name))}
    name = max(files, key=lambda name: len(files[name])) if largest else chance.choice(sorted(files))
    data = change(files[name], chance)
    store.delete(name) if data is None else store.put(name, data)
    return name


def committed_steps(store, run="run"):
    parts = [name.removeprefix(f"{run}/checkpoints/").split("/") for name in store.names(f"{run}/checkpoints/")]
    return sorted(int(step) for step, *rest in parts if step.isdecimal() and rest == ["commit_success.txt"])


def stored_arrays(base_output_directory, step):
    arrays = Arrays(user_path(str(base_output_directory)) / f"run/checkpoints/{step}")
    return {name: arrays.open(name).read().result().tobytes() for name in arrays.names}
