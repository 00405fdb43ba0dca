"""Trains a byte-level BPE, and adds tokens to a tokenizer, with the tokenizers library."""

from collections.abc import Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from maxtext.data.tokenization.vocabularies import SPLITS
from maxtext.errors import InputError

BYTES = 256
LONGEST_TOKEN = 128  # In bytes. Without a limit, one long run of a character takes many ids.


def _untrained() -> Tokenizer:
    """Returns a tokenizer that splits text into words as Llama 3's does. It changes no character."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(SPLITS["llama3"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def trained(texts: Sequence[str], size: int, show_progress: bool = False) -> Tokenizer:
    """Returns a tokenizer with every byte and the most frequent merges in `texts`, up to `size` tokens in all."""
    tokenizer, alphabet = _untrained(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, max_token_length=LONGEST_TOKEN, show_progress=show_progress
    )
    tokenizer.train_from_iterator(texts, trainer, length=len(texts))
    return tokenizer


def add_tokens(tokenizer: Tokenizer, special: Sequence[str], ordinary: Sequence[str]) -> None:
    """Gives each new token the next id. Refuses one that would change a token's meaning, or not decode to itself."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for key, names in (("tokenizer_special_tokens", special), ("tokenizer_added_tokens", ordinary)):
        for name in (name for name in names if name not in added):
            if names is special and tokenizer.token_to_id(name) is not None:
                raise InputError(f"{key}: {name!r} is an ordinary token already. Choose a spelling such as <|name|>.")
            tokenizer.add_tokens([AddedToken(name, special=names is special, normalized=False)])
            ids = tokenizer.encode(name, add_special_tokens=False).ids
            decoded = tokenizer.decode(ids, skip_special_tokens=False)
            if decoded.strip() != name.strip():
                raise InputError(f"{key}: {name!r} would be decoded as {decoded!r}. Spell it in ASCII.")


def begin_texts_with(tokenizer: Tokenizer, bos: str) -> None:
    """Makes the tokenizer put the token `bos` before a text, for programs that let it add its special tokens."""
    special = {"id": "bos", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [special])
