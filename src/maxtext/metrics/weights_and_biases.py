"""Sends the records to Weights & Biases. If the service is down at the start, the run keeps them in a file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from maxtext.configs.schema import Run
from maxtext.errors import InputError, brief, warn
from maxtext.metrics.report import Writer, without_time
from maxtext.storage import access
from maxtext.storage.paths import user_path

KEY_FILE = "WANDB_API_KEY_FILE"
OFFLINE_FILES = "offline-run-*/*.wandb"  # In the run's folder `wandb`. They are all that `wandb sync` needs.
# The client reports a refusal at once, and retries any other fault until its time is up. Both are a CommError.
OUTAGE = re.compile(r"timed out|timeout|deadline", re.IGNORECASE)


@contextmanager
def writer(config: Run) -> Iterator[Writer]:
    """Starts a Weights & Biases run, and yields a writer to it."""
    import wandb

    start = partial(
        wandb.init,
        project=config.wandb_project_name,
        name=config.wandb_run_name or config.run_name,
        group=config.run_name,  # Its steps cannot go back, so each resume is a new run of one group.
        dir=config.run_directory,
        config=config.model_dump(mode="json"),
    )
    key = _key()
    try:
        run = start(settings=wandb.Settings(console="off", api_key=key))
    except (wandb.Error, ValueError) as error:
        problem = brief(str(error).replace(key, "...") if key else error).rstrip(".")
        if not (isinstance(error, wandb.errors.CommError) and OUTAGE.search(str(error))):
            raise InputError(
                f"enable_wandb: {problem}. Run wandb login, name a file with the key in {KEY_FILE}, or export "
                "WANDB_MODE=offline."
            ) from None  # The cause can quote the key.
        run = start(mode="offline", settings=wandb.Settings(console="off"))
        warn(
            "Weights & Biases gives no answer, so this start logs offline. To upload its metrics, run wandb sync on "
            f"wandb/{Path(run.dir).parent.name} in the run's folder."
        )
    with run:
        yield lambda step, record: run.log(without_time(record), step=step)


def _key() -> str | None:
    """Reads the key from its file, if one is named. Otherwise the client looks in its usual places."""
    if not (name := os.environ.get(KEY_FILE)):
        return None
    words = (access.read(user_path(name)) or b"").decode(errors="replace").split()
    if len(words) != 1:  # The name is not shown, as it may be the key itself.
        raise InputError(f"{KEY_FILE} must name a file that holds only the key. Check the path and the file.")
    return words[0]
