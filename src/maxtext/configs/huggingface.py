"""Translates a Hugging Face config.json, as transformers 4 or 5 writes it, into our keys."""

from typing import Any

from maxtext.configs.files import Setting, Settings
from maxtext.convert.huggingface.families import catalogue
from maxtext.convert.huggingface.families.catalogue import NEUTRAL, UNSUPPORTED
from maxtext.convert.huggingface.families.mapping import choose
from maxtext.errors import InputError, brief, note
from maxtext.storage import hub

PEFT_CONFIG = "adapter_config.json"
TOKENIZER_FILES = {"sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}
READABLE_QUANTIZATIONS = ("mxfp4", "fp8")
TOP_LEVEL_FIELDS = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id")


def model_settings(source: str) -> Settings:
    """Returns the architecture and tokenizer settings of the model at `source`, in Hugging Face's parametrisation."""
    path = hub.locate(source, "config.json")
    if path is None:
        check_not_adapters(source)
        raise InputError(f"{source} has no config.json. Give the folder that save_pretrained wrote.")
    name = f"{source.rstrip('/')}/config.json"
    fields = hub.read_json(path)
    try:
        values = translate(fields)
    except KeyError as error:
        raise InputError(f"{name} lacks the field {error}.") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{name} has a field of the wrong type ({error}).") from error
    values |= _tokenizer(source) | _balancing(text_model(fields))
    return {key: Setting(value, f"from {name}") for key, value in values.items()}


def check_not_adapters(source: str) -> None:
    """Refuses PEFT's adapters where a model is needed."""
    if hub.locate(source, PEFT_CONFIG) and not hub.locate(source, "config.json"):
        raise InputError(
            f"{source} holds PEFT's adapters without their model. Give the run that trained them, or a folder in "
            "which they are merged, by `maxtext export RUN OUT` or by PEFT's merge_and_unload."
        )


def _balancing(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of the loss that transformers adds, which it does only with output_router_logits."""
    weight = fields.get("output_router_logits") and fields.get("router_aux_loss_coef")
    loss = {"balancing_recipe": "huggingface", "load_balance_loss_weight": weight, "load_balance_form": "huggingface"}
    return loss if weight else {}


def _tokenizer(source: str) -> dict[str, Any]:
    """Returns a model's tokenizer settings. Some of our exports have another kind of file than tokenizer.json."""
    if not source.startswith(hub.PREFIX) and not hub.locate(source, "tokenizer.json"):
        for kind, name in TOKENIZER_FILES.items():
            if path := hub.locate(source, name):
                return {"tokenizer_type": kind, "tokenizer_path": str(path)}
    return {"tokenizer_type": "huggingface", "tokenizer_path": source, "add_bos": None}


def fields_of(source: str) -> dict[str, Any]:
    """Returns the fields of a model's config.json, which `model_settings` has already accepted."""
    path = hub.locate(source, "config.json")
    return hub.read_json(path) if path else {}


def text_model(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's fields. A multimodal config nests most of them, and has a few at the top level."""
    if (name := fields.get("model_type")) in tuple(catalogue.ALIASES):
        return fields | {"model_type": catalogue.ALIASES[name]}
    if not fields.get("text_config"):
        return fields
    outer = {name: fields[name] for name in TOP_LEVEL_FIELDS if fields.get(name) is not None}
    text = {name: value for name, value in fields["text_config"].items() if value is not None or name not in outer}
    return text_model({"model_type": f"{fields['model_type']}_text"} | outer | text)


def translate(fields: dict[str, Any]) -> dict[str, Any]:
    fields = text_model(fields)
    family = choose("model_type", fields["model_type"], catalogue.FAMILIES)
    for field in UNSUPPORTED:
        if fields.get(field):
            raise InputError(f"{field}={fields[field]} is not supported.")
    return NEUTRAL | family.read(fields)


def check_quantization(source: str) -> None:
    """Refuses weights that cannot be dequantized. The architecture alone can still be planned or trained."""
    quantization = text_model(fields_of(source)).get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    if quantization and method not in READABLE_QUANTIZATIONS:
        raise InputError(
            f"{source.rstrip('/')}/config.json: quantization_config has {brief(method)}, and only the weights of mxfp4 "
            "and fp8 are read. Use the unquantized model."
        )


def announce(source: str, balance_weight: float) -> None:
    """Prints notes on what a user might not expect of a run with this model_name."""
    top_level = fields_of(source)
    fields = text_model(top_level)
    if top_level.get("text_config"):
        note(f"{source} is multimodal. Only its text model is built, and the vision tower is left out")
    if (weight := _balancing(fields).get("load_balance_loss_weight")) == balance_weight:
        note(f"{source} has output_router_logits=true, so training adds its loss of router_aux_loss_coef={weight}")
