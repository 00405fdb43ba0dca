"""Reads and builds the tokenizer files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from maxtext.configs.huggingface import TOKENIZER_FILES
from maxtext.configs.schema import Tokenization
from maxtext.errors import InputError, accessing
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
COMPANIONS = (SETTINGS, "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES = "additional_chat_templates"  # The folder in which transformers saves all but the default one.
TOOL_TEMPLATE = f"{NAMED_TEMPLATES}/tool_use.jinja"
BYTES_SPECIALS = {256: "<|begin_of_text|>", 257: "<|end_of_text|>"}


class Specials(NamedTuple):
    """The ids of a tokenizer's special tokens, as training used them."""

    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    turn_ends: tuple[int, ...] = ()  # Under the chat template of training.


def build(config: Tokenization, specials: Specials, converted: tokenizers.Tokenizer | None = None) -> dict[str, bytes]:
    """Returns the tokenizer's files by name. `converted` is a SentencePiece or tiktoken one in Hugging Face's form."""
    if config.tokenizer_type in TOKENIZER_FILES:
        found = copied(config)
        if converted is None:
            return found
        found[DEFINITION] = _with_bos(converted, specials)
    else:
        found = {DEFINITION: _bytes(config, specials)} if config.tokenizer_type == "bytes" else copied(config)
    return {SETTINGS: _settings(found[DEFINITION], specials)} | found


def _read(path: Path) -> bytes:
    with accessing(f"tokenizer_path={path}"):
        return path.read_bytes()


def copied(config: Tokenization) -> dict[str, bytes]:
    """Returns the tokenizer's files as they are, by the names that they have in a Hugging Face folder."""
    if config.tokenizer_type == "bytes":
        return {}
    if config.tokenizer_type in TOKENIZER_FILES:
        return {TOKENIZER_FILES[config.tokenizer_type]: _read(user_path(config.tokenizer_path))}
    main, source = hub.tokenizer_file(config.tokenizer_path)
    found = {DEFINITION: _read(main)}
    for name in companions(source):
        try:
            path = hub.locate(source, name)
        except InputError:  # Offline or through a mirror, a file that does not exist is a failure to fetch.
            continue
        if path:
            found[name] = _read(path)
    return found


def companions(source: str) -> list[str]:
    """Returns the names of the files that can belong to the tokenizer of a folder or a hub model."""
    if source.startswith(hub.PREFIX):
        return [*COMPANIONS, TOOL_TEMPLATE]
    named = access.children(user_path(source) / NAMED_TEMPLATES)
    return [*COMPANIONS, *(f"{NAMED_TEMPLATES}/{path.name}" for path in named if path.suffix == ".jinja")]


def extends(definition: bytes, earlier: bytes) -> bool:
    """Returns whether a tokenizer.json has every token of an earlier one, with the same id."""
    ours, theirs = (tokenizers.Tokenizer.from_str(x.decode("utf-8-sig")).get_vocab() for x in (definition, earlier))
    return theirs.items() <= ours.items()


def _settings(definition: bytes, specials: Specials) -> bytes:
    """Returns a tokenizer_config.json that names the generic tokenizer class.

    Without it, transformers would build the model family's usual tokenizer around the vocabulary.
    """
    tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    special = tokenizer.get_added_tokens_decoder()  # Naming an ordinary token would change how text is split.
    for role, token in (("bos_token", specials.bos), ("eos_token", specials.eos)):
        settings[role] = special[token].content if token in special else None
    return json.dumps(settings, indent=2).encode()


def byte_spellings() -> list[str]:
    """Returns each byte's character in byte-level BPE: itself if it is printable, and otherwise one from U+0100 on."""
    alphabet, others = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()), map(chr, range(256, 512))
    return [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]


def of_bytes_in_chat(config: Tokenization, specials: Specials, spellings: dict[int, str]) -> dict[str, bytes]:
    """Returns the files of tokenizer_type=bytes, with its special tokens as a chat template spells them."""
    definition = _bytes(config, specials, spellings)
    return {SETTINGS: _settings(definition, specials), DEFINITION: definition}


def _bytes(config: Tokenization, specials: Specials, spellings: dict[int, str] = BYTES_SPECIALS) -> bytes:
    """Returns the tokenizer.json in which token n is byte n."""
    vocabulary = {spelling: byte for byte, spelling in enumerate(byte_spellings())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    end = min(max(specials.bos or 0, specials.eos or 0, *BYTES_SPECIALS) + 1, config.vocab_size)
    tokenizer.add_special_tokens([spellings.get(token, f"<|reserved_{token}|>") for token in range(256, end)])
    return _with_bos(tokenizer, specials)


def with_own_bos(found: dict[str, bytes], specials: Specials) -> dict[str, bytes]:
    """Returns a Hugging Face tokenizer's files, changed to begin a text with BOS exactly if training did."""
    tokenizer = tokenizers.Tokenizer.from_str(found[DEFINITION].decode("utf-8-sig"))
    tokenizer.post_processor = None
    settings = json.loads(found[SETTINGS]) | {"add_bos_token": specials.adds_bos}
    changed = {DEFINITION: _with_bos(tokenizer, specials)}
    return found | changed | {SETTINGS: json.dumps(settings, indent=2).encode()}


def _with_bos(tokenizer: tokenizers.Tokenizer, specials: Specials) -> bytes:
    if specials.adds_bos and specials.bos is not None:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="bos $A",
            pair="bos $A bos $B",
            special_tokens=[{"id": "bos", "ids": [specials.bos], "tokens": [tokenizer.id_to_token(specials.bos)]}],
        )
    return tokenizer.to_str().encode()
