"""For commands that only read weights: which those are, and the model and tokenizer that come with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from maxtext import storage
from maxtext.checkpoint import hf_config, manifest, origin
from maxtext.configs import files, hub, pyconfig
from maxtext.configs.files import Setting, Settings, user_path
from maxtext.configs.schema import Architecture, Config, Tokenization
from maxtext.errors import InputError, note

MODEL_KEYS = {*Architecture.model_fields, "model_name"}
LOADED = ("load_parameters_path", "load_full_state_path")
ARITHMETIC = {"dtype", "weight_dtype", "logits_dot_in_fp32", "matmul_precision", "max_target_length"}


def configured(argv: Sequence[Any], run_first: bool, in_use: Sequence[str] = ()) -> tuple[Config, str]:
    """The config and the weights.

    The newest of run_name comes before a load_parameters_path in a file, which is where that run began. With
    `run_first`, it also comes before one on the command line.
    """
    given, beside = pyconfig.given_by(argv)
    source, own = _source(given, run_first), {}
    if source.startswith(hub.PREFIX) or hub.locate(source, "config.json"):
        name = source if source.startswith(hub.PREFIX) else str(user_path(source).absolute())
        given = given if given.keys() & MODEL_KEYS else given | {"model_name": Setting(name, "from the weights")}
    elif (path := manifest.find(user_path(source).absolute())) and storage.exists(path / "manifest"):
        own = _settings(path, given)
    elif not path and not given.keys() & MODEL_KEYS and not hub.locate(source, hf_config.PLAIN_CONFIG):
        raise InputError(f"{source} holds no checkpoint. Give a run, RUN/checkpoints/STEP or a Hugging Face model.")
    # These commands read no training data, but its type says how to read held-out data.
    unread = {key: Setting("(unread)", "for no training") for key in ("grain_train_files", "olmo_train_files")}
    if not given.keys() & {"grain_train_mixture_config_path", "olmo_index_path"}:
        own |= unread
    return pyconfig.announced(given, beside, in_use, own), source


def _source(given: Settings, run_first: bool) -> str:
    run, base, model = (pyconfig.peek(key, given) for key in ("run_name", "base_output_directory", "model_name"))
    loaded = next(filter(None, (pyconfig.peek(key, given) for key in LOADED)), "")
    folder = Config.model_construct(run_name=run, base_output_directory=base).checkpoint_dir
    typed = any(not given[key].in_file for key in given if key in LOADED)
    if (
        run
        and (run_first or not (loaded and typed) or pyconfig.peek("eval_every_checkpoint", given))
        and manifest.newest_step(folder)
    ):
        return str(folder)
    if run and not loaded:
        raise InputError(f"{folder} has no checkpoint. Check run_name, or set load_parameters_path.")
    if not loaded and not hub.names_a_model(model):
        raise InputError("There are no weights to read. Set load_parameters_path, or the run_name of a trained run.")
    return loaded or model


def _settings(path: Path, given: Settings) -> Settings:
    """Those of one of our checkpoints. A job that describes a model itself takes none."""
    if given.keys() & MODEL_KEYS:
        return {}
    saved = manifest.read(path)
    if not pyconfig.peek("plugins", given):
        saved.check_plugins()
    keys = hf_config.MODEL_KEYS | ARITHMETIC
    another = "tokenizer_type" in given or ("tokenizer_path" in given and not saved.config.tokenizer_path)
    keys |= set() if another else Tokenization.model_fields.keys()
    values = saved.config.model_dump(mode="json", include=keys)
    if values.get("tokenizer_type") == "huggingface" and origin.TOKENIZER in saved.origin:
        values["tokenizer_path"] = str(path / origin.FOLDER)
    file = "" if "tokenizer_path" in given else values.get("tokenizer_path", "")
    if file and "://" not in file and file.count("/") != 1 and not storage.exists(user_path(file)):
        note(f"the run's tokenizer_path={file} is not here. Set that key to where it is now")
    typed = files.parse_yaml(yaml.safe_dump(values), path)  # As if a file had them.
    return {key: Setting(value, f"from {path}") for key, value in typed.items()}
