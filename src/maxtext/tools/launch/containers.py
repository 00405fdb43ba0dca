"""Runs the tasks of a Slurm job in a container: with Apptainer for a .sif file, and otherwise with Pyxis."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.storage import access
from maxtext.storage.paths import resolve_parents, user_path


class Container(NamedTuple):
    """The image and the mounts in which a job's tasks run."""

    image: str
    mounts: list[str]  # SOURCE:TARGET, with any flags after another colon.

    @property
    def is_apptainer(self) -> bool:
        return self.image.endswith(".sif")

    @property
    def shared(self) -> list[Path]:
        """The folders that have the same path inside the container as outside."""
        return [Path(source) for source, target, *_ in (mount.split(":") for mount in self.mounts) if source == target]

    def has(self, path: str) -> bool:
        """Returns whether a mount covers this path inside the container."""
        return any(user_path(path).absolute().is_relative_to(mount.split(":")[1]) for mount in self.mounts)

    def srun_words(self, variables: Sequence[str], on_gpus: bool) -> list[str]:
        """Returns the arguments between srun and Python. The NAME=VALUE `variables` win over the image's own."""
        mounts, folder = ",".join(self.mounts), str(Path.cwd())
        if self.is_apptainer:
            words = ["apptainer", "exec"]
            if on_gpus:
                words.append("--nv")
            words += ["--bind", mounts, "--pwd", folder, self.image]
            if variables:
                words += ["env", *variables]
            return words
        words = [f"--container-image={self.image}", f"--container-mounts={mounts}", f"--container-workdir={folder}"]
        if variables:
            words.append(f"--container-env={','.join(pair.partition('=')[0] for pair in variables)}")
        return words


def container(config: Config, image: str, mounts: Sequence[str]) -> Container:
    """Returns a container with the user's `mounts`, the current folder and base_output_directory."""
    folders = [Path.cwd()]
    if not access.is_remote(config.run_directory):
        outputs = resolve_parents(user_path(config.base_output_directory or "maxtext_output")).absolute()
        folders += [path for path in (outputs, outputs.resolve()) if not path.is_relative_to(Path.cwd())]
    for folder in folders:
        if re.search("[,:]", str(folder)):
            raise InputError(f"A container cannot mount {folder}, which has a comma or a colon. Use another folder.")
    given = [mount if ":" in mount else f"{mount}:{mount}" for text in mounts for mount in text.split(",")]
    for mount in given:
        if not re.fullmatch(r"/[^:]*:/[^:]*(:[\w+=-]+)?", mount):
            raise InputError("--container-mounts takes absolute paths, as in /data or /data:/data:ro,/scratch:/cache.")
    targets = {mount.split(":")[1] for mount in given}
    return Container(image, [f"{x}:{x}" for x in dict.fromkeys(map(str, folders)) if x not in targets] + given)
