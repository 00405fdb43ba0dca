"""Checks that the job will have the packages and the key that its settings need."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from maxtext.configs.schema import Config
from maxtext.errors import InputError, Unavailable, warn
from maxtext.metrics.weights_and_biases import KEY_FILE
from maxtext.monitoring.alerts import webhook_address
from maxtext.redaction import WEBHOOK, WEBHOOK_FILE

# With any of these, Weights & Biases has a key or needs none.
WANDB_VARIABLES = (KEY_FILE, "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC", "WANDB_MODE")


def check_pod(config: Config, variables: Sequence[str]) -> None:
    """Refuses a job whose pods would have no key for Weights & Biases, and warns if they would have no webhook.

    A pod has only the NAME=VALUE `variables`, and nothing of this machine's environment.
    """
    if _uses_wandb(config) and not _has_key(variables):
        raise InputError(
            f"enable_wandb=true needs its key in the pods. Keep it in a file in a bucket or on a --storage mount, and "
            f"add --env {KEY_FILE}=PATH. If the image has a key, add --env WANDB_MODE=online."
        )
    if (os.environ.get(WEBHOOK) or os.environ.get(WEBHOOK_FILE)) and not any(
        pair.startswith(f"{WEBHOOK_FILE}=") for pair in variables
    ):
        warn(
            "the pods do not get this shell's webhook, so they will send no alerts. Keep its address in a file in a "
            f"bucket or on a --storage mount, and add --env {WEBHOOK_FILE}=PATH."
        )


def missing_requirements(config: Config, variables: Sequence[str], online: bool) -> Iterator[str]:
    """Yields a message for each package or key that a Slurm job would miss here. It asks a bucket only if `online`."""
    if _uses_wandb(config):
        if not find_spec("wandb"):
            yield "enable_wandb=true needs Weights & Biases. Run: pip install wandb"
        elif not (_has_key([*variables, *os.environ]) or (Path.home() / ".netrc").exists()):
            yield f"enable_wandb=true has no key. Run wandb login, or add --env {KEY_FILE}=PATH."
    of_job = os.environ | dict(pair.split("=", 1) for pair in variables)
    try:
        if online or "://" not in of_job.get(WEBHOOK_FILE, ""):
            webhook_address(of_job)
    except Unavailable:
        warn(f"the store of {WEBHOOK_FILE} gives no answer, so that file was not checked.")
    except InputError as error:
        yield str(error)
    needs_engine = config.has_te_recipe or config.attention == "cudnn_flash_te"
    if needs_engine and not find_spec("transformer_engine"):
        yield "quantization=te_ and attention=cudnn_flash_te need Transformer Engine. Install the te extra."


def _uses_wandb(config: Config) -> bool:
    return config.enable_wandb or "wandb" in config.metric_writers


def _has_key(variables: Sequence[str]) -> bool:
    return any(pair.partition("=")[0] in WANDB_VARIABLES for pair in variables)
