"""Opens each kind of tokenizer with its own library: bytes, SentencePiece, tiktoken and Hugging Face's."""

import base64
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from maxtext.configs import huggingface
from maxtext.configs.schema import Tokenization
from maxtext.errors import InputError, brief, optional
from maxtext.storage import buckets, hub
from maxtext.storage.paths import user_path

# Tried when no tokenizer_config.json names the token.
USUAL_NAMES = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
}
# A tiktoken file has only ranks. How text is split before they apply is a fact about the model.
SPLITS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "llama3": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TIKTOKEN_SPECIALS = {"gpt2": ["<|endoftext|>"], "llama3": ["<|begin_of_text|>", "<|end_of_text|>"]}
RANKS = {50256: "gpt2", 128000: "llama3"}
LONGEST_BLANK = 25_000  # In characters.


@dataclass(frozen=True)
class Vocabulary:
    """The functions and special tokens that every kind of tokenizer provides."""

    encode: Callable[[Sequence[str]], Sequence[Sequence[int] | np.ndarray]]
    decode: Callable[[Sequence[int]], str]
    size: int
    fingerprint: str
    bos: int | None
    eos: int | None
    adds_bos: bool  # Whether its own template starts a text with BOS.
    remark: str = ""  # On its EOS.
    specials: Mapping[str, int] = field(default_factory=dict)  # By their spellings.
    # For conversations: each text's ids, with special tokens, and the characters that each id covers, as [token, 2].
    locate: Callable[[Sequence[str]], list[tuple[np.ndarray, np.ndarray]]] | None = None
    kind: str = ""  # Its tokenizer_type.


def open_vocabulary(config: Tokenization) -> Vocabulary:
    if config.tokenizer_type != "bytes" and not config.tokenizer_path:
        raise InputError(
            f"tokenizer_type={config.tokenizer_type} needs its file in tokenizer_path. tokenizer_type=bytes needs none."
        )
    kinds = {"bytes": _bytes, "huggingface": _huggingface, "sentencepiece": _sentencepiece, "tiktoken": _tiktoken}
    vocabulary = replace(kinds[config.tokenizer_type](config), kind=config.tokenizer_type)
    if splits_by_default(config) and config.split_special_tokens is False:
        return _with_specials(vocabulary)
    return vocabulary


def splits_by_default(config: Tokenization) -> bool:
    """Returns whether the config's kind of tokenizer treats the spelling of a special token as ordinary text."""
    return config.tokenizer_type != "huggingface"


def same_ids(one: Vocabulary, other: Vocabulary) -> bool:
    """Returns whether each id means the same in both, as after a conversion or with more special tokens."""
    if one.fingerprint == other.fingerprint:
        return True
    if any(other.specials.get(name, id) != id for name, id in one.specials.items()):
        return False
    special = {*one.specials.values(), *other.specials.values()}
    ordinary = [id for id in range(max(one.size, other.size)) if id not in special]
    if one.kind != other.kind:  # Converters differ in white space and in bytes that are no whole character.
        return all(_letters(one.decode([id])) == _letters(other.decode([id])) for id in ordinary)
    runs = [ordinary[start : start + 64] for start in range(0, len(ordinary), 64)]
    texts = [one.decode(run) for run in runs]
    if texts != [other.decode(run) for run in runs]:
        return False
    added = one.specials.keys() ^ other.specials.keys()  # A text that spells one of these is split anew.
    texts = [text for text in texts if not any(name in text for name in added)]
    return all(map(np.array_equal, *(x.encode(texts) for x in (one, other))))


def _letters(text: str) -> str:
    return re.sub(r"[\s\ufffd]", "", text)


def _with_specials(plain: Vocabulary) -> Vocabulary:
    """Returns a vocabulary that also encodes the spellings of special tokens, for kinds that know only their ids."""
    spelled = re.compile(f"({'|'.join(map(re.escape, plain.specials)) or '(?!)'})")

    def encode(texts: Sequence[str]) -> list[list[int]]:
        parts = [spelled.split(text) for text in texts]  # Every second one is a special token.
        between = iter(plain.encode([text for own in parts for text in own[::2]]))
        return [
            [id for number, part in enumerate(own) for id in ([plain.specials[part]] if number % 2 else next(between))]
            for own in parts
        ]

    return replace(plain, encode=encode, size=max([plain.size, *(id + 1 for id in plain.specials.values())]))


def _bytes(config: Tokenization) -> Vocabulary:
    specials = {"<s>": 256, "</s>": 257}

    def locate(text: str) -> tuple[np.ndarray, np.ndarray]:
        units = re.finditer("</?s>|.", text, re.DOTALL)
        found = [(id, *x.span()) for x in units for id in ([specials[x[0]]] if x[0] in specials else x[0].encode())]
        table = np.array(found, np.int32).reshape(-1, 3)
        return table[:, 0], table[:, 1:]

    return Vocabulary(
        encode=lambda texts: [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts],
        decode=lambda ids: bytes(token for token in ids if token < 256).decode(errors="replace"),
        size=256,
        fingerprint="bytes",
        bos=256,
        eos=257,
        adds_bos=True,
        specials=specials,
        locate=lambda texts: list(map(locate, texts)),
    )


def _sentencepiece(config: Tokenization) -> Vocabulary:
    library, model = optional("sentencepiece", "sentencepiece", "tokenizer_type=sentencepiece"), _contents(config)
    try:
        processor = library.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
    except (RuntimeError, OSError, ValueError) as error:
        raise _other_kind(config, "a SentencePiece model") from error
    size = processor.vocab_size()
    return Vocabulary(
        encode=lambda texts: processor.encode(list(texts), num_threads=-1),
        decode=lambda ids: processor.decode([token for token in ids if token < size]),
        size=size,
        fingerprint=hashlib.sha256(model).hexdigest(),
        bos=processor.bos_id() if processor.bos_id() >= 0 else None,
        eos=processor.eos_id() if processor.eos_id() >= 0 else None,
        adds_bos=processor.bos_id() >= 0,
        specials={
            processor.id_to_piece(id): id for id in np.flatnonzero(processor.is_control([*range(size)])).tolist()
        },
    )


def tiktoken_ranks(config: Tokenization) -> tuple[dict[bytes, int], str]:
    """Returns the ranks in a tiktoken file, and the name of the pattern that splits text for them."""
    contents = _contents(config)
    try:
        lines = (line.split() for line in contents.decode("utf-8-sig").splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise _other_kind(config, "a whole tiktoken file") from error
    if sorted(ranks.values()) != [*range(len(ranks))] or any(bytes([byte]) not in ranks for byte in range(256)):
        raise _other_kind(config, "a tiktoken file with every byte and every rank")
    size = len(ranks)
    style = RANKS.get(size) if config.tiktoken_style == "auto" else config.tiktoken_style
    if not style:
        raise InputError(
            f"tokenizer_path={config.tokenizer_path} has {size} ranks, as neither GPT-2 nor Llama 3 has. "
            "Set tiktoken_style to llama3, which MaxText always uses, or gpt2."
        )
    return ranks, style


def _tiktoken(config: Tokenization) -> Vocabulary:
    library = optional("tiktoken", "tiktoken", "tokenizer_type=tiktoken")
    ranks, style = tiktoken_ranks(config)
    size = len(ranks)
    encoding = library.Encoding(style, pat_str=SPLITS[style], mergeable_ranks=ranks, special_tokens={})

    def encode(texts: Sequence[str]) -> list[list[int]]:
        pieces = list(map(_without_long_blanks, texts))
        ids = iter(encoding.encode_ordinary_batch([*itertools.chain(*pieces)], num_threads=os.cpu_count() or 1))
        return [[*itertools.chain(*itertools.islice(ids, len(own)))] for own in pieces]

    return Vocabulary(
        encode=encode,
        decode=lambda ids: encoding.decode([token for token in ids if token < size]),
        size=size,
        fingerprint=hashlib.sha256(repr((style, ranks)).encode()).hexdigest(),
        bos=size if style == "llama3" else None,
        eos=size + 1 if style == "llama3" else size,
        adds_bos=style == "llama3",
        specials={name: size + number for number, name in enumerate(TIKTOKEN_SPECIALS[style])},
    )


def _without_long_blanks(text: str) -> list[str]:
    """Cuts a text within very long runs of white space, on which tiktoken's stack overflows."""
    runs = re.finditer(rf"(?<!\s)\s{{{LONGEST_BLANK},}}", text) if len(text) > LONGEST_BLANK else ()
    cuts = [cut for run in runs for cut in range(run.start() + LONGEST_BLANK, run.end(), LONGEST_BLANK)]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def _contents(config: Tokenization) -> bytes:
    name = config.tokenizer_path
    contents = buckets.head(user_path(name), hub.MAX_JSON_BYTES + 1, f"tokenizer_path={name}")
    if not 0 < len(contents) <= hub.MAX_JSON_BYTES:
        raise _other_kind(config, f"a tokenizer, as it is empty or over {hub.MAX_JSON_BYTES >> 20} MiB")
    return contents


def _other_kind(config: Tokenization, expected: str) -> InputError:
    return InputError(
        f"tokenizer_path={config.tokenizer_path} is not {expected}. "
        "Check it, and tokenizer_type: huggingface, sentencepiece or tiktoken."
    )


def _huggingface(config: Tokenization) -> Vocabulary:
    import tokenizers

    path, source = hub.tokenizer_file(config.tokenizer_path)
    definition = json.dumps(hub.read_json(path))

    @cache
    def built(split_specials: bool) -> Any:
        try:
            found = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more specific.
            problem = f"is not a Hugging Face tokenizer.json ({brief(error)})"
            raise InputError(f"tokenizer_path: {path} {problem}.") from error
        found.no_truncation()  # A file can carry the settings of whoever saved it.
        found.no_padding()
        found.encode_special_tokens = split_specials
        return found

    def locate(texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        items = built(False).encode_batch(texts, add_special_tokens=False)
        return [(np.array(item.ids, np.int32), np.array(item.offsets).reshape(-1, 2)) for item in items]

    tokenizer = built(bool(config.split_special_tokens))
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
        remark=_other_ends(source, special("eos"), tokenizer.id_to_token),
        specials={token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()},
        locate=locate,
    )


def _other_ends(source: str, eos: int | None, token_of: Callable[[int], str | None]) -> str:
    """Returns a note if config.json names another EOS than the tokenizer.

    A chat model's tokenizer often names the end of a turn, where its config.json has the end of a text.
    """
    named = None
    with suppress(InputError, KeyError, AttributeError):  # Then there is no such file to disagree with.
        named = huggingface.text_model(huggingface.fields_of(source)).get("eos_token_id")
    ids = named if isinstance(named, list) else [named]
    others = [f"{token_of(each)} ({each})" for each in ids if isinstance(each, int) and each >= 0 and each != eos]
    if eos is None or not others:
        return ""
    return (
        f"documents end with {token_of(eos)} ({eos}), the tokenizer's EOS. The config.json beside it names "
        f"{' and '.join(others)}. eos_token_id chooses another"
    )
