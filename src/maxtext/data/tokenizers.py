"""Tokenizers, behind one interface that adds BOS and EOS once."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from maxtext.configs import hub
from maxtext.configs.files import user_path
from maxtext.configs.schema import Tokenization
from maxtext.errors import InputError, brief, note

# Tried when no tokenizer_config.json names the token.
USUAL_NAMES = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
}


@dataclass(frozen=True)
class Vocabulary:
    """What a kind of tokenizer provides."""

    encode: Callable[[Sequence[str]], Sequence[Sequence[int] | np.ndarray]]
    decode: Callable[[Sequence[int]], str]
    size: int
    fingerprint: str
    bos: int | None
    eos: int | None
    adds_bos: bool  # Whether its own template starts a text with BOS.


class Tokenizer:
    def __init__(self, config: Tokenization) -> None:
        self.vocabulary = vocabulary = _bytes() if config.tokenizer_type == "bytes" else _huggingface(config)
        bos = vocabulary.bos if config.bos_token_id is None else config.bos_token_id
        self.eos = vocabulary.eos if config.eos_token_id is None else config.eos_token_id
        add_bos = vocabulary.adds_bos if config.add_bos is None else config.add_bos
        if add_bos and bos is None:
            note("add_bos is without effect, as this tokenizer has no BOS token. bos_token_id can name one.")
        if config.add_eos and self.eos is None:
            raise InputError(f"{config.tokenizer_path} names no EOS token. Set eos_token_id, or add_eos=false.")
        self.prefix = np.array([bos] if add_bos and bos is not None else [], np.int32)
        self.suffix = np.array([self.eos] if config.add_eos else [], np.int32)
        self.size = int(max(vocabulary.size - 1, *self.prefix, *self.suffix, 0)) + 1
        if self.size > config.vocab_size:
            raise InputError(
                f"The tokenizer makes ids up to {self.size - 1}, beyond vocab_size={config.vocab_size}. "
                f"Set vocab_size to {self.size} or more, or use the model's own tokenizer."
            )
        self.fingerprint = f"{vocabulary.fingerprint}, with {self.prefix.tolist()} and {self.suffix.tolist()}"

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self.vocabulary.encode(texts)
        return [np.concatenate([self.prefix, np.asarray(ids, np.int32), self.suffix]) for ids in encoded]

    def prompt(self, text: str) -> list[int]:
        return [*self.prefix.tolist(), *map(int, self.vocabulary.encode([text])[0])]


def _bytes() -> Vocabulary:
    return Vocabulary(
        encode=lambda texts: [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts],
        decode=lambda ids: bytes(token for token in ids if token < 256).decode(errors="replace"),
        size=256,
        fingerprint="bytes",
        bos=256,
        eos=257,
        adds_bos=True,
    )


def _huggingface(config: Tokenization) -> Vocabulary:
    import tokenizers

    source = config.tokenizer_path
    local = user_path(source)
    if not local.exists() and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", source) and not local.parent.exists():
        source = hub.PREFIX + source  # MaxText's form of a hub id.
    path, source = (local, str(local.parent)) if local.is_file() else (hub.locate(source, "tokenizer.json"), source)
    if path is None:
        raise InputError(f"tokenizer_path={config.tokenizer_path} has no tokenizer.json. Give that file or its folder.")
    definition = json.dumps(hub.read_json(path))
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"tokenizer_path: {path} is not a Hugging Face tokenizer.json ({brief(error)}).") from error
    tokenizer.no_truncation()  # A file can carry the settings of whoever saved it.
    tokenizer.no_padding()
    settings_path = hub.locate(source, "tokenizer_config.json")
    settings = hub.read_json(settings_path) if settings_path else {}

    def special(role: str) -> int | None:
        if f"{role}_token" in settings:
            token = settings[f"{role}_token"]
            name = token.get("content") if isinstance(token, dict) else token
            return tokenizer.token_to_id(name) if isinstance(name, str) else None
        added = tokenizer.get_added_tokens_decoder()
        found = [index for index, token in added.items() if token.content in USUAL_NAMES[role]]
        return found[0] if len(found) == 1 else None

    return Vocabulary(
        encode=lambda texts: [item.ids for item in tokenizer.encode_batch_fast(texts, add_special_tokens=False)],
        decode=tokenizer.decode,
        size=max(tokenizer.get_vocab().values(), default=0) + 1,
        fingerprint=hashlib.sha256(definition.encode()).hexdigest(),
        bos=special("bos"),
        eos=special("eos"),
        adds_bos=tokenizer.encode("").ids[:1] == [special("bos")],
    )
