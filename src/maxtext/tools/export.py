"""Writes a checkpoint as a Hugging Face folder. All checks come before it imports JAX."""

import json
from pathlib import Path

from maxtext import registry
from maxtext.checkpoint import manifest, origin, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import Record
from maxtext.configs.huggingface import PEFT_CONFIG
from maxtext.configs.schema import Config
from maxtext.convert.huggingface import config_json
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.mapping import listed_as
from maxtext.convert.huggingface.tokenizer import export as tokenizer_export
from maxtext.convert.huggingface.tokenizer import stop_ids
from maxtext.errors import InputError, note
from maxtext.specs import lora
from maxtext.specs.model import model_spec
from maxtext.specs.names import weight_names
from maxtext.storage import atomic, hub
from maxtext.storage.paths import user_path
from maxtext.tools.checkpoint_folders import source_step


def export(
    source: str,
    destination: str,
    dtype: str | None,
    shard_size: int,
    tokenizer_path: str | None,
    plain: bool,
    adapters: str,
) -> None:
    """Writes the weights, the config and the tokenizer. With `plain`, they keep this trainer's own names.

    `adapters` is the value of --adapters.
    """
    saved = manifest.read(source_step(source, "export", "Give a run's folder, or RUN/checkpoints/STEP."))
    trained, out = Record(saved), atomic.empty_output_folder(destination)
    if adapters != "merge" and not saved.config.lora_rank:
        raise InputError(f"--adapters {adapters}: {saved.path} has no LoRA adapters. Remove that option.")
    if adapters == "peft":
        if plain:
            raise InputError("--adapters peft needs a Hugging Face class's names, which --plain lacks. Remove one.")
        return _export_adapters(trained, out, dtype or "float32", tokenizer_path)
    dtype, merges = dtype or saved.config.weight_dtype, adapters == "merge"
    description = None if plain else _describe(saved, trained.files)
    specials, files = tokenizer_export.exported(trained, tokenizer_path)
    if description:
        fields = (
            description.fields
            | stop_ids.in_config(description.fields, specials)
            | {"dtype": dtype, "torch_dtype": dtype}
        )
        config_file = origin.CONFIG
        files[config_file] = (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
        files |= stop_ids.generation_config(trained.files.get(origin.GENERATION), fields, specials)
        tokenizer_export.check_class(FAMILIES[fields["model_type"]].own_tokenizer, files)
    else:
        config_file = config_json.PLAIN_CONFIG
        plugins = [plugin["source"] for plugin in _model_plugins(saved)]
        files[config_file] = config_json.plain(saved.config, plugins).encode()

    from maxtext.convert.huggingface.weights import save  # It imports JAX.

    with atomic.staged(out, last=config_file) as folder:
        _write_files(folder, files)
        if description:
            shards = save.write(saved.path, model_spec(saved.config), description, folder, dtype, shard_size, merges)
        else:
            shards = save.write_plain(saved.path, folder, dtype, shard_size, merges)
    size = sum(shards.sizes.values()) / 1e6
    form = description.fields["architectures"][0] if description else "plain weights"
    if saved.config.lora_rank:
        form += " with the adapters merged" if merges else " without the adapters"
    print(f"Exported {saved.path} to {out}: {form}, {size:,.1f} MB in {shards.count} file(s).")


def _export_adapters(trained: Record, out: Path, dtype: str, tokenizer_path: str | None) -> None:
    """Writes a LoRA run's adapters and tokenizer for PEFT."""
    saved = trained.saved
    description, spec = _describe(saved, trained.files), model_spec(saved.config)
    family, architecture = FAMILIES[description.fields["model_type"]], description.fields["architectures"][0]
    for name in lora.adapters(spec):
        if listed_as(name).startswith(family.without_peft):
            raise InputError(
                f"--adapters peft: PEFT takes no adapter for {weight_names(spec)[name].maxtext} of {architecture}. "
                "Use --adapters merge, or train with a lora_module_path that leaves it out."
            )
    _, files = tokenizer_export.exported(trained, tokenizer_path)
    if not (base := _base_model(saved.config)):
        note("the adapters' base model is not named in their config. --adapters none exports that model")

    from maxtext.convert.huggingface.weights import adapters  # It imports JAX.

    with atomic.staged(out, last=PEFT_CONFIG) as folder:
        _write_files(folder, files)
        size = adapters.write(saved.path, spec, description, folder, dtype, base) / 1e6
    print(f"Exported {saved.path} to {out}: PEFT's adapters for {architecture}, {size:,.1f} MB.")


def _base_model(config: Config) -> str | None:
    """Returns transformers' name for the model that a LoRA run adapts, if the run loaded such a model unchanged."""
    source = config.load_parameters_path
    if config.override_model_config:
        return None
    if source.startswith(hub.PREFIX):
        return None if "@" in source else source.removeprefix(hub.PREFIX)
    return str(user_path(source).absolute()) if "://" not in source and record.is_hugging_face(source) else None


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _model_plugins(saved: Checkpoint) -> list[dict[str, str]]:
    """Returns the plug-ins that are part of the checkpoint's model."""
    return [used for used in saved.plugins if used["category"] in registry.IN_THE_MODEL]


def _describe(saved: Checkpoint, source_files: origin.Files) -> config_json.Description:
    """Returns the model's Hugging Face architecture and config, and notes what those cannot express."""
    if plugins := _model_plugins(saved):
        used = plugins[0]
        raise InputError(
            f"No Hugging Face class computes {used['name']} of the plug-in {used['source']}. "
            "--plain writes this model's weights under our own names."
        )
    config, spec = saved.config, model_spec(saved.config)
    source = source_files.get(origin.CONFIG)
    description = (
        config_json.describe_like_source(config, json.loads(source)) if source else config_json.describe(config)
    )
    architecture = description.fields["architectures"][0]
    if left_out := spec.mtp_depth - sum(description.fields.get(name, 0) for name in config_json.MTP_FIELDS):
        note(
            f"{architecture} has no place for {left_out} of mtp_num_layers={spec.mtp_depth}, "
            "so the export leaves them out. The next token's logits do not use them. --plain keeps them"
        )
    if spec.moe and spec.routing.pools and spec.routing.pools.evaluation < spec.moe.experts:
        note(
            f"{architecture} has no EMO pools. It computes this model as with "
            f"emo_eval_document_expert_pool={spec.moe.experts}, and not this run's {spec.routing.pools.evaluation}"
        )
    return description
