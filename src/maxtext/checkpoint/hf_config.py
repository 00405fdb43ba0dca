"""Finds the Hugging Face class that computes a model, and writes its config.json."""

from typing import Any, NamedTuple

from maxtext.checkpoint.conversion import architecture
from maxtext.configs import huggingface, pyconfig
from maxtext.configs.files import Setting
from maxtext.configs.schema import Architecture, Config
from maxtext.errors import InputError
from maxtext.families.catalogue import FAMILIES
from maxtext.families.mapping import Fields
from maxtext.specs.model import ModelSpec, model_spec


class Description(NamedTuple):
    fields: Fields
    spec: ModelSpec  # With the class's parametrisation.


def describe(config: Config) -> Description:
    """The class of `decoder_block` if it fits, and otherwise the first that does."""
    spec, misfits = model_spec(config), []
    names = [name for name, family in FAMILIES.items() if family.routed == bool(spec.moe)]
    for name in sorted(names, key=lambda name: FAMILIES[name].fixed["decoder_block"] != config.decoder_block.lower()):
        family = FAMILIES[name]
        fields = {"architectures": [f"{family.class_name}ForCausalLM"], "model_type": name} | family.write(config, spec)
        given = {key: Setting(value, "exported") for key, value in huggingface.translate(fields).items()}
        theirs, _ = pyconfig.resolve(given)
        keys = [] if architecture(model_spec(theirs)) == architecture(spec) else _misfit(config, theirs)
        if family.heads_divide_width and spec.emb_dim % spec.query_heads:
            keys.append(f"a base_emb_dim that is no multiple of base_num_query_heads={config.base_num_query_heads}")
        if not keys:
            return Description(fields, model_spec(theirs))
        misfits.append((fields["architectures"][0], keys))
    name, keys = min(misfits, key=lambda misfit: len(misfit[1]))
    raise InputError(
        f"No Hugging Face class computes this model. The nearest, {name}, cannot have {', '.join(keys)}. "
        "Only a model that is trained without that can be exported."
    )


def _misfit(ours: Config, theirs: Config) -> list[str]:
    """Our settings that the class has otherwise, of those that matter to this model."""

    def matters(key: str) -> bool:
        changed = ours.model_copy(update={key: getattr(theirs, key)})
        return architecture(model_spec(changed)) != architecture(model_spec(ours))

    sizes = ("base_", "global_parameter_scale", "sliding_window_size")  # These fit whenever the rest does.
    keys = [key for key in Architecture.model_fields if not key.startswith(sizes) and matters(key)]
    return [f"{key}={_typed(getattr(ours, key))}" for key in keys or ["decoder_block"]]


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(value)}]"
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
