"""The files of the Hugging Face model that a run began as. Its checkpoints keep them, so that its export is whole."""

import json
from contextlib import suppress

from maxtext.checkpoint import hf_tokenizer
from maxtext.configs import buckets, hub, huggingface, presets
from maxtext.configs.schema import Config
from maxtext.errors import InputError

FOLDER = "origin"
CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
Files = dict[str, bytes]


def gathered(config: Config, inherited: Files) -> Files:
    """`inherited` are those of the checkpoint that the run starts from. Their source may be gone."""
    found = inherited or _of_source(config)
    if not found or not config.tokenizes("train"):
        return found
    own = hf_tokenizer.copied(config) if config.tokenizer_type == "huggingface" else {}
    if config.tokenizer_type != "bytes" and (not own or found.get(TOKENIZER) in (None, own[TOKENIZER])):
        return own | found
    # The run has another tokenizer, in which the source's ids mean nothing.
    fields = huggingface.text_model(json.loads(found[CONFIG]))
    return own | {CONFIG: json.dumps({name: fields[name] for name in fields if name not in IDS}).encode()}


def _of_source(config: Config) -> Files:
    source = config.load_parameters_path
    if not source or not _read(source, CONFIG):
        source = config.model_name if presets.is_hugging_face(config.model_name) else ""
    names = (CONFIG, GENERATION, TOKENIZER, *hf_tokenizer.COMPANIONS) if source and _read(source, CONFIG) else ()
    return {name: content for name in names if (content := _read(source, name))}


def _read(source: str, name: str) -> bytes | None:
    with suppress(InputError):  # Offline or through a mirror, a file that does not exist is a failure to fetch.
        if path := hub.locate(source, name):
            return buckets.contents(path)
    return None
