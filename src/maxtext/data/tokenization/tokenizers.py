"""Puts every kind of tokenizer behind one interface, which adds BOS and EOS once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxtext.configs.schema import Tokenization
from maxtext.data.batch import MaskedTokens, Tokens
from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.tokenization.vocabularies import open_vocabulary, splits_by_default
from maxtext.errors import InputError, note


@dataclass(frozen=True)
class Conversation:
    """Messages as a chat template has written them, with its own BOS and EOS."""

    text: str
    targets: Sequence[tuple[int, int]] | None  # Spans of characters. With None, every token is a target.
    stored: StoredConversation | None = None  # The original, so that fewer of its turns can be rendered.

    def __len__(self) -> int:
        return len(self.text)


class Tokenizer:
    """A run's vocabulary, with the BOS and EOS that its documents get."""

    def __init__(self, config: Tokenization, quiet: bool = False) -> None:
        self.config = config
        self.vocabulary = vocabulary = open_vocabulary(config)
        bos = vocabulary.bos if config.bos_token_id is None else config.bos_token_id
        self.eos = vocabulary.eos if config.eos_token_id is None else config.eos_token_id
        self.bos = None if config.add_bos is False else bos
        self.template_opens = vocabulary.adds_bos and self.bos is not None
        add_bos = vocabulary.adds_bos if config.add_bos is None else config.add_bos
        if add_bos and bos is None and not quiet:
            note("add_bos is without effect, as this tokenizer has no BOS token. bos_token_id can name one.")
        if config.add_eos and self.eos is None:
            raise InputError(f"{config.tokenizer_path} names no EOS token. Set eos_token_id, or add_eos=false.")
        if vocabulary.remark and config.add_eos and config.eos_token_id is None and not quiet:
            note(vocabulary.remark)
        self.prefix = np.array([bos] if add_bos and bos is not None else [], np.int32)
        self.suffix = np.array([self.eos] if config.add_eos else [], np.int32)
        self.size = int(max(vocabulary.size - 1, *self.prefix, *self.suffix, 0)) + 1
        if self.size > config.vocab_size:
            name = "bytes" if config.tokenizer_type == "bytes" else config.tokenizer_path
            raise InputError(
                f"The tokenizer {name} makes ids up to {self.size - 1}, "
                f"beyond vocab_size={config.vocab_size}. "
                f"Set vocab_size to {self.size} or more, or use the model's own tokenizer."
            )
        self.fingerprint = f"{vocabulary.fingerprint}, with {self.prefix.tolist()} and {self.suffix.tolist()}"
        if config.split_special_tokens not in (None, splits_by_default(config)):
            self.fingerprint += f", and split_special_tokens={config.split_special_tokens}"

    @property
    def opening(self) -> int:
        """The id from which a text's first token is predicted when the text is scored."""
        if (opening := self.eos if self.bos is None else self.bos) is None:
            raise InputError("This tokenizer has no BOS or EOS to predict a first token from. Set eos_token_id.")
        if opening >= self.config.vocab_size:  # `size` counts BOS and EOS only if documents get them.
            raise InputError(
                f"A text's first token is predicted from the id {opening}, beyond vocab_size={self.config.vocab_size}. "
                "Set add_bos=false, and eos_token_id to a token that can come before a text, such as a newline."
            )
        return opening

    def documents(self, texts: Sequence[Any]) -> list[Any]:
        """Tokenizes texts and `Conversation`s, and leaves token ids as they are.

        Each result is an array of ids, or `MaskedTokens` for a conversation that has target spans.
        """
        found, locate = list(texts), self.vocabulary.locate
        if plain := [number for number, text in enumerate(texts) if isinstance(text, str)]:
            for number, ids in zip(plain, self.vocabulary.encode([texts[number] for number in plain]), strict=True):
                found[number] = np.concatenate([self.prefix, np.asarray(ids, np.int32), self.suffix])
        if locate and (chats := [number for number, text in enumerate(texts) if isinstance(text, Conversation)]):
            for number, located in zip(chats, locate([texts[number].text for number in chats]), strict=True):
                found[number] = _with_targets(*located, texts[number].targets)
        return found

    def prompt(self, text: str) -> list[int]:
        """Returns the ids of a text to be continued, which has no EOS."""
        return [*self.prefix.tolist(), *map(int, self.vocabulary.encode([text])[0])]


def _with_targets(ids: np.ndarray, covered: np.ndarray, spans: Sequence[tuple[int, int]] | None) -> Tokens:
    """Marks the tokens that reach into a span as targets. A token of white space can cover no character."""
    if spans is None:
        return ids
    (first, last), (starts, ends) = covered.T, np.array(sorted(spans)).reshape(-1, 2).T
    begun = np.searchsorted(starts, np.maximum(first, last - 1), side="right")
    reach = np.maximum.accumulate(np.concatenate([[0], ends]))  # The furthest end of so many spans.
    return MaskedTokens(ids, first < reach[begun])
