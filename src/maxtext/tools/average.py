"""Checks that checkpoints can be averaged, and writes their mean as a run."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from maxtext.checkpoint import manifest, steps
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs.schema import Routing
from maxtext.convert.huggingface import config_json
from maxtext.errors import Damaged, InputError, accessing, note, warn
from maxtext.storage import access
from maxtext.storage.paths import user_path
from maxtext.tools.checkpoint_folders import empty_folder, leased

ORDER = "OUT comes first"
# The keys that say what a weight means. Those of routing can change within a run.
ARCHITECTURE_KEYS = sorted(config_json.MODEL_KEYS - Routing.model_fields.keys())


def average(destination: str, sources: Sequence[str], last: int) -> None:
    """Writes to `destination` the mean of the `last` checkpoints of each source."""
    out = empty_folder(destination, ORDER)
    paths = [path for source in sources for path in _steps(source, last)]
    try:
        _average(out, [manifest.read(path) for path in _distinct(paths)])
    except Damaged as error:
        for path in paths:  # A checkpoint can be unreadable for another reason than damage, which is then reported.
            if not isinstance(reason := steps.unreadable(path, str(error)), Damaged):
                raise reason from None
        raise


def _average(out: Path, sources: Sequence[Checkpoint]) -> None:
    """Checks that the checkpoints are of one model, and writes their mean under a lease."""
    for other in sources[1:]:
        _check_same_model(sources[0], other)
    if any(each.path.name == "0" for each in sources):
        warn("step 0 is among these checkpoints, and its weights have hardly been trained.")
    if len(sources) == 1:
        note(f"this is the mean of one checkpoint, {sources[0].path}. --last N takes a run's newest N")

    from maxtext.checkpoint.mean import write_mean  # It imports JAX.

    with leased(out, ORDER) as lease:
        written = write_mean(lease, sources)
    print(f"Wrote {written}, the mean of:", *(each.path for each in sources), sep="\n  ")


def _steps(source: str, count: int) -> list[Path]:
    """Returns the `count` checkpoints that end with the one which `source` names, the oldest first."""
    with accessing(source):
        path = manifest.find(user_path(source).absolute())
    if path is None or not access.exists(path / "manifest"):
        raise InputError(f"{source} holds no checkpoint of this trainer. Give a run's folder, or RUN/checkpoints/STEP.")
    if count == 1:
        return [path]
    earlier = itertools.dropwhile(lambda each: each.name != path.name, manifest.committed_steps(path.parent))
    found = list(itertools.islice(earlier, count))
    if len(found) < count:
        raise InputError(f"--last {count}: {source} has only {len(found)} checkpoint(s). Lower it.")
    return found[::-1]


def _distinct(paths: Sequence[Path]) -> list[Path]:
    """Returns each checkpoint once, by whatever path it is named. A copy is known by its checksums, if it has any."""
    found: dict[object, Path] = {}
    for path in paths:
        location = str(path) if access.is_remote(path) else os.path.realpath(path)
        identity = frozenset(manifest.checksums(path).items()) or location
        if identity in found:
            note(f"{found[identity]} is named again, as {path}, and counts once")
        found.setdefault(identity, path)
    return list(found.values())


def _check_same_model(first: Checkpoint, other: Checkpoint) -> None:
    if keys := manifest.differences(ARCHITECTURE_KEYS, other.config, first.config):
        raise InputError(f"{other.path} holds another architecture than {first.path}: {keys}. Give one model's steps.")
    if len({each.data["the tokenizer"] for each in (first, other) if "the tokenizer" in each.data}) > 1:
        raise InputError(f"{other.path} had another tokenizer than {first.path}. Give one model's steps.")
