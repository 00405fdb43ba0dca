"""Finds the weights for commands that only read them, such as eval, and the settings that come with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from maxtext import registry
from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.record import Record
from maxtext.configs import files, presets, pyconfig
from maxtext.configs.files import Setting, Settings, is_set
from maxtext.configs.schema import Architecture, Chat, Config, Lora, Tokenization
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError, note
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

MODEL_KEYS = {*Architecture.model_fields, "model_name"}
ARITHMETIC = {"dtype", "weight_dtype", "logits_dot_in_fp32", "matmul_precision", "max_target_length"}
HELD_OUT = ("grain_eval_files", "olmo_eval_files", "hf_eval_files", "hf_eval_split")
# The keys that name the training documents, and those that say how they are read. eval_fraction needs both.
TRAINING_DATA = {"grain_train_files", "grain_train_mixture_config_path", "hf_path", "hf_name", "hf_data_dir"}
TRAINING_DATA |= {"hf_train_files", "dataset_path", "dataset_name", "train_split", "mixture_phases"}
TRAINING_FORM = {"dataset_type", "grain_file_type", "train_data_columns", "tokenize_train_data"}
TRAINING_FORM |= {"max_bad_records", "read_repeated_files"}
TOKENIZER_FILE, TEMPLATE = {"tokenizer_type", "tokenizer_path"}, {"chat_template", "chat_template_path"}


def configured(argv: Sequence[Any], run_first: bool, in_use: Sequence[str] = ()) -> tuple[Config, str]:
    """Returns the config and the weights.

    run_name comes before a load_parameters_path in a file, which is where that run began. With `run_first`, a run that
    exists also comes before one on the command line.
    """
    given, beside = pyconfig.given_by(argv)
    source, own = _source(given, run_first), {}
    if record.is_hugging_face(source):
        name = hub.absolute(source)
        given = {"model_name": Setting(name, "from the weights")} | given
    elif run := record.of_weights(source):
        given = _without_copied(given, run)
        own = _inherited(run, given, beside)
    elif not (record.step_of(source) or given.keys() & MODEL_KEYS or record.is_export(source)):
        raise InputError(f"{source} holds no checkpoint. Give a run, RUN/checkpoints/STEP or a Hugging Face model.")
    return pyconfig.announced(given, beside, in_use, own, trains=False), source


def _source(given: Settings, run_first: bool) -> str:
    run, base, model = (pyconfig.peek(key, given) for key in ("run_name", "base_output_directory", "model_name"))
    key = next((key for key in record.LOAD_KEYS if pyconfig.peek(key, given)), None)
    loaded = pyconfig.peek(key, given) if key else ""
    folder = Config.model_construct(run_name=run, base_output_directory=base).checkpoint_dir
    typed = {name for name in (key, "run_name") if name in given and not given[name].in_file}
    every = "run_name" in typed and pyconfig.peek("eval_every_checkpoint", given)
    means_the_run = run and (key not in typed or every)
    if (means_the_run or (run and run_first)) and manifest.newest_step(folder):
        return str(folder)
    if means_the_run:
        raise InputError(
            f"{folder} has no checkpoint. Check run_name and base_output_directory, or give load_parameters_path on "
            "the command line."
        )
    if run and "run_name" in typed:
        note(f"without effect here: run_name (the weights are {key}={loaded})")
    if not loaded and not hub.names_a_model(model):
        raise InputError("There are no weights to read. Set load_parameters_path, or the run_name of a trained run.")
    return loaded or model


def _without_copied(given: Settings, run: Record) -> Settings:
    """Drops the tokenizer and template that the job's config file names, if the checkpoint has copies of them."""
    for keys in (TOKENIZER_FILE, TEMPLATE):
        named = keys & given.keys()
        if all(given[key].in_file and pyconfig.peek(key, given) == getattr(run.saved.config, key) for key in named):
            given = {key: setting for key, setting in given.items() if key not in named}
    return given


def _inherited(run: Record, given: Settings, beside: Path) -> Settings:
    """Returns the settings of one of our checkpoints. Each key that the user gives replaces only itself."""
    if not pyconfig.peek("plugins", given):
        run.saved.check_plugins()
    keys = config_json.MODEL_KEYS | ARITHMETIC | _tokenizer_keys(run.config, given) | _held_out_keys(run.config, given)
    keys |= Lora.model_fields.keys() if run.config.lora_rank and "lora_rank" not in given else set()
    if not any(used["category"] in (*registry.IN_THE_MODEL, "data_format") for used in run.saved.plugins):
        keys -= {"plugin_options"}  # They belong to plug-ins that only training loads, such as a schedule.
    if pyconfig.peek("apply_chat_template", given):
        keys |= {"chat_template_date", "chat_version"} | (set() if given.keys() & TEMPLATE else TEMPLATE)
    if (name := pyconfig.peek("model_name", given)) != run.config.model_name:
        keys -= presets.model_settings(name, beside).keys() & Architecture.model_fields.keys()
    values = run.config.model_dump(mode="json", include=keys)
    if pyconfig.peek("eval_steps", given) > 0 and (sequences := run.saved.eval_global_batch_size):
        values["eval_global_batch_size"] = sequences
    file = "" if "tokenizer_path" in given else values.get("tokenizer_path", "")
    if file and "://" not in file and file.count("/") != 1 and not access.exists(user_path(file)):
        note(f"the run's tokenizer_path={file} is not here. Set that key to where it is now")
    typed = files.parse_yaml(yaml.safe_dump(values), run.saved.path)  # As if a file had them.
    return {key: Setting(value, f"from {run.saved.path}") for key, value in typed.items()}


def _tokenizer_keys(run: Config, given: Settings) -> set[str]:
    keys = set(Tokenization.model_fields)
    another_type = "tokenizer_type" in given and pyconfig.peek("tokenizer_type", given) != run.tokenizer_type
    if pyconfig.peek("allow_tokenizer_change", given) and given.keys() & TOKENIZER_FILE:
        keys -= {"bos_token_id", "eos_token_id"}
    if another_type or ("tokenizer_path" in given and not run.tokenizer_path):
        keys -= TOKENIZER_FILE
    return keys


def _held_out_keys(run: Config, given: Settings) -> set[str]:
    """Returns the keys with which the run made sequences, targets and a loss of its held-out data."""
    keys = {"z_loss_multiplier", "packing", "max_segments_per_seq", "use_truncation"}
    if pyconfig.peek("eval_fraction", given) and run.reads_documents:
        if any(pyconfig.peek(key, given) != getattr(run, key) for key in given.keys() & TRAINING_DATA):
            return keys | (set() if "dataset_type" in given else {"dataset_type", "grain_file_type"})
        chat = Chat.model_fields.keys() - (TEMPLATE if given.keys() & TEMPLATE else set())
        return keys | TRAINING_DATA | TRAINING_FORM | chat
    if not any(is_set(given, key) for key in (*HELD_OUT, "eval_interval")):
        return set()
    form = ["dataset_type", "grain_file_type"]
    if "dataset_type" not in given and run.dataset_type in ("grain", "olmo_grain") and run.files_key("eval") in given:
        keys |= {*form}
    chosen = {key: pyconfig.peek(key, given) for key in form if key in given or key not in keys}
    here = run.updated(chosen)
    if here.dataset_type == run.dataset_type == "olmo_grain":
        return keys | {"olmo_token_dtype", "olmo_document_attention"}
    unnamed_fields = here.dataset_type == "grain" and here.grain_file_type.lower() in ("text", "mmap")
    if not here.reads_documents or unnamed_fields:
        return keys
    chats = pyconfig.peek("use_sft", given) if "use_sft" in given else run.use_sft
    if chats:
        keys |= Chat.model_fields.keys() - (TEMPLATE if given.keys() & TEMPLATE else set())
    alike = all(getattr(here, key) == getattr(run, key) for key in form)
    if chats == run.use_sft and (alike or chats):
        keys |= {"eval_data_columns", "tokenize_eval_data"}
    return keys
