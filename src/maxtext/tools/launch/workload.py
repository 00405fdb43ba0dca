"""Builds the name and the command of a workload, and keeps secrets out of them."""

import hashlib
import os
import re
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from maxtext.configs import plugin_keys, presets, serialized
from maxtext.configs.budget import derived_keys
from maxtext.configs.files import CONFIGS, Setting, Settings, layered
from maxtext.configs.pyconfig import resolve
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note, warn
from maxtext.metrics.weights_and_biases import KEY_FILE
from maxtext.redaction import KNOWN_WEBHOOKS, WEBHOOK, WEBHOOK_FILE

MAX_NAME = 28  # XPK takes 40 characters, but only this many on a cluster with super-slicing.
NOT_FOR_THE_POD = ("compile_topology", "compile_topology_num_slices", "report_file")
SECRET = re.compile(r"((^|_)KEY|TOKEN|SECRET|PASSWORD|APIKEY|WEBHOOK)(?!\w*_(PATH|FILE)$)(_|$)", re.IGNORECASE)
USER = 1000  # The Dockerfile's. XPK cannot change it, and a mount belongs to root unless it is told otherwise.
# On accelerators' machines, gcsfuse would cache what it knows of files for ever, and rename a folder file by file.
GCSFUSE_OPTIONS = (
    f"implicit-dirs,uid={USER},gid={USER},metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0,"
    "file-system:rename-dir-limit:0"
)


def name_of(run_name: str) -> str:
    """Returns a valid workload name.

    One that had to change ends in a hash of the run's name, so two runs never share it.
    """
    if re.fullmatch(rf"[a-z]([-a-z0-9]{{0,{MAX_NAME - 2}}}[a-z0-9])?", run_name):
        return run_name
    words = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", run_name.lower())) or "run"
    digest = hashlib.sha256(run_name.encode(errors="replace")).hexdigest()[:6]
    return f"{words[: MAX_NAME - 7].rstrip('-')}-{digest}"


def command(config: Config, given: Settings, beside: Path) -> str:
    """Returns a pod's command.

    It starts with `exec`, so that SIGTERM reaches the trainer and its exit code is the pod's.
    """
    return f"exec python3 -m maxtext.train base.yml {' '.join(serialized_settings(config, given, beside))}"


def serialized_settings(config: Config, given: Settings, beside: Path) -> list[str]:
    """Returns the job's settings as serialized overrides, which have no character that a shell interprets."""
    if _model_is_local(config.model_name, beside):
        given = layered(presets.model_settings(config.model_name, beside), given)
        given["model_name"] = Setting("default", "from launch")
    # A file may hold the default steps beside total_tokens, but the pod's arguments may not.
    left_out = {*NOT_FOR_THE_POD, *derived_keys(config)}
    settings: dict[str, Any] = {key: value for key, (value, _) in given.items() if key not in left_out}
    settings["run_name"] = config.run_name  # Fixed now, so that a restart resumes.
    if config.plugins:
        settings["plugins"] = config.plugins
    for key, value in settings.items():
        check_no_secret(key, str(value))
    resolve({key: Setting(value, "as the pod gets it") for key, value in settings.items()})
    for source in dict.fromkeys(
        kind.source for kind in plugin_keys.in_use(config) if not plugin_keys.is_file(kind.source)
    ):
        note(f"the image must have the plug-in {source} installed. launch carries only those given as .py files")
    if config.plugins:
        settings["plugins"] = list(map(_with_source, config.plugins))
    return serialized.pack(settings)


def check_outputs(config: Config, mounts: bool) -> None:
    """Refuses checkpoints on a pod's own disk, and warns of other outputs that may be lost with the pod."""
    folder = config.base_output_directory
    if "://" not in folder and not (mounts and folder.startswith("/")) and not config.enable_checkpointing:
        warn("base_output_directory is on a pod's own disk, so the metrics are lost with it. Give gs://BUCKET/FOLDER.")
    if config.enable_checkpointing and "://" not in folder:
        if not folder.startswith("/"):
            raise InputError(
                "A pod's own disk is lost with it. Set base_output_directory to gs://BUCKET/FOLDER, or to the "
                "absolute path of a --storage mount."
            )
        if not mounts:
            warn(
                f"base_output_directory={folder} is a local folder, which is lost with its pod unless all pods have it "
                "mounted. --storage names a mount."
            )
        note(
            f"the image's user {USER} must be able to write {folder}. A gs:// path needs no mount, and a mounted "
            f"bucket needs xpk storage attach --mount-options {GCSFUSE_OPTIONS}"
        )


def check_variable(pair: str) -> None:
    """Refuses an --env NAME=VALUE that is a secret or a setting, or that XPK would change."""
    name, equals, value = pair.partition("=")
    if SECRET.search(name):
        example = f"{KEY_FILE}=/mnt/secrets/wandb" if name.startswith("WANDB") else "HF_TOKEN_PATH=/mnt/secrets/token"
        example = f"{WEBHOOK_FILE}=/mnt/secrets/webhook" if "WEBHOOK" in name.upper() else example
        raise InputError(
            f"--env {name} would put a secret in the manifest or the batch script. Keep it in a file that the job "
            f"can read, and name that, as in --env {example}."
        )
    if name.startswith("M_"):
        raise InputError(f"--env {name} would escape the checks. Give it as {name[2:].lower()}=VALUE.")
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or re.search(r'["\\$]|[^ -~]', value):
        raise InputError('--env takes NAME=VALUE, in plain ASCII with no ", \\ or $, which XPK would change.')
    if name == WEBHOOK_FILE and value.lower().startswith(("http:", "https:")):
        raise InputError(f"--env {name} takes the path of a file. Keep the address in one that the job can read.")
    check_no_secret(f"--env {name}", value)


def _with_source(plugin: str) -> str | dict[str, str]:
    """Returns a local plug-in file with its text. A module or a bucket's file stays a name, as a pod can reach it."""
    if not plugin_keys.is_file(plugin) or "://" in plugin:
        return plugin
    check_no_secret(plugin, text := decode_source(plugin_keys.text_of(plugin)))
    return {"name": Path(plugin).name, "text": text}


def check_no_secret(name: str, value: str) -> None:
    """Refuses a value that holds a token, a password, a webhook or the value of a secret variable of this shell."""
    secrets = [secret for variable, secret in os.environ.items() if SECRET.search(variable) and len(secret) >= 16]
    pattern = rf"hf_[A-Za-z0-9]{{30}}|://[^/\s]*:[^/\s]*@|{KNOWN_WEBHOOKS}|{WEBHOOK}=['\"]?http"
    if re.search(pattern, value) or any(secret in value for secret in secrets):
        raise InputError(f"{name} holds a token or a password, which launch would write down. Remove it.")


def _model_is_local(name: str, beside: Path) -> bool:
    """Returns whether the model is defined by files on this machine, which the image cannot be expected to have."""
    if name in ("default", "") or "://" in name:
        return False
    own = presets.preset_files(beside).get(name.removesuffix("-Instruct"))
    return own is None or own.parent.resolve() != (CONFIGS / "models").resolve()
