"""Finds the Hugging Face class that computes a model, and writes its config.json."""

from typing import Any, NamedTuple

import yaml

from maxtext.configs import huggingface, pyconfig
from maxtext.configs.files import Setting
from maxtext.configs.schema import Architecture, Config, Routing
from maxtext.convert.huggingface.families import ignored, serving
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.mapping import Fields
from maxtext.errors import InputError, note
from maxtext.specs.conversion import architecture
from maxtext.specs.model import ModelSpec, model_spec

MODEL_KEYS = {*Architecture.model_fields, *Routing.model_fields, "fold_query_scale", "plugin_options"}
MUP_KEYS = ("parametrization", "mup_base_emb_dim", "mup_base_head_dim")
MODEL_KEYS |= {"mtp_num_layers", "mtp_norm_main_hidden_state", *MUP_KEYS}
PLAIN_CONFIG = "maxtext.yml"
# These were true of the source's files only.
SOURCE_ONLY_FIELDS = ("quantization_config", "expert_dtype", "auto_map", "_name_or_path")
MTP_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")  # Each form's number of such layers.
KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "router_aux_loss_coef", "output_router_logits")


class Description(NamedTuple):
    """A model as a Hugging Face class describes it."""

    fields: Fields
    spec: ModelSpec  # With the class's parametrisation.


def describe(config: Config) -> Description:
    """Describes the model as the class of its `decoder_block` if that fits, and otherwise as the first that does."""
    depth, config = config.mtp_num_layers, config.updated({"mtp_num_layers": 0})
    spec, misfits = model_spec(config), {}

    def is_own(name: str) -> bool:
        return FAMILIES[name].fixed["decoder_block"] == config.decoder_block.lower()

    names = [name for name, family in FAMILIES.items() if family.routed in (None, bool(spec.moe))]
    candidates = [name for name in names if is_own(name) or FAMILIES[name].offered(spec)]
    for name in sorted(candidates, key=is_own, reverse=True):
        family = FAMILIES[name]
        fields = {"architectures": [f"{family.class_name}ForCausalLM"], "model_type": name} | family.write(config, spec)
        if not (theirs := _read_back(fields)):
            continue
        keys = [] if architecture(model_spec(theirs)) == architecture(spec) else _unsupported_settings(config, theirs)
        if family.heads_divide_width and spec.emb_dim % spec.query_heads:
            keys.append(f"a base_emb_dim that is no multiple of base_num_query_heads={config.base_num_query_heads}")
        if family.heads_fill_width and spec.emb_dim != spec.query_heads * spec.head_dim:
            keys.append("a base_emb_dim other than base_num_query_heads x head_dim")
        if not keys:
            counted = {"layers": {MTP_FIELDS[0]: depth}, "module": {MTP_FIELDS[1]: 1} if depth else {}}
            fields = serving.customary(fields, config.load_balance_loss_weight) | serving.needed(fields) | fields
            for server, unread in ignored.by_server(fields).items():
                note(
                    f"{server} would compute another model from this export, as it ignores {', '.join(unread)} in "
                    "config.json. transformers computes this one"
                )
            return Description(fields | counted.get(family.mtp, {}), model_spec(theirs))
        misfits[name] = keys
    name = min(misfits, key=lambda name: (len(misfits[name]), name != config.decoder_block.lower()))
    raise InputError(
        f"No Hugging Face class computes this model. The nearest, {FAMILIES[name].class_name}ForCausalLM, "
        f"cannot have {', '.join(misfits[name])}. --plain writes its weights under our own names."
    )


def describe_like_source(config: Config, source: Fields) -> Description:
    """Describes a model that began as the config.json `source`: by that file if it still fits, or by what survives."""
    own, source = describe(config), huggingface.text_model(source)
    longest = max(own.fields["max_position_embeddings"], source.get("max_position_embeddings") or 0)
    theirs = _read_back(source) if source.get("model_type") == own.fields["model_type"] else None
    fits = theirs and architecture(model_spec(theirs)) == architecture(own.spec)
    if theirs and fits and config.max_target_length <= (source.get("max_position_embeddings") or longest):
        fields = {name: value for name, value in source.items() if name not in (*SOURCE_ONLY_FIELDS, MTP_FIELDS[1])}
        stays = ("architectures", *MTP_FIELDS)
        fields |= {name: own.fields[name] for name in stays if name in own.fields}
        needed, family = serving.needed(own.fields), FAMILIES[fields["model_type"]]
        # The tensors keep the source's names.
        same_names = family.default_named_stacks(needed | fields) == family.default_named_stacks(fields)
        return Description(needed | fields if same_names else fields, model_spec(theirs))
    kept = {name: source[name] for name in KEPT if name in source}
    return own._replace(fields=own.fields | kept | {"max_position_embeddings": longest})


def plain(config: Config, plugins: list[str]) -> str:
    """Returns the text of a config file that builds this model, with its parametrisation."""
    settings = config.model_dump(mode="json", include=MODEL_KEYS)
    needs = f"# It needs plugins=[{','.join(plugins)}].\n" if plugins else ""
    return needs + yaml.safe_dump(settings, default_flow_style=None)


def _read_back(fields: Fields) -> Config | None:
    """Returns the config that importing `fields` would give, or None if they describe no model that we support."""
    try:
        return pyconfig.resolve(
            {key: Setting(value, "exported") for key, value in huggingface.translate(fields).items()}
        )[0]
    except (InputError, KeyError):
        return None


def _unsupported_settings(ours: Config, theirs: Config) -> list[str]:
    """Returns our settings, as key=value, that matter to this model and that the class cannot reproduce."""

    def matters(key: str, one: Config, other: Config) -> bool:
        changed = one.updated({key: getattr(other, key)})
        return architecture(model_spec(changed)) != architecture(model_spec(one))

    sizes = ("base_", "global_parameter_scale", "sliding_window_size")  # These fit whenever the rest does.
    differ = [key for key in Architecture.model_fields if getattr(ours, key) != getattr(theirs, key)]
    keys = [key for key in differ if not key.startswith(sizes) and matters(key, ours, theirs)]
    keys = [key for key in keys if matters(key, theirs, ours)] or keys  # The others say the same in another way.
    return [f"{key}={_as_typed(getattr(ours, key))}" for key in keys or ["decoder_block"]]


def _as_typed(value: Any) -> str:
    """Formats a value as a user would type it on the command line."""
    if isinstance(value, tuple):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None else str(value)
