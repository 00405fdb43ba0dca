"""Keeps a cursor in the run's folder every log_period steps, from which inspect_data reaches any step quickly."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtext.configs.schema import Config
from maxtext.data.cursors import LENGTHS, UNREAD, Cursor
from maxtext.errors import InputError
from maxtext.storage import access


def stamp(config: Config, identity: dict[str, Any], batch: int) -> int:
    """Returns a checksum of everything that decides a step's batch."""
    return zlib.crc32(json.dumps([identity, batch, config.skip_batches], sort_keys=True).encode())


def write(folder: Path, step: int, cursor: Cursor, stamp: int, rewound: Sequence[range] = ()) -> None:
    """Records the cursor from which `step` reads its batch. `rewound` has the batches that rewinds have skipped."""
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / "draft"
    temporary.write_text(json.dumps({"stamp": stamp, "cursor": _brief(cursor), "rewound": _before(step, rewound)}))
    temporary.replace(folder / f"{step}.json")


def nearest(folder: Path, step: int, stamp: int, rewound: Sequence[range] = ()) -> tuple[int, Cursor]:
    """Returns the last recorded step up to `step` with its cursor, or else the start of the data.

    It passes over the steps that a rewind has undone since they were recorded.
    """
    steps = [int(path.stem) for path in access.children(folder) if path.stem.isdecimal()]
    for earlier in sorted((each for each in steps if each <= step), reverse=True):
        try:
            found = json.loads(access.read(folder / f"{earlier}.json") or b"")
        except ValueError:  # A machine that stopped can leave an empty file.
            continue
        if found.get("rewound", []) != _before(earlier, rewound):
            continue
        if found["stamp"] != stamp:
            raise InputError(
                f"At step {earlier}, {folder.parent} read other files, weights or batches than these settings give. "
                "Give its settings and files of that time, or leave out run_name to see what a new run would read."
            )
        return earlier, found["cursor"]
    return 0, {}


def _before(step: int, skipped: Sequence[range]) -> list[list[int]]:
    return [[steps.start, len(steps)] for steps in skipped if steps.start < step]


def _brief(cursor: Cursor) -> Cursor:
    """Returns the cursor without its largest entries, which are needed only if files change."""
    kept = {key: value for key, value in cursor.items() if key.rpartition("/")[2] not in (LENGTHS, UNREAD)}
    return {key: _brief(value) if isinstance(value, dict) else value for key, value in kept.items()}
